"""The process groups, how their ranks keep in step, and which rank holds which expert."""
