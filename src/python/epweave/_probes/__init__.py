"""Decides whether dispatch is safe, from the experts' source and from trials of a copy."""
