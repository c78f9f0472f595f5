"""The reduction of data to what closed-form inference takes: rows of f plus independent Gaussian noise."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.chunking import reduce_chunks
from .._data.dataset import Dataset
from .._data.memmap import BLOCK_SIZE, AnyDataset, MemmapDataset
from .._data.sharding import shard_map_rows
from .._utils.module import replace
from .._utils.precision import float64
from .._utils.typing import Scalar
from ..likelihoods import AbstractGaussian, Gaussian, Likelihood
from .derivatives import append_operators

DatasetT = TypeVar("DatasetT", Dataset, MemmapDataset, AnyDataset)
RowsT = TypeVar("RowsT", bound=Dataset)


def check_row_arguments(likelihood: Likelihood, noise: object, offset: object) -> None:
    """Raise a TypeError if `noise` or `offset` is given and has no meaning for `likelihood`."""
    name = type(likelihood).__name__
    if noise is not None and not isinstance(likelihood, AbstractGaussian):
        raise TypeError(f"`noise` needs a Gaussian likelihood, but this one is {name}.")
    if offset is not None and likelihood.num_latent > 1:
        raise TypeError(f"`offset` needs one latent function, but {name} has {likelihood.num_latent}.")


def prepare_observations(likelihood: AbstractGaussian, data: DatasetT) -> tuple[Float[Array, "*p"], DatasetT]:
    """Return the noise variance, and data whose targets are on the latent scale, without offsets.

    If the likelihood has a `gradient_variance`, each derivative becomes a row, and all noise becomes known noise.
    """
    data = data.map_blocks(_make_latent_transform(type(likelihood)))
    if likelihood.gradient_variance is None or isinstance(data, MemmapDataset):  # A file has no derivatives.
        return likelihood.variance.value, data
    return float64(0), _stack_operators(likelihood, data)


def to_latent_targets(likelihood: AbstractGaussian, data: Dataset) -> Dataset:
    return _make_latent_transform(type(likelihood))(data)


@functools.cache  # A memory-mapped data set holds the result, whose identity is then part of `jit`'s cache key.
def _make_latent_transform(likelihood_class: type[AbstractGaussian]) -> Callable[[Dataset], Dataset]:
    def transform(data: Dataset) -> Dataset:
        if issubclass(likelihood_class, Gaussian) and data.offset is None:
            return data
        data = data.fill_masked_rows()
        y = likelihood_class.transform_targets(data.y)
        return replace(data, y=y if data.offset is None else y - data.offset, offset=None)

    return transform


def _stack_operators(likelihood: AbstractGaussian, data: Dataset) -> Dataset:
    """Give each observation a row, in the order (y₁, ∂₁y₁, …, y₂, …)."""
    assert likelihood.gradient_variance is not None
    if not data.has_gradients:
        return replace(data, X=append_operators(data.X, 0), noise=data.get_noise_variances(likelihood.variance.value))
    data, (row_count, operator_count) = data.fill_masked_rows(), data.y.shape
    gradient_variance = jnp.broadcast_to(likelihood.gradient_variance.value, data.num_features)
    noise = data.get_noise_variances(jnp.append(likelihood.variance.value, gradient_variance))
    X = jnp.broadcast_to(data.X[:, None], (row_count, operator_count, data.num_features))
    operators = jnp.zeros_like(data.y) + jnp.arange(operator_count)
    X = append_operators(X.reshape(-1, data.num_features), operators.ravel())
    weights = None if data.weights is None else data.weights.ravel()
    mask = jnp.broadcast_to(data.row_mask[:, None], data.y.shape).ravel() & (weights is None or weights > 0)
    return replace(data, X=X, y=data.y.ravel(), noise=noise.ravel(), mask=mask, weights=weights, has_gradients=False)


@shard_map_rows()
def compute_log_jacobian(likelihood: AbstractGaussian, data: AnyDataset) -> Scalar | float:
    """Return what turns the log density of the latent targets into that of the targets."""
    if isinstance(likelihood, Gaussian):
        return 0.0

    def process_chunk(chunk: Dataset) -> tuple[Scalar, None]:
        weights = chunk.row_weights.T
        return jnp.where(weights > 0, weights * likelihood.compute_log_jacobian(chunk.y).T, 0).sum(), None

    total: Scalar = reduce_chunks(process_chunk, data, BLOCK_SIZE)[0]
    return total


def fold_weights(noise_variance: Scalar, data: RowsT) -> tuple[RowsT, Array | float]:
    """Return equivalent data without weights, and each row's log c in N(y | f, σ²)ʷ = c · N(y | f, σ² / w)."""
    if data.weights is None:
        return data, 0.0
    data = data.fill_masked_rows()
    noise, weights = data.get_noise_variances(noise_variance), jnp.where(data.row_mask, data.weights, 1)
    log_noise = jnp.log(2 * math.pi * jnp.where((weights == 1) & (noise == 0), 1, noise))
    log_constants = -0.5 * ((weights - 1) * log_noise + jnp.log(weights))
    return replace(data, noise=noise / weights - noise_variance, weights=None), log_constants
