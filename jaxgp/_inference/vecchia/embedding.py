"""Coordinates in which inputs that a kernel correlates strongly are near each other."""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._data.dataset import Dataset, compute_masked_mean_std
from ..._utils.precision import apply_to_rows
from ..._utils.typing import Inputs
from ...kernels import AbstractKernel, Categorical, Constant, Deep, OnColumns, Periodic, Product, Stationary, Sum, White

Coordinates = Float[Array, "n e"]

_GROUP_SIZE = 4
_GROUP_COUNT = 1021
"""A prime. It bounds the coordinates of large codes, which would absorb the other columns in rounding."""


def embed_inputs(kernel: AbstractKernel, X: Inputs, data: Dataset) -> Coordinates:
    """Return the coordinates of `X` for a search among the training `data`, whose masked rows must be finite."""
    coordinates = _embed(kernel, X, data)
    return coordinates if coordinates.shape[1] else X


@functools.singledispatch
def _embed(kernel: object, X: Inputs, data: Dataset) -> Coordinates:
    """A kernel without lengthscales gets standardized inputs."""
    return X / compute_masked_mean_std(data.X, data.row_mask)[1]


@_embed.register(Stationary)
def _embed_stationary(kernel: Stationary, X: Inputs, data: Dataset) -> Coordinates:
    return X / kernel.lengthscale.value


@_embed.register(Constant)
@_embed.register(White)
def _embed_constant(kernel: Constant | White, X: Inputs, data: Dataset) -> Coordinates:
    return X[:, :0]


@_embed.register(Periodic)
def _embed_periodic(kernel: Periodic, X: Inputs, data: Dataset) -> Coordinates:
    phase = 2 * math.pi * X / kernel.period.value
    return jnp.hstack([jnp.cos(phase) / kernel.lengthscale.value, jnp.sin(phase) / kernel.lengthscale.value])


@_embed.register(Categorical)
def _embed_levels(kernel: Categorical, X: Inputs, data: Dataset) -> Coordinates:
    """One-hot coordinates within groups of levels, and the group's index, so the size is independent of the levels.

    Different levels are then at least as far apart as the kernel implies. A code outside the range of the data is
    equally far from all levels of the nearest group.
    """
    lowest, highest = data.X.min(0, initial=jnp.inf), data.X.max(0, initial=-jnp.inf)
    codes = jnp.clip(X, lowest, highest) if len(data) else X
    columns = [(codes == X) & (codes % _GROUP_SIZE == remainder) for remainder in range(_GROUP_SIZE)]
    columns.append(math.sqrt(2) * (codes // _GROUP_SIZE % _GROUP_COUNT))
    return jnp.hstack([column / kernel.lengthscale.value for column in columns])


@_embed.register(OnColumns)
def _embed_columns(kernel: OnColumns, X: Inputs, data: Dataset) -> Coordinates:
    columns = kernel.get_indices(X.shape[1])
    return _embed(kernel.kernel, X[:, columns], Dataset(data.X[:, columns], mask=data.mask))


@_embed.register(Deep)
def _embed_features(kernel: Deep, X: Inputs, data: Dataset) -> Coordinates:
    features, data_features = (apply_to_rows(kernel.features, A).reshape(len(A), -1) for A in (X, data.X))
    return _embed(kernel.kernel, features, Dataset(data_features, mask=data.mask))


@_embed.register(Product)
def _embed_product(kernel: Product, X: Inputs, data: Dataset) -> Coordinates:
    return jnp.hstack([_embed(part, X, data) for part in kernel.parts])


@_embed.register(Sum)
def _embed_sum(kernel: Sum, X: Inputs, data: Dataset) -> Coordinates:
    """Weight each term by its share of the variance, so that squared distances approximate the variogram."""
    variances = [jnp.where(data.row_mask, part.variances(data.X), 0).sum() for part in kernel.parts]
    terms = zip(kernel.parts, variances, strict=True)
    return jnp.hstack([jnp.sqrt(variance / sum(variances)) * _embed(part, X, data) for part, variance in terms])
