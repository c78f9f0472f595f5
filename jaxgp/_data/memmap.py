"""Memory-mapped datasets, which compiled code reads one block at a time through a host callback."""

import concurrent.futures
import functools
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._utils.jit import jit_compile
from .._utils.module import Module, replace
from .._utils.precision import float64, is_traced
from .dataset import Dataset
from .sharding import all_gather_subset
from .validation import (
    FeatureNames,
    NumericArray,
    TableLike,
    check_row_labels,
    get_feature_names,
    offset_row_indices,
    to_numeric_array,
    validate_matrix,
    validate_vector,
)

BLOCK_SIZE = 2**16
"""The number of rows that one callback reads."""

_SEQUENTIAL = -1
"""The `seed` that selects consecutive rows instead of a random sample."""


def spool(
    batches: Iterable[Sequence[TableLike]], directory: str | os.PathLike[str] | None = None
) -> tuple[np.ndarray, ...]:
    """Write batches to a temporary file and return memory maps, which models stream: `X, y = gp.spool(batches)`.

    `batches` is read once. The file takes 8 bytes per value and gives minibatches random access, so the rows
    may be in any order.

    Args:
        batches: An iterable of tuples `(X, y, ...)`. Each element after `X` has one value per row, such as
            the targets, noise variances or a mask.
        directory: The directory of the temporary file. Defaults to the system's temporary directory.

    Returns:
        One read-only float64 memory map for each element of a batch.

    Raises:
        TypeError: If a batch is not a tuple, or contains values that are not real numbers.
        ValueError: If there are no rows, or if the shapes, column labels or row labels disagree.
    """
    with tempfile.TemporaryFile(dir=directory) as file:
        num_features, feature_names, num_vectors, row_count = 0, None, 0, 0
        for batch_index, batch in enumerate(batches):
            X, *vectors = _validate_batch(batch, batch_index)
            inputs = validate_matrix(
                X,
                f"X of batch {batch_index}",
                num_features=num_features or None,
                feature_names=feature_names,
                infer_encoding=False,
            )
            num_features, feature_names = inputs.shape[1], feature_names or get_feature_names(X)
            if batch_index > 0 and len(vectors) != num_vectors:
                raise ValueError(f"Batch {batch_index} has {len(batch)} elements, expected {1 + num_vectors}.")
            num_vectors = len(vectors)
            named_vectors = {f"element {k} of batch {batch_index}": value for k, value in enumerate(vectors, 1)}
            check_row_labels(X=X, **named_vectors)
            columns = [validate_vector(value, name, len(inputs)) for name, value in named_vectors.items()]
            file.write(np.column_stack([inputs, *columns]).astype(np.float64).tobytes())
            row_count += len(inputs)
        if row_count == 0:
            raise ValueError("batches has no rows.")
        file.flush()
        table = np.memmap(file, np.float64, "r", shape=(row_count, num_features + num_vectors))
    return table[:, :num_features], *(table[:, num_features + k] for k in range(num_vectors))


def _validate_batch(batch: Any, batch_index: int) -> tuple[TableLike, ...]:
    """Reject a bare array, whose rows would be unpacked as `(X, y, ...)`."""
    # PyTorch's data loaders yield lists. A list that starts with a matrix cannot be a list of rows.
    is_unambiguous_list = isinstance(batch, list) and batch and np.ndim(batch[0]) == 2
    if not (is_unambiguous_list or (isinstance(batch, tuple) and batch)):
        raise TypeError(
            f"Batch {batch_index} must be a tuple (X, y, ...), got {type(batch).__name__}. "
            "For inputs without targets, use (X,)."
        )
    return tuple(batch)


def is_memory_mapped(value: TableLike) -> bool:
    """Return whether `value` is backed by a file. `memmap.astype` returns an `np.memmap` that is not."""
    return isinstance(value, np.memmap) and value.mode is not None


class _MemmapColumns(NamedTuple):
    """The memory-mapped arguments, with None for those that are absent or in memory."""

    X: np.ndarray
    y: np.ndarray | None
    noise: np.ndarray | None
    mask: np.ndarray | None


