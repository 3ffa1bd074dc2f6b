"""Streams a volume through a backend: the tile planner, the two tile executors, and the pipeline."""
