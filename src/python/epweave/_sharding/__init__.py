"""Finds a model's rewritten blocks, and leaves each rank only its own experts."""
