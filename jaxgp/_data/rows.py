"""Validation of targets, and of the other data that are given for each row."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._utils.module import replace
from .._utils.precision import float64, get_result_dtype
from .dataset import Dataset, RowArguments, validate_input_dataset
from .validation import (
    FeatureNames,
    NumericArray,
    TableLike,
    check_row_labels,
    check_values,
    get_feature_names,
    to_numeric_array,
    validate_matrix,
    validate_vector,
)

_REQUIREMENTS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "mask": (lambda x: (x == 0) | (x == 1), "it must be true or false for each row."),
    "noise": (lambda x: np.isfinite(x) & (x >= 0), "it is a variance, so it must be finite and non-negative."),
    "weights": (lambda x: np.isfinite(x) & (x >= 0), "it must be finite and non-negative."),
    "offset": (np.isfinite, "it must be finite."),
    "trials": (lambda x: (x >= 0) & (x % 1 == 0), "it must be a non-negative integer."),
}


def select_row_arguments(rows: Mapping[str, Any], supported: Collection[str], owner: str) -> dict[str, TableLike]:
    """Return the entries of `rows` that are not None, or raise a TypeError for one that `owner` does not support."""
    for name, value in rows.items():
        if name not in supported and (value is not None or name not in RowArguments.__annotations__):
            raise TypeError(f"{owner} got the keyword {name!r}, but its data for each row are {', '.join(supported)}.")
    return {name: value for name, value in rows.items() if value is not None}


def validate_dataset(
    X: TableLike, y: TableLike, rows: Mapping[str, TableLike], target_names: FeatureNames = None, **input_options: Any
) -> Dataset:
    """Validate in-memory data, which may have no rows. Shapes are always checked, and values unless traced."""
    check_row_labels(X=X, y=y, **rows)
    targets, target_names = _convert_targets(y, target_names)
    columns = {name: to_numeric_array(value, name) for name, value in rows.items() if name != "gradients"}
    is_observed = _find_observed(columns)
    row_mask = is_observed if is_observed is None or is_observed.ndim < 2 else is_observed.any(1)
    data = validate_input_dataset(X, row_mask, **input_options)
    if targets.ndim != 2 or targets.shape[1] < 2 or len(targets) != len(data):
        targets, target_names = validate_vector(targets, "y", len(data)), None
    if has_gradients := "gradients" in rows:
        targets = _append_gradients(targets, rows["gradients"], data)
        if "noise" in columns and columns["noise"].shape != targets.shape:  # It is the noise of y alone.
            noise = float64(validate_vector(columns["noise"], "noise", len(data), broadcast=True))
            columns["noise"] = jnp.column_stack([noise, jnp.zeros_like(targets[:, 1:])])
    has_entry_mask = is_observed is not None and is_observed.ndim == 2
    mask = _broadcast_column(is_observed, "mask", targets.shape) if has_entry_mask else data.mask
    name, labels = ("(y, gradients)", None) if has_gradients else ("y", target_names)
    check_values_by_target(np.isfinite, targets, name, "it must be finite.", mask, labels)
    columns.pop("mask", None)
    columns = validate_row_columns(columns, targets.shape, mask)
    if has_entry_mask:  # Later steps multiply these entries by a weight of zero, so they must be finite.
        weights = jnp.where(mask, columns.pop("weights", float64(1)), 0)
        targets, columns = jax.tree.map(lambda column: jnp.where(mask, float64(column), 1), (targets, columns))
        columns["weights"] = weights
    options = {"dtype": get_result_dtype(X, y), "has_gradients": has_gradients, "target_names": target_names}
    return replace(data, y=float64(targets), **columns, **options)


def validate_row_columns(
    columns: Mapping[str, TableLike], shape: tuple[int, ...], mask: NumericArray | None = None, *, on_host: bool = False
) -> dict[str, Any]:
    """Broadcast each of `columns` to the targets' `shape`, and check its unmasked values."""
    validated = {name: _broadcast_column(value, name, shape) for name, value in columns.items()}
    for name, column in validated.items():
        predicate, requirement = _REQUIREMENTS[name]
        check_values_by_target(predicate, column, name, requirement, mask)
    return validated if on_host else jax.tree.map(float64, validated)


def check_values_by_target(
    predicate: Callable[[Any], Any],
    array: NumericArray,
    name: str,
    requirement: str,
    mask: NumericArray | None,
    labels: FeatureNames = None,
) -> None:
    """Apply `check_values` with a mask of shape (n,) or (n, p). For targets, the message suggests a mask."""
    if mask is None or mask.ndim == 1:
        suggest_mask = name not in _REQUIREMENTS
        return check_values(
            predicate, array, name, requirement, mask=mask, feature_names=labels, suggest_mask=suggest_mask
        )
    for index in range(mask.shape[1]):
        column_name = f"column {labels[index] if labels else index!r} of {name}"
        check_values(predicate, array[:, index], column_name, requirement, mask=mask[:, index])


def _convert_targets(y: TableLike, expected_names: FeatureNames) -> tuple[NumericArray, FeatureNames]:
    targets, names = to_numeric_array(y, "y"), get_feature_names(y)
    if not names or not expected_names:
        return targets, expected_names or (names and tuple(names))
    if set(names) != set(expected_names):
        raise ValueError(f"y has columns {list(names)}, but the model was given {list(expected_names)}.")
    return targets[:, [names.index(name) for name in expected_names]], expected_names


def _find_observed(columns: Mapping[str, NumericArray]) -> NumericArray | None:
    """Return the mask, with rows of zero weight excluded as well. It is (n, p) if it differs between targets."""
    mask, weights = columns.get("mask"), columns.get("weights")
    if mask is not None and mask.dtype != bool:
        check_values(_REQUIREMENTS["mask"][0], mask, "mask", _REQUIREMENTS["mask"][1])
    weights = weights if weights is not None and weights.ndim else None
    parts = [part.astype(bool) for part in (mask, weights) if part is not None]
    parts = [part[:, 0] if part.shape[1:] == (1,) else part for part in parts]
    if len(parts) < 2:
        return parts[0] if parts else None
    if parts[0].shape[:1] != parts[1].shape[:1]:
        raise ValueError(f"mask has shape {parts[0].shape}, but weights has shape {parts[1].shape}.")
    return (parts[0].T & parts[1].T).T


def _broadcast_column(value: TableLike, name: str, shape: tuple[int, ...]) -> NumericArray:
    array = to_numeric_array(value, name)
    if len(shape) == 2 and array.shape == shape:
        return array
    array = validate_vector(array, name, shape[0], broadcast=True)
    return (
        array if len(shape) == 1 else (jnp if isinstance(array, jax.Array) else np).broadcast_to(array[:, None], shape)
    )


def _append_gradients(targets: NumericArray, gradients: TableLike, data: Dataset) -> NumericArray:
    if targets.ndim != 1:
        raise ValueError(f"gradients needs one target, but y has shape {targets.shape}.")
    names = data.feature_names and tuple(data.feature_names)
    matrix = validate_matrix(gradients, "gradients", num_features=data.num_features, feature_names=names)
    if len(matrix) != len(data):
        raise ValueError(f"gradients has {len(matrix)} rows, but X has {len(data)}.")
    return jnp.column_stack([float64(targets), float64(matrix)])
