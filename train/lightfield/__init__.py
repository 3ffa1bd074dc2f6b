"""Training on light-field view stacks."""
