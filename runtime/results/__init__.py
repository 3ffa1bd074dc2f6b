"""Output naming, provenance tags, the overwrite policy, atomic writes and previews."""
