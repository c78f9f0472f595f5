"""The validated in-memory dataset that the rest of the package operates on."""

from collections.abc import Callable
from typing import Any, Self, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from .._utils.module import Module, replace
from .._utils.precision import float64, get_result_dtype
from .._utils.random import sample_uniform
from .validation import (
    FeatureNames,
    TableLike,
    check_row_labels,
    check_values,
    encode_matrix,
    to_numpy_if_concrete,
    validate_vector,
)


class RowArguments(TypedDict, total=False):
    """The keywords that give data for each row, wherever training data are taken.

    With several targets or with `gradients`, `noise`, `mask`, `weights` and `offset` may also have a column for each.
    """

    noise: TableLike
    """Each row's known noise variance, which is added to that of a Gaussian likelihood."""
    mask: TableLike
    """False for rows to exclude, which may hold any values."""
    weights: TableLike
    """Non-negative frequency weights: a row of weight 2 counts as two equal rows."""
    offset: TableLike
    """A known term that is added to the latent function, such as the logarithm of a count's exposure."""
    trials: TableLike
    """The number of trials of a `Binomial` likelihood."""
    gradients: TableLike
    """Observed derivatives of the target in each input column, (n, d)."""


class Dataset(Module):
    """Inputs, with optional targets and the data of `RowArguments`."""

    X: Float[Array, "n d"]
    """The float64 inputs."""
    y: Any = None
    """The float64 targets, (n,) or (n, p), or None."""
    noise: Any = None
    """Each row's known noise variance, or None."""
    mask: Any = None
    """False for rows to exclude, which may hold NaN, or None."""
    feature_names: FeatureNames = eqx.field(static=True, default=None)
    dtype: np.dtype = eqx.field(static=True, default=np.dtype(np.float64))
    """The dtype of the results returned to the caller."""
    sharding: Any = eqx.field(static=True, default=None)
    """The sharding of the rows across devices, or None."""
    axes: Any = eqx.field(static=True, default=None)
    """Inside `shard_map`, the mesh axes over which the rows are sharded."""
    weights: Any = None
    """Frequency weights with the shape of `y`, or None. They are zero for a masked target in an unmasked row."""
    offset: Any = None
    trials: Any = None
    has_gradients: bool = eqx.field(static=True, default=False)
    """Whether the columns of `y` are one target and its d derivatives."""
    target_names: FeatureNames = eqx.field(static=True, default=None)

    def __len__(self) -> int:
        return self.X.shape[0]

    @property
    def num_features(self) -> int:
        """The number of features."""
        return self.X.shape[1]

    @property
    def row_mask(self) -> Bool[Array, " n"]:
        """The mask, or all true if there is none."""
        return jnp.ones_like(self.X[:, 0], dtype=bool) if self.mask is None else self.mask

    @property
    def valid_row_count(self) -> Float[Array, ""]:
        """The number of unmasked rows, summed over all shards."""
        valid_count = float64(len(self)) if self.mask is None else self.mask.sum(dtype=jnp.float64)
        return valid_count if self.axes is None else jax.lax.psum(valid_count, self.axes)

    @property
    def row_weights(self) -> Float[Array, "n *p"]:
        """The weights, or ones if there are none, with zeros in masked rows."""
        return float64(self.row_mask) if self.weights is None else jnp.where(self.row_mask, self.weights.T, 0).T

    @property
    def num_targets(self) -> int | None:
        """The number p of columns of `y`, or None if there is one target."""
        return None if self.y is None or self.y.ndim == 1 or self.has_gradients else self.y.shape[1]

    def get_noise_variances(self, likelihood_variance: Float[Array, "*p"]) -> Float[Array, "n *p"]:
        """Return each row's total noise variance: `likelihood_variance` plus its known `noise`."""
        zeros = jnp.zeros_like(self.X[:, :1] if likelihood_variance.ndim else self.X[:, 0])
        return likelihood_variance + (zeros if self.noise is None else self.noise)

    def select_target(self, index: Int[Array, ""] | int) -> "Dataset":
        """Return the data of one column of `y`, or all data if `y` is a vector."""
        if self.y.ndim == 1:
            return self
        columns = jax.tree.map(lambda column: column[:, index] if column.ndim == 2 else column, replace(self, X=None))
        mask = self.mask if self.weights is None else self.row_mask & (columns.weights > 0)
        return replace(columns, X=self.X, mask=mask, has_gradients=False, target_names=None)

    def map_blocks(self, fn: Callable[[Self], Self]) -> Self:
        """Return `fn(self)`. A memory-mapped data set applies `fn` to each block that it reads."""
        return fn(self)

    def take(self, indices: Int[Array, " k"] | slice) -> "Dataset":
        """Return the rows at `indices`."""
        return jax.tree.map(lambda column: column[indices], self)

    def sample_subset(self, key: PRNGKeyArray, size: int) -> "Dataset":
        """Sample `size` rows, or return all rows if there are at most `size`."""
        if len(self) <= size:
            return self
        # Stratified sampling, with one row from each of `size` equal ranges of unmasked rows, needs no sort.
        valid_count = len(self) if self.mask is None else self.mask.sum(dtype=jnp.int64)
        edges = (jnp.arange(size + 1, dtype=jnp.int64) * jnp.maximum(valid_count, size) // size).astype(jnp.int32)
        ranks = jax.random.randint(key, (size,), edges[:-1], edges[1:], jnp.int32)
        if self.mask is None:
            return self.take(ranks)
        indices = jnp.searchsorted(jnp.cumsum(self.mask, dtype=jnp.int32), jnp.minimum(ranks + 1, valid_count))
        return replace(self.take(indices), mask=ranks < valid_count)

    def sample_indices(self, key: PRNGKeyArray, size: int) -> Int[Array, " size"]:
        """Return the first `size` indices of a random permutation in which masked rows come last."""
        priority = jnp.where(self.row_mask, sample_uniform(key, (len(self),)), -1).astype(jnp.float32)
        return jax.lax.top_k(priority, size)[1]

    def fill_masked_rows(self) -> Self:
        """Overwrite masked rows with the first unmasked row, because 0 * NaN is NaN in values and gradients."""
        if self.mask is None or len(self) == 0:
            return self
        first_valid_index = jnp.argmax(self.mask)

        def fill_column(column: Array) -> Array:
            fill_value = jax.lax.stop_gradient(column[first_valid_index])
            fill_value = jnp.where(self.mask[first_valid_index], fill_value, jnp.zeros_like(fill_value))
            return jnp.where(self.mask.reshape(-1, *[1] * (column.ndim - 1)), column, fill_value[None])

        return replace(jax.tree.map(fill_column, self), mask=self.mask)


def validate_input_dataset(X: TableLike, mask: TableLike = None, **options: Any) -> Dataset:
    """Validate inputs and an optional mask, and return them as a `Dataset`. `options` go to `encode_matrix`."""
    inputs, feature_names = encode_matrix(X, **options)
    check_row_labels(X=X, mask=mask)
    if mask is not None:
        mask = validate_mask(mask, len(inputs))
    check_values(
        np.isfinite, inputs, "X", "it must be finite.", mask=mask, feature_names=feature_names, suggest_mask=True
    )
    return Dataset(float64(inputs), mask=mask, feature_names=feature_names, dtype=get_result_dtype(X))


def validate_mask(mask: TableLike, row_count: int) -> Bool[Array, " n"]:
    mask = validate_vector(mask, "mask", row_count)
    if isinstance(mask, jax.Array) and mask.dtype == bool:
        return mask
    check_values(lambda values: (values == 0) | (values == 1), mask, "mask", "it must be true or false for each row.")
    return jnp.asarray(mask.astype(bool))


def count_valid_rows(data: Any) -> float | Array:
    """Return the number of unmasked rows, or raise a ValueError if it is zero.

    Fitting and initialization need data. Objectives and conditioning do not: without data they give the prior.
    """
    if len(data) == 0:
        raise ValueError("X has no rows.")
    if isinstance(data, Dataset) and data.mask is None:
        return len(data)
    counts = to_numpy_if_concrete(data.mask if isinstance(data, Dataset) else data.valid_row_count)
    if counts is not None and not counts.any():
        raise ValueError("mask is false for every row, which leaves no data.")
    return data.valid_row_count if counts is None else float(counts.sum())


def compute_total_weight(data: Any) -> float | Array:
    """Return the number of observations of an average target: `count_valid_rows`, with weights as frequencies."""
    row_count = count_valid_rows(data)
    if not isinstance(data, Dataset) or data.weights is None:
        return row_count
    weights, mask = map(to_numpy_if_concrete, (data.weights, data.mask))
    if weights is None or mask is None:
        return data.row_weights.sum(0).mean()
    return float(weights[mask].sum(0).mean())


def compute_masked_mean_std(
    values: Float[Array, "n *d"], mask: Shaped[Array, "n *#d"] | Shaped[Array, " n"]
) -> tuple[Float[Array, "*d"], Float[Array, "*d"]]:
    """Compute the mean and standard deviation of the unmasked rows. `mask` may also hold frequency weights.

    For a constant column, the standard deviation is replaced by the column's magnitude, or by 1 if that is zero.
    """
    if mask.ndim == 2:
        return jax.vmap(compute_masked_mean_std, 1)(values, mask)
    weights = (float64(mask) / (mask.sum(dtype=jnp.float64) + 1e-300)).reshape(-1, *[1] * (values.ndim - 1))
    # Subtracting a row of the data makes a constant column exactly zero, whatever its magnitude.
    # The argmax depends on `values`, because XLA would spend seconds constant-folding it over a constant mask.
    reference_row = values[jnp.argmax((mask > 0) & ~jnp.isnan(values.reshape(len(values), -1)[:, 0]))]
    offsets = jnp.where(weights > 0, values - reference_row[None], 0)
    mean_offset = (weights * offsets).sum(0)
    std = jnp.sqrt((weights * (offsets - mean_offset[None]) ** 2).sum(0))
    fallback_std = jnp.where(reference_row == 0, 1, jnp.abs(reference_row))
    return reference_row + mean_offset, jnp.where(std == 0, fallback_std, std)
