"""Saving, loading and pickling."""
