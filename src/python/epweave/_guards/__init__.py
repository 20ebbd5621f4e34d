"""Keeps other libraries from taking one rank's experts for the whole model."""
