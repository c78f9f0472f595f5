"""Exact comparison of objects that were saved or pickled with their originals."""

import dataclasses

import jax
import numpy as np


def assert_identical(actual, expected):
    """Assert equal types, dtypes, shapes and bits, recursively through containers and dataclass fields."""
    assert type(actual) is type(expected)
    if isinstance(expected, jax.Array) and jax.dtypes.issubdtype(expected.dtype, jax.dtypes.prng_key):
        assert actual.dtype == expected.dtype
        assert_identical(jax.random.key_data(actual), jax.random.key_data(expected))
    elif isinstance(expected, jax.Array | np.ndarray | np.generic | float):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, tuple | list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_identical(actual_item, expected_item)
    elif dataclasses.is_dataclass(type(expected)):
        for field in dataclasses.fields(expected):
            assert_identical(getattr(actual, field.name), getattr(expected, field.name))
    else:
        assert actual == expected
