"""Networks for tomograms."""
