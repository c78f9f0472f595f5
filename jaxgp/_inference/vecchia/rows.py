"""The rows whose conditionals enter an objective: all of them, or a weighted sample."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._data.dataset import Dataset
from ..._data.sharding import replicate_array, replicate_dataset, shard_map_rows
from ..._utils.jit import jit_compile
from ..._utils.module import replace
from ..._utils.precision import float64
from ..._utils.typing import RowValues
from ...kernels import AbstractKernel
from ..observations import fold_weights
from .conditionals import ConditionedRows, VecchiaPrior
from .embedding import embed_inputs
from .search import MISSING, find_nearest_predecessors

_POOL_RATIO = 16
"""How many rows are screened for each one that is sampled."""
_SCREENING_NEIGHBOR_COUNT = 2
_CAPPING_ITERATIONS = 4


def prepare_training_rows(data: Dataset) -> Dataset:
    """Return the rows that neighbors are taken from: on every device, and finite where masked."""
    rows = replicate_dataset(data)
    return replace(rows, mask=rows.row_mask).fill_masked_rows()


@jit_compile
def select_rows(
    kernel: AbstractKernel, data: Dataset, num_neighbors: int, size: int | None = None, exponent: int = 1
) -> tuple[ConditionedRows, Dataset]:
    """Return at most `size` rows with their nearest predecessors, and the training rows that those index.

    The rows are spaced evenly through the order. An `exponent` above 1 favors early rows, whose neighbors are far.
    """
    training_rows = prepare_training_rows(data)
    positions = _space_positions(data, size or len(data), exponent)
    return _look_up_positions(kernel, positions, training_rows, num_neighbors, data), training_rows


def sample_rows(prior: VecchiaPrior, data: Dataset, num_neighbors: int, size: int) -> tuple[ConditionedRows, Dataset]:
    """Like `select_rows`, but by importance sampling, with each row weighted by its inverse inclusion probability.

    A third of the sample is uniform. A third follows the squared errors, because with heavy tails a few rows decide the
    noise variance. A third favors early rows, whose distant neighbors decide the mean and the long-range behavior.
    """
    if len(data) <= size:
        return select_rows(prior.kernel, data, num_neighbors)
    training_rows = prepare_training_rows(data)
    positions = jnp.floor(_space_positions(data, _POOL_RATIO * size, 2))
    pool = _look_up_positions(prior.kernel, positions, training_rows, _SCREENING_NEIGHBOR_COUNT, data)
    pool, _ = fold_weights(prior.noise_variance, pool)
    folded_rows, _ = fold_weights(prior.noise_variance, training_rows)
    errors = replicate_array(_compute_squared_errors(pool, prior, folded_rows))
    # Each row of the pool stands for those up to the next one.
    gaps = jnp.diff(jnp.minimum(positions, data.valid_row_count), append=data.valid_row_count)
    criteria = gaps * jnp.stack([jnp.ones_like(errors), errors, 1 / (positions + size / 16)])
    scores = size * (criteria / (criteria.sum(1, keepdims=True) + 1e-100)).sum(0)
    probabilities = _compute_inclusion_probabilities(scores, size)

    # Systematic sampling, which takes no row twice.
    indices = jnp.searchsorted(jnp.cumsum(probabilities), _make_slots(data, size) + 0.5, method="scan")
    positions = positions.at[indices].get(mode="fill", fill_value=len(data))
    rows = _look_up_positions(prior.kernel, positions, training_rows, num_neighbors, data)
    # The weights sum to about the sample's size, so that it informs q(v) only as much as that many rows do.
    weights = gaps / jnp.where(gaps > 0, probabilities, 1) * size / jnp.maximum(data.valid_row_count, size)
    return replace(rows, sampling_weights=weights.at[indices].get(mode="fill", fill_value=0)), training_rows


def _make_slots(data: Dataset, size: int) -> Float[Array, " slots"]:
    """Return 0, 1, ..., up to `size` rounded up so that the devices of `data` get equal shares."""
    shard_count = 1 if data.sharding is None else data.sharding.mesh.size
    return float64(jnp.arange(-(-size // shard_count) * shard_count))


def _space_positions(data: Dataset, size: int, exponent: int) -> Float[Array, " slots"]:
    size = min(size, len(data))
    slots = _make_slots(data, size)
    return slots + jnp.maximum(data.valid_row_count - size, 0) * (slots / size) ** exponent


def _look_up_positions(
    kernel: AbstractKernel, positions: RowValues, training_rows: Dataset, num_neighbors: int, like: Dataset
) -> ConditionedRows:
    """Return the rows at `positions` in the order, sharded as `like` is."""

    @shard_map_rows(has_row_outputs=True)
    def look_up(queries: Dataset, kernel: AbstractKernel, data: Dataset) -> ConditionedRows:
        points, count = embed_inputs(kernel, data.X, data), min(num_neighbors, len(data) - 1)
        indices, neighbors = find_nearest_predecessors(points, data.row_mask, queries.X[:, 0].astype(jnp.int32), count)
        rows = data.take(jnp.maximum(indices, 0))
        return ConditionedRows(
            rows.X, rows.y, rows.noise, indices != MISSING, weights=rows.weights, neighbors=neighbors
        )

    queries = Dataset(positions[:, None], sharding=like.sharding)
    return replace(look_up(queries, kernel, training_rows), sharding=like.sharding)


@shard_map_rows(has_row_outputs=True)
def _compute_squared_errors(rows: ConditionedRows, prior: VecchiaPrior, data: Dataset) -> RowValues:
    """Return r̃² / λ, and 0 for masked rows."""
    return rows.row_mask * prior.map_conditionals(lambda terms: terms.residual**2 / terms.variance, rows, data)


def _compute_inclusion_probabilities(scores: RowValues, size: int) -> RowValues:
    """Return min(1, c · `scores`), with c such that the sum is close to `size` but does not exceed it."""

    def redistribute(_: Array, probabilities: RowValues) -> RowValues:
        is_capped = probabilities >= 1
        factor = (size - is_capped.sum(dtype=jnp.float64)) / jnp.maximum(jnp.where(is_capped, 0, scores).sum(), 1)
        return jnp.where(is_capped, 1, jnp.minimum(factor * scores, 1))

    probabilities = jax.lax.fori_loop(0, _CAPPING_ITERATIONS, redistribute, jnp.zeros_like(scores))
    return jnp.where((scores > 0).sum() <= size, scores > 0, probabilities)
