"""Model metadata, model files, and the bundled models."""
