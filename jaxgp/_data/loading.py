"""The entry point that validates all training data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .dataset import Dataset
from .memmap import BLOCK_SIZE, is_memory_mapped, open_memmap_dataset
from .rows import validate_dataset
from .sharding import attach_sharding
from .validation import TableLike


def load_dataset(
    X: TableLike,
    y: TableLike,
    rows: Mapping[str, TableLike],
    check_data: Callable[[Dataset], None],
    *,
    stream: bool = True,
    **options: Any,
) -> Any:
    """Apply `validate_dataset`, with `options`, and then `check_data` to in-memory, sharded or memory-mapped data.

    The result is a `MemmapDataset` if `stream` is true, `X` is a memory map of more than `BLOCK_SIZE` rows, and each
    row has one observation.
    """

    def validate_rows(X: TableLike, y: TableLike, **rows: TableLike) -> Dataset:
        data = validate_dataset(X, y, rows, **options)
        check_data(data)
        return data

    is_large_file = stream and is_memory_mapped(X) and len(X) > BLOCK_SIZE
    if is_large_file and np.shape(y)[1:] in ((), (1,)) and "gradients" not in rows:
        return open_memmap_dataset(X, {"y": y, **rows}, validate_rows)
    return attach_sharding(validate_rows(X, y, **rows))
