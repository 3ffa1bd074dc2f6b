"""Training on tomograms."""
