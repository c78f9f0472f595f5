"""Input columns as plot axes: their labels, ranges, levels and dates."""

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from .._data.encoding import EncodedFeatureNames, get_encoding
from .._data.frames import normalize_level
from .._data.validation import (
    FeatureNames,
    TableLike,
    decode_column,
    get_feature_names,
    is_categorical,
    validate_inputs,
    validate_matrix,
)
from .._posterior.base import AbstractPosterior
from ._panels import LITERAL_TEXT, find_index

_RANGE_MARGIN = 0.05
_MAX_HORIZONTAL_TICK_CHARACTERS = 24
_SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One input column. `bounds` and `codes` are in the numeric encoding that the kernel sees."""

    index: int
    name: Hashable
    feature_names: FeatureNames
    bounds: tuple[float, float]
    codes: np.ndarray | None
    """The levels that occur in the inputs, or None if the column is not categorical."""

    @property
    def label(self) -> str:
        return str(self.name)

    def make_grid(self, size: int) -> np.ndarray:
        return np.linspace(*self.bounds, size) if self.codes is None else self.codes

    def get_codes(self) -> np.ndarray:
        assert self.codes is not None
        return self.codes

    def get_level_labels(self) -> list[str]:
        levels = self._decode(self.get_codes())
        return ["(unseen)" if level is None else str(normalize_level(level)) for level in levels]

    def encode(self, pair: np.ndarray) -> tuple[float, float]:
        """Convert a (low, high) pair of the column's own type. Numbers are taken to be encoded already."""
        encoding = get_encoding(self.feature_names, self.index)
        feature_names = EncodedFeatureNames(("limits",), (encoding,), is_labeled=False)
        low, high = np.ravel(validate_inputs(pair, "limits", feature_names=feature_names))
        return float(low), float(high)

    def to_positions(self, values: Any) -> np.ndarray:
        """Convert encoded values to the ranks, numbers or dates to draw. Matplotlib has no axis for durations."""
        if self.codes is not None:
            return np.searchsorted(self.codes, values)
        if self.kind == "m":
            return np.asarray(values) / _SECONDS_PER_UNIT[self._duration_unit]
        return self._decode(values) if self.kind == "M" else np.asarray(values)

    def format_axis(self, axis: Axis) -> None:
        is_aware = getattr(get_encoding(self.feature_names, self.index), "kind", None) == "aware"
        unit = self._duration_unit if self.kind == "m" else "UTC" if is_aware else None
        axis.set_label_text(f"{self.label} ({unit})" if unit else self.label, **LITERAL_TEXT)
        limits = self.to_positions(self.bounds) if self.codes is None else (-0.5, len(self.codes) - 0.5)
        axis.axes.set(**{f"{axis.axis_name}lim": tuple(limits)})  # type: ignore[attr-defined]
        if self.codes is not None:
            labels = self.get_level_labels()
            rotation = 90 if len("".join(labels)) > _MAX_HORIZONTAL_TICK_CHARACTERS else 0
            axis.set_ticks(range(len(labels)), labels, rotation=rotation, **LITERAL_TEXT)
        elif self.kind == "M":
            locator = AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
            axis.set_major_locator(locator)
            axis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]

    @property
    def kind(self) -> str:
        """NumPy's code for the type of the decoded values: "M" for dates and "m" for durations."""
        return "O" if self.codes is not None else self._decode(self.bounds).dtype.kind

    @property
    def _duration_unit(self) -> str:
        largest = np.abs(self.bounds).max()
        return next((unit for unit, seconds in _SECONDS_PER_UNIT.items() if largest >= 3 * seconds), "seconds")

    def _decode(self, values: Any) -> np.ndarray:
        return np.asarray(decode_column(np.asarray(values, float), self.feature_names, self.index))


def encode_inputs(posterior: AbstractPosterior, X: TableLike) -> np.ndarray:
    """Return `X` in the posterior's encoding. Values may be missing, as in the masked rows of training data."""
    num_features, feature_names = posterior.num_features, posterior.feature_names
    inputs = validate_matrix(X, num_features=num_features, feature_names=feature_names, infer_encoding=False)
    return np.asarray(inputs, float)


def get_complete_rows(posterior: AbstractPosterior, X: TableLike) -> np.ndarray:
    """Return the encoded rows of `X`, or else of the posterior's own inputs, that have no missing value."""
    if X is None and (X := posterior.conditioning_inputs) is None:
        raise ValueError("This posterior has no inputs of its own to set the range. Pass `X` or `limits`.")
    inputs = encode_inputs(posterior, X)
    if not (is_complete := np.isfinite(inputs).all(1)).any():
        raise ValueError(f"X must have a row without missing values, but none of its {len(inputs)} rows is complete.")
    return inputs[is_complete]


def sample_rows(inputs: np.ndarray, max_rows: int) -> np.ndarray:
    """Select rows at random, because a fixed stride can alias with a period in the data."""
    return inputs[np.random.default_rng(0).permutation(len(inputs))[:max_rows]]


def describe_columns(
    posterior: AbstractPosterior, X: TableLike, limits: TableLike = None, *, margin: float = _RANGE_MARGIN
) -> list[Column]:
    """Describe each input column from `X`, or else from the posterior's own inputs."""
    num_features, feature_names = posterior.num_features, posterior.feature_names
    source = posterior.conditioning_inputs if X is None else X
    has_only_limits = limits is not None and (source is None or len(source) == 0)
    inputs = np.zeros((1, num_features)) if has_only_limits else get_complete_rows(posterior, X)
    default_labels = ["x"] if num_features == 1 else [f"x[{index}]" for index in range(num_features)]
    labels = feature_names or get_feature_names(X) or default_labels
    index_columns, columns = _get_index_columns(posterior), []
    for index, values in enumerate(inputs.T):
        low, high = values.min(), values.max()
        padding = margin * (high - low) if high > low else _RANGE_MARGIN
        codes = np.unique(values) if index in index_columns or is_categorical(feature_names, index) else None
        columns.append(Column(index, labels[index], feature_names, (low - padding, high + padding), codes))
    return columns if limits is None else _apply_limits(columns, limits)


def _get_index_columns(posterior: AbstractPosterior) -> Collection[int]:
    try:
        return posterior.kernel.get_index_columns(posterior.num_features)
    except NotImplementedError:  # A custom posterior may have no kernel.
        return ()


def _apply_limits(columns: list[Column], limits: TableLike) -> list[Column]:
    numeric_columns = [column for column in columns if column.codes is None]
    entries = np.ravel(limits if isinstance(limits, np.ndarray) else np.array(limits, object))
    if len(entries) != 2 * len(numeric_columns):
        labels = [column.label for column in numeric_columns]
        raise ValueError(f"limits must have a (low, high) pair for each of the columns {labels}, got {limits!r}.")
    bounds = {column: column.encode(pair) for column, pair in zip(numeric_columns, entries.reshape(-1, 2), strict=True)}
    return [dataclasses.replace(column, bounds=bounds.get(column, column.bounds)) for column in columns]


def select_columns(columns: list[Column], keys: Sequence[Hashable] | None, name: str) -> list[Column]:
    """Return the columns with these names or indices, or all if `keys` is None."""
    if keys is None:
        return columns
    names = [column.name for column in columns]
    return [columns[find_index(key, names, name)] for key in ([keys] if isinstance(keys, str | int) else keys)]
