"""Custom differentiation and batching rules."""
