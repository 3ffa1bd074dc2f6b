"""jvs-check: validates and times every network on every available backend, and writes an anonymised report."""