class _BlockReader:
    """Reads blocks on the host. Readers of the same memory are equal, so that they share compiled code."""

    def __init__(self, columns: _MemmapColumns) -> None:
        self.columns = columns
        self._layout = tuple(
            None if column is None else (column.ctypes.data, column.shape, column.strides, column.dtype)
            for column in columns
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BlockReader) and self._layout == other._layout

    def __hash__(self) -> int:
        return hash(self._layout)

    def read_block(self, block_index: int, size: int, seed: int) -> np.ndarray:
        """Return `size` rows with columns (X, y, noise, mask, row index), padded with zeros past the last row."""
        X, *vectors = self.columns
        if seed == _SEQUENTIAL:
            selection: Any = slice(block_index * size, (block_index + 1) * size)
            indices = np.arange(*selection.indices(len(X)))
        else:
            selection = indices = np.sort(np.random.default_rng([seed, block_index]).choice(len(X), size, False))
        table = np.zeros((size, X.shape[1] + 4))
        filled_rows = table[: len(indices)]
        filled_rows[:, :-4], filled_rows[:, -1] = X[selection], indices
        for column_index, column, default in zip((-4, -3, -2), vectors, (0, 0, 1), strict=True):
            filled_rows[:, column_index] = default if column is None else column[selection]
        return table.view(np.uint32)  # With x64 off, JAX rounds a callback's float64 output to float32.


