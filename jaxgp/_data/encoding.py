"""The conversion of dates, durations and levels to float64, which a model stores with its column labels."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .frames import (
    Column,
    Label,
    Level,
    LevelColumn,
    TimeColumn,
    TimeKind,
    normalize_level,
    parse_dates,
    split_seconds,
    to_seconds,
)

_CODE_LIMIT = 2**32
_TIME_DESCRIPTIONS = {"naive": "dates without a time zone", "aware": "dates with a time zone", "duration": "durations"}


@dataclasses.dataclass(frozen=True)
class TimeEncoding:
    """Durations in seconds, and dates in seconds after `origin`, which is in seconds after the Unix epoch."""

    kind: TimeKind
    origin: int = 0

    @property
    def description(self) -> str:
        return _TIME_DESCRIPTIONS[self.kind]

    def encode(self, column: Column, name: str) -> np.ndarray | None:
        """Return float64 values, or None if `column` has another type."""
        times = parse_dates(column, name) if isinstance(column, LevelColumn) else column
        if not isinstance(times, TimeColumn) or times.kind != self.kind:
            return None
        return to_seconds(times.values, self.origin)

    def decode(self, values: np.ndarray) -> np.ndarray:
        unit, rate = ("ns", 10**9) if self.origin else ("us", 10**6)
        is_finite = np.isfinite(values)
        fraction, seconds = np.modf(np.where(is_finite, values, 0))
        ticks = (seconds.astype(np.int64) + self.origin) * rate + np.round(fraction * rate).astype(np.int64)
        dtype = np.dtype(f"{'m' if self.kind == 'duration' else 'M'}8[{unit}]")
        return np.where(is_finite, ticks.astype(dtype), np.array("NaT", dtype))


@dataclasses.dataclass(frozen=True)
class LevelEncoding:
    """Each level's index in the sorted `levels`. Booleans and integers are their own codes."""

    levels: tuple[Level, ...]
    is_identifier: bool = False
    """Whether the column was text in which no value occurred twice."""

    @property
    def is_numeric(self) -> bool:
        """Whether the codes are the values themselves, so that their order is meaningful."""
        return bool(self.levels) and all(isinstance(level, int) and abs(level) < _CODE_LIMIT for level in self.levels)

    @property
    def description(self) -> str:
        return _describe_levels(self.levels)

    def encode(self, column: Column, name: str) -> np.ndarray | None:
        """Return float64 codes, or None if `column` has another type."""
        if isinstance(column, TimeColumn):
            return None
        if self.is_numeric:
            return encode_numbers(column)
        if isinstance(column, np.ndarray):
            values, indices = np.unique(column, return_inverse=True)
            levels = list(map(normalize_level, values[~np.isnan(values)]))
            column = LevelColumn(np.where(np.isnan(column), -1, indices), levels, False)
        if self.levels and not _get_level_types(column.levels) <= _get_level_types(self.levels):
            return None
        known_codes = {level: code for code, level in enumerate(self.levels)}
        codes = [known_codes[level] if level in known_codes else self._hash_level(level) for level in column.levels]
        return np.array([*codes, np.nan])[column.indices]

    def _hash_level(self, level: Level) -> int:
        """Return a code above those of `levels` that is the same in every call and process, as `update` requires."""
        digest = hashlib.blake2b(repr(level).encode(), digest_size=8).digest()
        return len(self.levels) + int.from_bytes(digest) % (_CODE_LIMIT - len(self.levels))

    def decode(self, values: np.ndarray) -> np.ndarray:
        levels = dict(zip(self.levels if self.is_numeric else range(len(self.levels)), self.levels, strict=True))
        return np.array([levels.get(code) for code in values.ravel().tolist()], object).reshape(values.shape)


Encoding: TypeAlias = TimeEncoding | LevelEncoding | None
"""None for a column of numbers."""


@dataclasses.dataclass(frozen=True)
class EncodedFeatureNames(Sequence[Label]):
    """The column labels of a table that has other columns than numbers, with the encoding of each."""

    labels: tuple[Label, ...]
    encodings: tuple[Encoding, ...]
    is_labeled: bool = True
    """False if the table was a series or an array, whose columns are matched by position."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        return self.labels[index]


FeatureNames: TypeAlias = tuple[Label, ...] | EncodedFeatureNames | None


def get_encoding(feature_names: FeatureNames, index: int) -> Encoding:
    return feature_names.encodings[index] if isinstance(feature_names, EncodedFeatureNames) else None


def infer_column_encoding(column: Column, name: str) -> tuple[Column, Encoding]:
    """Return `column`, parsed if it is ISO 8601 text, and its encoding."""
    if isinstance(column, LevelColumn) and column.is_text:
        column = parse_dates(column, name) or column
    if isinstance(column, LevelColumn):
        levels = tuple(sorted(set(column.levels), key=lambda level: (isinstance(level, str), level)))
        return column, LevelEncoding(levels, column.is_text and 1 < len(levels) == int(np.sum(column.indices >= 0)))
    if isinstance(column, TimeColumn):
        seconds, nanoseconds = split_seconds(column.values)
        # Near the present, float64 seconds after the Unix epoch resolve only 0.24 µs.
        needs_origin = column.kind != "duration" and (nanoseconds % 1000).any()
        origin = int(np.nanmin(seconds) + np.nanmax(seconds)) // 2 if needs_origin else 0
        return column, TimeEncoding(column.kind, origin)
    return column, None


def encode_column(column: Column, encoding: Encoding, name: str) -> np.ndarray:
    """Apply `encoding` to `column`, whose numbers must be float64. Missing entries become NaN."""
    values = encode_numbers(column) if encoding is None else encoding.encode(column, name)
    if values is not None:
        return values
    if (is_missing := _find_missing(column)).all():  # Such a column has an arbitrary dtype.
        return np.full(len(is_missing), np.nan)
    actual = getattr(infer_column_encoding(column, name)[1], "description", "numbers")
    if encoding is None:
        raise TypeError(f"{name} must be real numbers, got {actual}. Those need a model that was fitted to them.")
    raise TypeError(f"{name} has {actual}, but the model was given {encoding.description}.")


def encode_numbers(column: Column) -> np.ndarray | None:
    """Return the values of a column of numbers, booleans or numeric categories, and None for any other."""
    if isinstance(column, LevelColumn) and str not in _get_level_types(column.levels):
        return np.array([*column.levels, np.nan], np.float64)[column.indices]
    return column if isinstance(column, np.ndarray) else None


def _find_missing(column: Column) -> np.ndarray:
    if isinstance(column, LevelColumn):
        return column.indices < 0
    return np.isnat(column.values) if isinstance(column, TimeColumn) else np.isnan(column)


def _get_level_types(levels: Sequence[Level]) -> set[type]:
    return {str if isinstance(level, str) else float for level in levels}


def _describe_levels(levels: Sequence[Level]) -> str:
    if levels and all(isinstance(level, bool) for level in levels):
        return "booleans"
    return "text" if str in _get_level_types(levels) else "numeric categories"
