"""A test for structure that inducing inputs leave unexplained: the correlation of neighboring residuals."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._data.dataset import Dataset, compute_masked_mean_std
from .._data.memmap import AnyDataset, sample_in_memory
from .._inference.observations import to_latent_targets
from .._inference.vecchia.embedding import embed_inputs
from .._utils.compat import argmin
from .._utils.module import replace
from .._utils.typing import Flag, RowValues
from ..kernels import AbstractKernel
from ..likelihoods import AbstractGaussian
from .base import AbstractPosterior

_MAX_PAIR_COUNT = 512
_MAX_CANDIDATE_COUNT = 2**15
_MIN_CORRELATION = 0.2
_MIN_Z_SCORE = 4.5
"""Mutual neighbors count twice, so this is at least 3.2 standard errors."""
_MIN_RELATIVE_COVARIANCE = 1e-3
"""Relative to the variance of y. The residuals of noiseless targets are correlated however small they are."""


def are_residuals_correlated(posterior: AbstractPosterior, kernel: AbstractKernel, data: AnyDataset) -> Flag:
    """Return whether the residuals of a sample of rows correlate with those of their nearest distinct rows."""
    if not isinstance(data, Dataset) or data.sharding is not None:
        data = sample_in_memory(data, jax.random.key(0))
    data = jax.lax.stop_gradient(data)
    if len(data) > _MAX_CANDIDATE_COUNT:
        data = _take_evenly(data, _MAX_CANDIDATE_COUNT)
    data = data.fill_masked_rows()
    rows = _take_evenly(data, min(len(data), _MAX_PAIR_COUNT))
    points = embed_inputs(kernel, data.X, data)

    def find_neighbor(point: Float[Array, " e"]) -> Int[Array, ""]:
        distances = ((points - point) ** 2).sum(1)
        return argmin(jnp.where(data.row_mask & (distances > 0), distances, jnp.inf))

    neighbors = data.take(jax.lax.map(find_neighbor, embed_inputs(kernel, rows.X, data)))
    pairs = jax.tree.map(
        lambda *columns: jnp.concatenate(columns), *(replace(part, mask=None) for part in (rows, neighbors))
    )
    first, second = jnp.where(rows.row_mask, _compute_residuals(posterior, pairs).reshape(2, -1), 0)
    products = first * second
    target_variance = compute_masked_mean_std(_get_targets(posterior, rows), rows.row_mask)[1] ** 2
    thresholds = (
        _MIN_CORRELATION * (first @ first + second @ second) / 2,
        _MIN_Z_SCORE * jnp.sqrt(products @ products),
        _MIN_RELATIVE_COVARIANCE * target_variance * rows.valid_row_count,
    )
    return products.sum() > jnp.stack(thresholds).max()


def _take_evenly(data: Dataset, size: int) -> Dataset:
    """Return `size` rows spaced evenly among the unmasked ones. A random sample would take longer to compile."""
    counts = jnp.cumsum(data.row_mask, dtype=jnp.int32)
    ranks = (jnp.arange(size, dtype=jnp.int64) * jnp.maximum(counts[-1], size) // size).astype(jnp.int32)
    indices = jnp.searchsorted(counts, jnp.minimum(ranks + 1, counts[-1]))
    return replace(data.take(indices), mask=ranks < counts[-1])


def _get_targets(posterior: AbstractPosterior, data: Dataset) -> RowValues:
    likelihood = posterior.likelihood
    return to_latent_targets(likelihood, data).y if isinstance(likelihood, AbstractGaussian) else data.y


def _compute_residuals(posterior: AbstractPosterior, data: Dataset) -> RowValues:
    likelihood = posterior.likelihood
    if isinstance(likelihood, AbstractGaussian):
        return _get_targets(posterior, data) - posterior.compute_mean(data.X)

    def predict_row(mean: Array, variance: Array, offset: Array | None, trials: Array | None) -> Array:
        row_likelihood = likelihood if trials is None else likelihood.with_trials(trials)
        return row_likelihood.predictive_moments(mean if offset is None else mean + offset, variance)[0]

    try:
        predicted = jax.vmap(predict_row)(*posterior.compute_marginals(data.X), data.offset, data.trials)
    except NotImplementedError:  # `moments` is optional, and `fit` must work without it.
        return jnp.zeros_like(data.y)
    if predicted.ndim == 1:
        return data.y - predicted
    # With a probability for each class, this is the residual of the indicator of the first class.
    return (data.y == 0) - predicted[:, 0]
