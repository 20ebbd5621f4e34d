"""Moves anchors to their experts and results back, differentiably. It knows no routing."""
