"""The observed training loop."""
