"""Tests a copy of the user's experts, without other ranks, for what sharding relies on."""
