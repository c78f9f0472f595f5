"""Initializers that need no distances."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data.dataset import Dataset
from .._data.encoding import LevelEncoding, get_encoding
from .._data.validation import TableLike
from .._utils.precision import float64
from .._utils.random import to_key
from .._utils.typing import InducingInputs, KeyLike
from ._sampling import run_initializer


def random(X: TableLike, num_inducing: int, *, key: KeyLike = None, mask: TableLike = None) -> InducingInputs:
    """Sample rows of `X` uniformly, without replacement.

    Args:
        X: Inputs, (n, d) or (n,).
        num_inducing: The number of inducing inputs m.
        key: A PRNG key or a seed; 0 by default.
        mask: False for rows to exclude.

    Returns:
        The inducing inputs, (m, d).
    """
    return run_initializer(_sample_rows, X, num_inducing, mask, to_key(key))


def grid(X: TableLike, num_inducing: int, *, mask: TableLike = None) -> InducingInputs:
    """Build an evenly spaced grid over the range of each column, with side lengths as equal as m allows.

    Args:
        X: Inputs, (n, d) or (n,).
        num_inducing: The number of inducing inputs m.
        mask: False for rows to exclude.

    Returns:
        The inducing inputs, (m, d).

    Raises:
        ValueError: If m is not a product of d integers above 1, or a column has unordered levels.
    """
    return run_initializer(_build_grid, X, num_inducing, mask)


def quantiles(X: TableLike, num_inducing: int, *, mask: TableLike = None) -> InducingInputs:
    """Select the rows nearest to evenly spaced quantiles of one column, from its minimum to its maximum.

    Args:
        X: Inputs, (n, d) or (n,).
        num_inducing: The number of inducing inputs m.
        mask: False for rows to exclude.

    Returns:
        The inducing inputs, (m, d).

    Raises:
        ValueError: If `X` has more than one column.
    """
    return run_initializer(_select_quantiles, X, num_inducing, mask)


def _sample_rows(data: Dataset, num_inducing: int, key: Array) -> InducingInputs:
    indices = data.sample_indices(key, min(num_inducing, len(data)))
    return data.X[indices[jnp.arange(num_inducing) % data.row_mask.sum()]]


def _build_grid(data: Dataset, num_inducing: int) -> InducingInputs:
    for index, label in enumerate(data.feature_names or ()):
        if isinstance(encoding := get_encoding(data.feature_names, index), LevelEncoding) and not encoding.is_numeric:
            raise ValueError(f"Column {label!r} has unordered levels, so it has no grid. Use gp.inducing.kmeans.")
    side_lengths, remaining = [], num_inducing
    for axis_count in range(data.num_features, 0, -1):
        min_length = math.ceil(remaining ** (1 / axis_count) - 1e-9)
        side_lengths.append(next(length for length in range(min_length, remaining + 1) if remaining % length == 0))
        remaining //= side_lengths[-1]
    if num_inducing > 1 and min(side_lengths) == 1:
        power = math.ceil(num_inducing ** (1 / data.num_features)) ** data.num_features
        raise ValueError(
            f"num_inducing={num_inducing} does not factor into a grid in {data.num_features} columns. "
            f"Use a power such as {power}, or gp.inducing.kmeans."
        )
    axes = [np.linspace(0, 1, length) if length > 1 else np.array([0.5]) for length in side_lengths]
    fractions = float64(np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(num_inducing, -1))
    return (1 - fractions) * data.X.min(0) + fractions * data.X.max(0)


def _select_quantiles(data: Dataset, num_inducing: int) -> InducingInputs:
    if data.num_features != 1:
        raise ValueError(f"quantiles needs one input column, but X has {data.num_features}. Use gp.inducing.kmeans.")
    sorted_values = jnp.sort(jnp.where(data.row_mask, data.X[:, 0], jnp.inf))
    probabilities = float64(np.linspace(0, 1, num_inducing) if num_inducing > 1 else [0.5])
    return sorted_values[jnp.round(probabilities * (data.valid_row_count - 1)).astype(jnp.int32), None]
