"""Follows each block's choices of experts: to repeat them, to record them, and to count them."""
