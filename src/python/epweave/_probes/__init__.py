"""Tests a copy of the user's experts for what sharding relies on, and watches their real calls."""
