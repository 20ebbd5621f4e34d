"""Gradients across ranks, with or without DDP and FSDP2."""
