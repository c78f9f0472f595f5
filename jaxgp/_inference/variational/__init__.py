"""The whitened sparse variational GP."""
