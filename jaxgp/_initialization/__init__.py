"""The initial values that `from_data` chooses."""
