"""Initializers that use Euclidean distances."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._data.chunking import map_rows
from .._data.dataset import Dataset, compute_masked_mean_std
from .._data.validation import TableLike, is_categorical, to_numeric_array
from .._utils.compat import argmin
from .._utils.precision import float64
from .._utils.random import to_key
from .._utils.typing import InducingInputs, Inputs, KeyLike, Mask, RowValues
from ..kernels import AbstractKernel
from ..kernels._distance import compute_squared_distances
from ._sampling import WeightedSampler, run_initializer, sample_candidates, select_sequentially

_MAX_LLOYD_DISTANCES = 2 * 10**7
"""Small problems run to convergence, which is slow in one column, and large ones get `_MIN_LLOYD_STEPS`."""
_MIN_LLOYD_STEPS = 10
_MAX_LLOYD_STEPS = 300
_INITIAL_SCORE = 1e100
_INDEX_COLUMN_SCALE = 0.01
"""Puts different indices far apart, so that each cluster holds only one."""
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def farthest(X: TableLike, num_inducing: int, *, mask: TableLike = None) -> InducingInputs:
    """Select the row nearest to the centroid, and then repeatedly the row farthest from those selected.

    This is farthest-point sampling (Gonzalez, 1985) on standardized columns.

    Args:
        X: Inputs, (n, d) or (n,).
        num_inducing: The number of inducing inputs m.
        mask: False for rows to exclude.

    Returns:
        The inducing inputs, (m, d).
    """
    return run_initializer(_select_farthest, X, num_inducing, mask)


def kmeans(
    X: TableLike,
    num_inducing: int,
    *,
    key: KeyLike = None,
    mask: TableLike = None,
    scale: TableLike = None,
    kernel: AbstractKernel | None = None,
) -> InducingInputs:
    """Compute cluster centers of a random subset of the rows by k-means++ (Arthur and Vassilvitskii, 2007).

    Args:
        X: Inputs, (n, d) or (n,).
        num_inducing: The number of inducing inputs m.
        key: A PRNG key or a seed; 0 by default.
        mask: False for rows to exclude.
        scale: The unit of distance in each column, such as its lengthscale. By default its standard deviation.
        kernel: Needed only if it has index columns, which are then not averaged. Nor are the categorical columns of a
            data frame.

    Returns:
        The inducing inputs, (m, d).
    """
    scale = None if scale is None else float64(to_numeric_array(scale, "scale"))
    return run_initializer(_run_kmeans, X, num_inducing, mask, to_key(key), scale, kernel)


def _select_farthest(data: Dataset, num_inducing: int) -> InducingInputs:
    center, std = compute_masked_mean_std(data.X, data.row_mask)
    scaled = _embed_levels(data.X, (data.X - center) / std, _find_categorical_columns(data))
    first_index = argmin(jnp.where(data.row_mask, (scaled**2).sum(1), jnp.inf))
    initial_scores = _INITIAL_SCORE * (1 + float64(jnp.arange(len(data)) == first_index))
    return data.X[_select_by_distance(scaled, data.row_mask, num_inducing, initial_scores, None)]


def _run_kmeans(
    data: Dataset, num_inducing: int, key: Array, scale: Array | None, kernel: AbstractKernel | None
) -> InducingInputs:
    data = sample_candidates(data, num_inducing, key)
    center, std = compute_masked_mean_std(data.X, data.row_mask)
    level_counts: dict[int, int | None] = dict.fromkeys(_find_categorical_columns(data))
    level_counts.update({} if kernel is None else kernel.get_index_columns(data.num_features))
    is_index = np.isin(np.arange(data.num_features), list(level_counts))
    scale = jnp.where(is_index, float64(_INDEX_COLUMN_SCALE), std if scale is None else scale)
    level_columns = [column for column, level_count in level_counts.items() if level_count is None]
    scaled = _embed_levels(data.X, (data.X - center) / scale, level_columns)
    seeds = _select_by_distance(scaled, data.row_mask, num_inducing, jnp.full(len(data), float64(_INITIAL_SCORE)), key)

    def run_lloyd_step(centers: InducingInputs) -> InducingInputs:
        clusters = map_rows(lambda X: argmin(compute_squared_distances(centers, X, float64(1))), scaled, num_inducing)
        cluster_sizes = jax.ops.segment_sum(float64(data.row_mask), clusters, num_inducing)[:, None]
        # Offsets from the seeds keep a distant cluster from reducing the precision of the others.
        offsets = jnp.where(data.row_mask[:, None], scaled - scaled[seeds[clusters]], 0)
        mean_offsets = _segment_sum_fixed_point(offsets, clusters, num_inducing) / jnp.maximum(cluster_sizes, 1)
        return jnp.where(cluster_sizes > 0, scaled[seeds] + mean_offsets, centers)

    max_steps = jnp.clip(
        _MAX_LLOYD_DISTANCES // (num_inducing * data.valid_row_count), _MIN_LLOYD_STEPS, _MAX_LLOYD_STEPS
    )
    _, _, centers = jax.lax.while_loop(
        lambda state: (state[0] < max_steps) & (state[1] != state[2]).any(),
        lambda state: (state[0] + 1, state[2], run_lloyd_step(state[2])),
        (0, jnp.full_like(scaled[seeds], jnp.inf), scaled[seeds]),
    )
    return jnp.where(is_index, data.X[seeds], center + scale * centers[:, : data.num_features])


def _find_categorical_columns(data: Dataset) -> list[int]:
    return [index for index in range(data.num_features) if is_categorical(data.feature_names, index)]


def _embed_levels(X: Inputs, scaled: Inputs, columns: list[int]) -> Float[Array, "n e"]:
    """Replace `columns` of `scaled` by points on the unit circle, which count about as much as a standardized column.

    Separating the levels completely would leave no clusters for the other columns when there are many combinations.
    """
    if not columns:
        return scaled
    angles = _GOLDEN_ANGLE * X[:, np.array(columns)]
    return jnp.hstack([scaled.at[:, np.array(columns)].set(jnp.cos(angles)), jnp.sin(angles)])


def _segment_sum_fixed_point(values: Inputs, segments: Int[Array, " n"], segment_count: int) -> InducingInputs:
    """Sum as 63-bit integers. A GPU adds in any order, so with floats one key could give different centers."""
    unit = (jnp.abs(values).max(0) + 1e-200) * len(values) / 2.0**62
    return unit * float64(jax.ops.segment_sum(jnp.round(values / unit).astype(jnp.int64), segments, segment_count))


def _select_by_distance(
    X: Inputs, mask: Mask, selection_count: int, initial_scores: RowValues, key: Array | None
) -> Int[Array, " m"]:
    """Select rows by their squared distance to the nearest selected row: the greatest, or at random with a `key`."""
    squared_norms = (X**2).sum(1)

    def update_scores(scores: RowValues, state: None, index: Array, step: Array) -> tuple[RowValues, None]:
        return jnp.minimum(scores, squared_norms - 2 * (X @ X[index]) + squared_norms[index]), None

    sampler = WeightedSampler.from_scores(initial_scores, mask, key)
    return select_sequentially(update_scores, sampler, None, selection_count)[-1]
