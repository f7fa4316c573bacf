"""`flow train`: recipes, speech and the training loop."""
