"""Preprocessing and inference for light-field views and raw lenslet frames."""
