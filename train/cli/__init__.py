"""jvs-train, jvs-simulate and jvs-evaluate."""
