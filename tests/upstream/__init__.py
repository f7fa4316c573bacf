"""Scripts that record upstream's outputs in tests/data/upstream. docs/models.md says how to run them."""
