"""Counts the tokens that each expert gets, and moves experts so that the ranks get as many."""
