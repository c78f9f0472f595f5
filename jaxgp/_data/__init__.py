"""Validation of data, and passes over rows in memory, on several devices or on disk."""
