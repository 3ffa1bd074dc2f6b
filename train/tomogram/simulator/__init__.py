"""Simulated specimens, and their tomograms."""
