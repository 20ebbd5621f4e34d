"""Finds a model's blocks, checks them, and makes them parallel."""
