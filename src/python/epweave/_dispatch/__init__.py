"""Sends tokens to the ranks of their experts, runs the experts, and brings the results back."""
