"""Shared by all tasks: the training loop, the optimiser, devices and the run directory."""
