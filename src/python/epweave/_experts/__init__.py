"""Sharded sets of experts at run time: listed, stacked, and under tensor parallelism."""
