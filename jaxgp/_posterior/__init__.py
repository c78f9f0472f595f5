"""Posteriors and their predictions."""
