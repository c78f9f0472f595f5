"""Conversion of arrays, lists, series and data frames to validated numeric arrays."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._utils.precision import float64, is_traced
from .encoding import EncodedFeatureNames, LevelEncoding, encode_column, get_encoding, infer_column_encoding
from .encoding import FeatureNames as FeatureNames
from .frames import (
    DATE_TYPES,
    DURATION_TYPES,
    is_frame,
    is_missing_type,
    is_pandas,
    normalize_label,
    read_column,
    split_frame,
    split_unlabeled,
    to_numpy_time,
    to_seconds,
)
from .frames import Label as Label

TableLike: TypeAlias = Any
"""An array, a list, a series or a data frame."""

NumericArray: TypeAlias = np.ndarray | Array

# NumPy's cast to float64 accepts most of these types, and would read "02134" as 2134.
_NON_REAL_TYPES = {
    (str, bytes, bytearray): "text. Encode it as numbers, for example with one column per category.",
    DATE_TYPES: "datetime values. Subtract a reference date, which gives durations.",
    (complex, np.complexfloating): "complex values. Pass the real and imaginary parts separately.",
}

_row_offset = contextvars.ContextVar("row_offset", default=0)


def asarray(x: TableLike) -> Float[Array, "..."]:
    """Convert data to a float64 JAX array, which `jit` and `vmap` do not round to float32 with x64 off.

    Args:
        x: An array, a list, a series or a data frame. Missing and masked entries become NaN, and durations
            become seconds.

    Returns:
        A float64 array with the shape of `x`.

    Raises:
        TypeError: If `x` contains text, dates or other values that are not real numbers.
    """
    return float64(to_numeric_array(x, "x"))


def to_numeric_array(value: TableLike, name: str) -> NumericArray:
    """Convert `value` to a float64 NumPy array, with NaN for missing entries. A real JAX array is returned as is."""
    if isinstance(value, jax.Array):
        _check_real_type(value.dtype.type, name)
        return value
    if is_frame(value):
        columns = split_frame(value, name).items()
        arrays = [to_numeric_array(column, f"column {label!r} of {name}") for label, column in columns]
        return np.column_stack(arrays) if arrays else np.empty((len(value), 0))
    if value is None:
        raise TypeError(f"{name} must be real numbers, got None.")
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} must be dense, got a sparse {type(value).__name__}. Convert it with .toarray().")
    if np.ma.isMaskedArray(value):
        return np.where(np.ma.getmaskarray(value), np.nan, to_numeric_array(np.ma.getdata(value), name))
    if isinstance(value, list | tuple):
        if is_traced(value):
            entries = [to_numeric_array(entry, name) for entry in value]
            return jnp.stack([entry if is_traced(entry) else float64(entry) for entry in entries])
        if any(map(np.ma.isMaskedArray, jax.tree.leaves(value))):  # np.asarray would discard the masks.
            value = [to_numeric_array(entry, name) for entry in value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, with rows of equal length: {error}") from None
    if array.dtype == object:
        return _convert_objects(array, name)
    if array.dtype.kind == "m":
        if isinstance(value, list | tuple):  # np.asarray gives integers the unit of the durations beside them.
            return np.array([to_numeric_array(entry, name) for entry in value])
        return to_seconds(array)
    if array.dtype.names:
        raise TypeError(f"{name} must be real numbers, got a structured array with fields {array.dtype.names}.")
    _check_real_type(array.dtype.type, name)
    return array.astype(np.float64, copy=False)


def _check_real_type(scalar_type: type, name: str) -> None:
    for types, description in _NON_REAL_TYPES.items():
        if issubclass(scalar_type, types):
            raise TypeError(f"{name} must be real numbers, got {description}")


def _convert_objects(array: np.ndarray, name: str) -> np.ndarray:
    """Convert an object array, in which None, `pandas.NA`, `pandas.NaT` and `numpy.ma.masked` are missing entries."""
    entry_types = set(map(type, array.flat))
    missing_types = set(filter(is_missing_type, entry_types))
    for entry_type in entry_types - missing_types:
        _check_real_type(entry_type, name)

    def convert_entry(entry: Any) -> float:
        return float(to_seconds(np.asarray(to_numpy_time(entry))) if isinstance(entry, DURATION_TYPES) else entry)

    try:
        values = [math.nan if type(entry) in missing_types else convert_entry(entry) for entry in array.flat]
    except (TypeError, ValueError):
        type_names = ", ".join(sorted(cls.__name__ for cls in entry_types))
        raise TypeError(f"{name} must be real numbers, got objects of type {type_names}.") from None
    return np.array(values, np.float64).reshape(array.shape)


def _encode_table(
    X: TableLike, name: str, feature_names: FeatureNames, infer_encoding: bool
) -> tuple[NumericArray, FeatureNames]:
    """Return `X` as numbers with its `feature_names`. An array of numbers is taken to be encoded already."""
    if is_frame(X):
        columns = split_frame(X, name)
        if feature_names and getattr(feature_names, "is_labeled", True):
            if set(columns) != set(feature_names):
                raise ValueError(f"{name} has columns {list(columns)}, but the model was given {list(feature_names)}.")
            columns = {label: columns[label] for label in feature_names}
    elif (unlabeled := split_unlabeled(X)) is None:
        return to_numeric_array(X, name), feature_names
    elif len(unlabeled) == 1:
        columns = {normalize_label(getattr(X, "name", None) or "x"): unlabeled[0]}
    else:
        columns = {f"x{index}": column for index, column in enumerate(unlabeled)}
    if not columns:
        return np.empty((len(X), 0)), feature_names
    if feature_names and len(columns) != len(feature_names):
        raise ValueError(f"{name} has {len(columns)} columns, but the model was given {list(feature_names)}.")

    arrays, encodings = [], []
    for index, (label, native) in enumerate(columns.items()):
        column_name = f"column {label!r} of {name}" if is_frame(X) or len(columns) > 1 else name
        column, encoding = read_column(native, column_name), get_encoding(feature_names, index)
        if isinstance(column, np.ndarray):
            column = np.asarray(to_numeric_array(column, column_name))
        if infer_encoding and not feature_names:
            column, encoding = infer_column_encoding(column, column_name)
        arrays.append(encode_column(column, encoding, column_name))
        encodings.append(encoding)
    if not feature_names and any(encodings):
        feature_names = EncodedFeatureNames(tuple(columns), tuple(encodings), is_frame(X))
    return np.column_stack(arrays), feature_names or (tuple(columns) if is_frame(X) else None)


def get_feature_names(X: TableLike) -> FeatureNames:
    """Return the column labels of `X`, with their encodings unless all columns are numbers. None for numeric arrays."""
    return _encode_table(X, "X", None, True)[1] if is_frame(X) or split_unlabeled(X) else None


def is_categorical(feature_names: FeatureNames, index: int) -> bool:
    """Return whether column `index` holds the codes of text, categories or booleans."""
    return isinstance(get_encoding(feature_names, index), LevelEncoding)


def decode_column(values: TableLike, feature_names: FeatureNames, index: int) -> np.ndarray:
    """Invert the encoding of column `index`.

    The result is datetime64 (in UTC if the column had a time zone), timedelta64, an object array of levels with None
    for unseen ones, or float64.
    """
    encoding, array = get_encoding(feature_names, index), np.asarray(values, np.float64)
    return array if encoding is None else encoding.decode(array)


def check_row_labels(**arguments: TableLike) -> None:
    """Raise a ValueError if pandas arguments have the same row labels in different orders.

    Rows are paired by position. Indexes with other labels are accepted, as for targets that are shifted in time.
    """
    indexes = [(name, value.index) for name, value in arguments.items() if is_pandas(value)]
    for (first_name, first_index), (name, index) in itertools.combinations(indexes, 2):
        if len(index) != len(first_index) or index.equals(first_index) or set(index) != set(first_index):
            continue
        for row, (label, expected) in enumerate(zip(index, first_index, strict=True)):
            if normalize_label(label) != normalize_label(expected):
                raise ValueError(
                    f"The row labels of {name} and {first_name} disagree: at row {row}, the index of {name} is "
                    f"{label!r} and the index of {first_name} is {expected!r}. Align them with "
                    f".loc[{first_name}.index], or call .to_numpy() to pair rows by position."
                )


def validate_matrix(
    X: TableLike,
    name: str = "X",
    *,
    num_features: int | None = None,
    feature_names: FeatureNames = None,
    infer_encoding: bool = True,
) -> NumericArray:
    """Return the array of `encode_matrix`."""
    return encode_matrix(
        X, name, num_features=num_features, feature_names=feature_names, infer_encoding=infer_encoding
    )[0]


def encode_matrix(
    X: TableLike,
    name: str = "X",
    *,
    num_features: int | None = None,
    feature_names: FeatureNames = None,
    infer_encoding: bool = True,
) -> tuple[NumericArray, FeatureNames]:
    """Convert `X` to numbers of shape (n, d).

    Args:
        X: The inputs.
        name: The name of `X` in error messages.
        num_features: The expected number of columns.
        feature_names: The expected column labels, and the encodings to apply.
        infer_encoding: Whether to choose encodings if there are no `feature_names`. If false, only numbers are valid.

    Returns:
        The array, and `feature_names` or else those of `X`.
    """
    array, feature_names = _encode_table(X, name, feature_names, infer_encoding)
    shape = array.shape
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or array.shape[1] == 0 or num_features not in (None, array.shape[1]):
        expected = f"(n, {num_features or 'd'})" + (" or (n,)" if num_features in (None, 1) else "")
        raise ValueError(f"{name} has shape {shape}, but {expected} is expected, with one row per point.")
    return array, feature_names


def validate_vector(value: TableLike, name: str, length: int, *, broadcast: bool = False) -> NumericArray:
    """Convert `value` to shape (length,) from (length,) or (length, 1), or from a scalar if `broadcast`."""
    array = to_numeric_array(value, name)
    if broadcast and array.ndim == 0:
        return (jnp if isinstance(array, jax.Array) else np).full(length, array, array.dtype)
    if array.shape not in ((length,), (length, 1)):
        raise ValueError(f"{name} has shape {array.shape}, but there are {length} rows: ({length},) is expected.")
    return array if array.ndim == 1 else array.reshape(length)


def to_numpy_if_concrete(array: NumericArray | None) -> np.ndarray | None:
    """Return `array` as a NumPy array, or None if it is traced or partitioned across several hosts."""
    if isinstance(array, jax.Array) and (
        is_traced(array) or not (array.is_fully_addressable or array.is_fully_replicated)
    ):
        return None
    return None if array is None else np.asarray(array)


@contextlib.contextmanager
def offset_row_indices(offset: int) -> Iterator[None]:
    """Add `offset` to the row indices that `check_values` reports, while one block of a larger dataset is validated."""
    token = _row_offset.set(offset)
    try:
        yield
    finally:
        _row_offset.reset(token)


def check_values(
    predicate: Callable[[Any], Any],
    array: NumericArray | None,
    name: str,
    requirement: str,
    *,
    mask: NumericArray | None = None,
    feature_names: FeatureNames = None,
    suggest_mask: bool = False,
) -> None:
    """Raise a ValueError for the first entry of `array` that fails `predicate`. Traced arrays are not checked.

    Args:
        predicate: An elementwise function that is true for valid entries.
        array: The values to check.
        name: The name of `array` in the message.
        requirement: The end of the message "{name} is {value} at row {row}, but {requirement}".
        mask: False for rows that are not checked.
        feature_names: The column labels of `array`.
        suggest_mask: Whether the message suggests masking the invalid row.
    """
    values, row_mask = to_numpy_if_concrete(array), to_numpy_if_concrete(mask)
    if values is None or (mask is not None and row_mask is None):
        return
    with np.errstate(invalid="ignore"):  # Masked rows may contain NaN or infinity.
        is_invalid = ~predicate(values)
    if row_mask is not None:
        is_invalid &= np.expand_dims(row_mask.astype(bool), tuple(range(1, values.ndim)))
    if not is_invalid.any():
        return
    index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
    row = index[0] + _row_offset.get() if index else None
    location = "" if row is None else f" at row {row}"
    if len(index) == 2:
        location += f", column {repr(feature_names[index[1]]) if feature_names else index[1]}"
    advice = f" Remove the row or set mask[{row}] = False." if suggest_mask else ""
    value = np.broadcast_to(values, is_invalid.shape)[index]
    raise ValueError(f"{name} is {value}{location}, but {requirement}{advice}")


def validate_integer(value: Any, name: str, *, minimum: int = 1) -> int:
    """Validate a static integer, such as a shape or an iteration count, that is at least `minimum`."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < minimum:
        raise ValueError(f"{name} must be a Python integer of at least {minimum}, not {value!r}.")
    return int(value)


def validate_inputs(
    X: TableLike,
    name: str = "X",
    *,
    num_features: int | None = None,
    feature_names: FeatureNames = None,
    infer_encoding: bool = True,
) -> NumericArray:
    """Convert `X` as `validate_matrix` does, and check that all entries are finite."""
    array, feature_names = encode_matrix(
        X, name, num_features=num_features, feature_names=feature_names, infer_encoding=infer_encoding
    )
    check_values(np.isfinite, array, name, "inputs must be finite.", feature_names=feature_names)
    return array
