"""Masked padding rows, which let direct calls on nearby row counts share their compiled programs."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._utils.module import replace
from .._utils.precision import is_traced
from .dataset import Dataset
from .memmap import AnyDataset
from .validation import to_numpy_if_concrete

T = TypeVar("T")
DatasetT = TypeVar("DatasetT", bound=AnyDataset)

_MIN_BUCKET_STEP = 64
_MAX_BUCKET_STEP = 512
_MAX_PADDED_ROW_COUNT = 2**16
"""Larger data are not copied for padding, because their computation outweighs its compilation."""


def get_bucket_size(row_count: int) -> int:
    """Round `row_count` up, by at most an eighth if it is above 512."""
    step = min(max(2 ** max(row_count.bit_length() - 4, 0), _MIN_BUCKET_STEP), _MAX_BUCKET_STEP)
    return max(-(-row_count // step), 1) * step


def pad_to_bucket(data: DatasetT) -> DatasetT:
    """Pad concrete in-memory data on one device to their bucket size. Empty data are padded even if traced."""
    if not isinstance(data, Dataset) or data.sharding is not None or len(data) > _MAX_PADDED_ROW_COUNT:
        return data
    return data if len(data) and is_traced(data) else pad_rows(data, get_bucket_size(len(data)))  # type: ignore[return-value]


def pad_rows(data: Dataset, row_count: int) -> Dataset:
    """Append masked rows of zeros, up to `row_count` rows."""

    def pad_column(column: Array | np.ndarray) -> Array:
        shape = row_count - len(column), *column.shape[1:]
        if is_traced(column):  # With x64 off, JAX 0.10 cannot transpose a float64 `jnp.pad`.
            return jnp.concatenate([column, jnp.zeros(shape, column.dtype)])
        return _to_device(np.concatenate([np.asarray(column), np.zeros(shape, column.dtype)]), column)

    mask = np.ones(len(data), bool) if data.mask is None else data.mask
    padded: Dataset = jax.tree.map(pad_column, replace(data, mask=mask))
    return padded


def count_combined_rows(first: Dataset, second: Dataset) -> int | None:
    """Return the number of unmasked rows in both, or None if a mask is traced."""
    first_mask, second_mask = (to_numpy_if_concrete(part.row_mask) for part in (first, second))
    return None if first_mask is None or second_mask is None else int(first_mask.sum() + second_mask.sum())


def remove_padding(outputs: T, row_count: int) -> T:
    """Keep the first `row_count` entries of every leaf."""

    def slice_leaf(leaf: Array) -> Array:
        if len(leaf) == row_count:
            return leaf
        return leaf[:row_count] if is_traced(leaf) else _to_device(np.asarray(leaf)[:row_count], leaf)

    unpadded: T = jax.tree.map(slice_leaf, outputs)
    return unpadded


def _to_device(values: np.ndarray, like: Array | np.ndarray) -> Array:
    """Concrete arrays are padded and sliced on the host, because on the device each shape would compile."""
    array = jnp.asarray(values, values.dtype)
    is_committed = isinstance(like, jax.Array) and like.committed and len(like.devices()) == 1
    return jax.device_put(array, like.sharding) if is_committed else array  # type: ignore[union-attr]