class _Prefetcher:
    """Reads the next block in a background thread. All readers share one instance, which holds one block."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        self._futures: dict[tuple[_BlockReader, int, int, int], concurrent.futures.Future[np.ndarray]] = {}

    def read_block(self, reader: _BlockReader, block_index: int, size: int, seed: int) -> np.ndarray:
        with self._lock:
            future = self._futures.get((reader, block_index, size, seed))
            next_request = block_index + 1, size, seed
            self._futures = {(reader, *next_request): self._executor.submit(reader.read_block, *next_request)}
        return future.result() if future else reader.read_block(block_index, size, seed)

    def clear(self) -> None:
        with self._lock:
            self._futures = {}


_prefetcher = _Prefetcher()


class MemmapDataset(Module):
    """A dataset whose inputs are memory-mapped. `read_block` and `sample_rows` return parts of it as a `Dataset`."""

    valid_row_count: Float[Array, ""]
    in_memory: dict[str, Array]
    """The data of each row that `reader` lacks. As leaves, they are not part of the `jit` cache key."""
    reader: _BlockReader = eqx.field(static=True)
    feature_names: FeatureNames = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)
    transforms: tuple[Callable[[Dataset], Dataset], ...] = eqx.field(static=True, default=())
    num_targets: ClassVar[None] = None
    target_names: ClassVar[None] = None
    has_gradients: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.reader.columns.X)

    @property
    def noise(self) -> NumericArray | None:
        """The known noise variances: one per row, a scalar, or None."""
        return self.in_memory.get("noise", self.reader.columns.noise)

    @property
    def weights(self) -> Array | None:
        return self.in_memory.get("weights")

    @property
    def offset(self) -> Array | None:
        return self.in_memory.get("offset")

    @property
    def num_features(self) -> int:
        return int(self.reader.columns.X.shape[1])

    def select_target(self, index: Int[Array, ""] | int) -> "MemmapDataset":
        return self

    def map_blocks(self, fn: Callable[[Dataset], Dataset]) -> Self:
        """Return a data set that applies `fn` to each block that it reads."""
        return replace(self, transforms=(*self.transforms, fn))

    @property
    def row_mask(self) -> Bool[NumericArray, " n"] | bool:
        """The mask, or True if there is none."""
        mask = self.reader.columns.mask
        is_unmasked = self.in_memory.get("mask", True) if mask is None else mask == 1
        return is_unmasked if self.weights is None else is_unmasked & (self.weights > 0)

    def read_block(self, block_index: Int[Array, ""] | int) -> Dataset:
        """Read `BLOCK_SIZE` consecutive rows. Rows past the end of the dataset are masked."""
        return self._read_rows(block_index, BLOCK_SIZE, _SEQUENTIAL)

    def sample_rows(self, sample_index: Int[Array, ""] | int, size: int, key: PRNGKeyArray) -> Dataset:
        """Sample `size` rows without replacement, independently for each `sample_index`."""
        return self._read_rows(sample_index, size, jax.random.randint(key, (), 0, 2**31 - 1, jnp.int32))

    def _read_rows(self, block_index: Int[Array, ""] | int, size: int, seed: Int[Array, ""] | int) -> Dataset:
        reader = self.reader  # The compiled callback must not capture `self`, whose leaves may be tracers.
        bits = jax.pure_callback(
            lambda block_index, seed: _prefetcher.read_block(reader, int(block_index), size, int(seed)),
            jax.ShapeDtypeStruct((size, 2 * (reader.columns.X.shape[1] + 4)), jnp.uint32),
            jnp.int32(block_index),
            jnp.int32(seed),
            vmap_method="sequential",
        )
        table = jax.lax.bitcast_convert_type(bits.reshape(size, -1, 2), jnp.float64)
        indices = table[:, -1].astype(jnp.int64)
        gathered_columns: dict[str, Any] = {
            name: column[indices] if column.ndim else jnp.broadcast_to(column, (size,))
            for name, column in self.in_memory.items()
        }
        y = gathered_columns.pop("y", table[:, -4])
        noise = None if self.noise is None else gathered_columns.pop("noise", table[:, -3])
        mask = (table[:, -2] == 1) & gathered_columns.pop("mask", True) & (gathered_columns.get("weights", 1) > 0)
        data = Dataset(table[:, :-4], y, noise, mask, self.feature_names, self.dtype, **gathered_columns)
        return functools.reduce(Dataset.map_blocks, self.transforms, data)


AnyDataset = Dataset | MemmapDataset


@jit_compile
def sample_in_memory(data: AnyDataset, key: PRNGKeyArray) -> Dataset:
    """Return in-memory rows: all of `data`, or a sample of up to `BLOCK_SIZE` if they are memory-mapped or sharded."""
    return (
        data.sample_rows(0, BLOCK_SIZE, key)
        if isinstance(data, MemmapDataset)
        else all_gather_subset(data, key, BLOCK_SIZE)
    )


def open_memmap_dataset(
    X: np.memmap, columns: dict[str, TableLike], validate_block: Callable[..., Dataset]
) -> MemmapDataset:
    """Build a memory-mapped dataset, after calling `validate_block(X, **columns)` on each block."""
    check_row_labels(**columns)
    vectors = {name: _validate_column(value, name, len(X)) for name, value in columns.items()}
    valid_row_count = 0
    for start in range(0, len(X), BLOCK_SIZE):
        selection = slice(start, start + BLOCK_SIZE)
        block = {name: column[selection] if column.ndim else column for name, column in vectors.items()}
        with offset_row_indices(start), jax.ensure_compile_time_eval():
            data = validate_block(X[selection], **block)
        valid_row_count += len(data) if data.mask is None else int(np.asarray(data.mask).sum())
    memmaps = {
        name: column for name, column in vectors.items() if is_memory_mapped(column) and name in _MemmapColumns._fields
    }
    in_memory = {
        name: jnp.asarray(column == 1) if name == "mask" else float64(column)
        for name, column in vectors.items()
        if name not in memmaps
    }
    reader = _BlockReader(
        _MemmapColumns(X[:, None] if X.ndim == 1 else X, *map(memmaps.get, _MemmapColumns._fields[1:]))
    )
    _prefetcher.clear()  # The file may have changed since an earlier call prefetched a block.
    return MemmapDataset(float64(valid_row_count), in_memory, reader, data.feature_names, data.dtype)


def _validate_column(column: TableLike, name: str, row_count: int) -> np.ndarray:
    """Convert `column` to shape (row_count,) without loading a memory map. A scalar stays a scalar."""
    if is_traced(column):
        raise TypeError(f"{name} must not be traced when X is memory-mapped. Load X with gp.asarray(X).")
    if is_memory_mapped(column) and column.shape in ((row_count,), (row_count, 1)):
        return column if column.ndim == 1 else column[:, 0]
    array = np.asarray(to_numeric_array(column, name))
    return (
        array if name not in ("y", "mask") and array.ndim == 0 else np.asarray(validate_vector(array, name, row_count))
    )
