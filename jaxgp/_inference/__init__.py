"""Inference families, as functions of kernels, means and validated data."""
