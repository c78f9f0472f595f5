"""Constrained parameters, and operations on the trees that hold them."""
