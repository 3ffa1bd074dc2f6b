"""Simulates fluorescent tissue and its light-field views."""
