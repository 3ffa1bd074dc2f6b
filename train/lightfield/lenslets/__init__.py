"""Optics, calibration and PSF of lenslet microscopes."""
