"""Tensors that look whole and hold one rank's part, and which weights belong to which expert."""
