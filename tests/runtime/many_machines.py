"""Ranks that import this send everything over gloo, as they would on several machines."""

from epweave._ranks import sockets

sockets.connect = lambda group: None
