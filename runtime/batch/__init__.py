"""Batch inference: input discovery, output naming, and job execution locally or on a cluster."""
