"""`record` and `verify`: the commands that build a user's model to learn about it."""
