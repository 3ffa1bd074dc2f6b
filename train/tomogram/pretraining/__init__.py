"""The data pipeline and objective that pretrain the bundled models."""
