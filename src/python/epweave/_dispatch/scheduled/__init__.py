"""The executor that overlaps transfers with compute, in the order of a schedule image."""
