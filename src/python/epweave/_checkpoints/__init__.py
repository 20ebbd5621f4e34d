"""Loads and saves a parallel model as an ordinary one."""
