"""Comparisons in NumPy float64, because JAX would round one side to float32 with x64 off."""

import functools

import jax
import numpy as np


def assert_allclose(actual, expected, *, rtol=1e-9, atol=0.0):
    """Assert equal shapes, no NaN, and |actual - expected| <= atol + rtol * |expected|."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, equal_nan=False, strict=True)


def assert_trees_allclose(actual, expected, **tolerances):
    """Assert equal pytree structures, and `assert_allclose` on each pair of leaves."""
    assert jax.tree.leaves(expected), "expected has no leaves"
    jax.tree.map(functools.partial(assert_allclose, **tolerances), actual, expected)
