"""Cryo-electron tomograms."""
