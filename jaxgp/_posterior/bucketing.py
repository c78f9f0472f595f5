"""Evaluation of a compiled function of test inputs, without a compilation for each row count."""

import itertools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data.dataset import Dataset
from .._data.sharding import attach_sharding, get_row_sharding
from .._data.validation import NumericArray
from .._utils.device import get_chunk_size, select_policy
from .._utils.precision import float64, is_traced

M = TypeVar("M")
T = TypeVar("T")

_MIN_BUCKET_SIZE = 16
_CHUNKS_PER_LONG_BUCKET = 8


def evaluate_in_buckets(
    fn: Callable[[M, Dataset], T],
    module: M,
    X: NumericArray,
    columns: Mapping[str, NumericArray] | None,
    dtype: np.dtype,
    elements_per_row: int,
    *,
    axis: int = 0,
) -> T:
    """Return `fn(module, data)`, whose outputs have one entry for each row of `X` along `axis`.

    A direct call runs on buckets of rows whose sizes are powers of two, sliced and concatenated on the host.
    """

    def evaluate(X: NumericArray, columns: Mapping[str, NumericArray] | None) -> T:
        data = Dataset(float64(X), **jax.tree.map(float64, columns or {}), dtype=dtype)
        with select_policy((module, data), elements_per_row * max(len(data), elements_per_row), len(data)):
            return fn(module, attach_sharding(data))

    row_count = len(X)
    buckets = _plan_buckets(row_count, get_chunk_size(elements_per_row))
    if row_count < 2 or buckets == [(0, row_count)] or is_traced((module, X, columns)) or get_row_sharding(X):
        return evaluate(X, columns)
    host_columns = jax.tree.map(np.asarray, (X, columns))

    def evaluate_bucket(start: int, stop: int) -> T:
        rows = slice(start, stop) if stop <= row_count else np.minimum(np.arange(start, stop), row_count - 1)
        return evaluate(*jax.tree.map(lambda column: column[rows], host_columns))

    def concatenate(*outputs: Array) -> Array:
        return jnp.asarray(np.split(np.concatenate(outputs, axis), [row_count], axis)[0], dtype=dtype)

    first_output = evaluate_bucket(*buckets[0])
    if is_traced(first_output):  # The arguments are constants inside the caller's `jit`.
        return evaluate(X, columns)
    return jax.tree.map(concatenate, first_output, *itertools.starmap(evaluate_bucket, buckets[1:]))


def _plan_buckets(row_count: int, chunk_size: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of buckets that cover the rows: long ones first, which amortize the cost of a call."""
    short_size = 1 << (min(max(row_count, _MIN_BUCKET_SIZE), chunk_size) - 1).bit_length()
    long_size = _CHUNKS_PER_LONG_BUCKET * short_size
    long_stop = row_count // long_size * long_size
    edges = [*range(0, long_stop, long_size), *range(long_stop, row_count + short_size, short_size)]
    return list(itertools.pairwise(edges))
