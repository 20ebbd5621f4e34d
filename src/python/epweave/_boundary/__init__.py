"""What generated source calls."""
