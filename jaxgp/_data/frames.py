"""Reading the columns of pandas, polars and Arrow tables into a form that is independent of the library."""

import datetime
import math
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import numpy as np

Label: TypeAlias = str | int | float | tuple[object, ...]
Level: TypeAlias = str | int | float
TimeKind: TypeAlias = Literal["naive", "aware", "duration"]

DATE_TYPES = (np.datetime64, datetime.date)
DURATION_TYPES = (np.timedelta64, datetime.timedelta)
_MISSING_TYPE_NAMES = ("NoneType", "NAType", "NaTType", "MaskedConstant")
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_8601 = re.compile(
    r"(?P<local>\d{4}-\d\d(?P<day>-\d\d)?(?P<time>[T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?)?)"
    r"(?(time)(?P<offset>Z|(?P<sign>[+-])(?P<hours>\d\d)(:?(?P<minutes>\d\d))?)?)",
    re.ASCII,
)
_MIN_ENUM_CAPACITY = 1000
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


class TimeColumn(NamedTuple):
    """A datetime64 or timedelta64 array. Time-zone-aware values are in UTC."""

    values: np.ndarray
    kind: TimeKind


class LevelColumn(NamedTuple):
    """Text, categories or booleans. `indices` point into `levels`, which may repeat, or are -1 if missing."""

    indices: np.ndarray
    levels: list[Level]
    is_text: bool
    """False for a categorical or boolean dtype, which states that the values are levels."""


Column: TypeAlias = np.ndarray | TimeColumn | LevelColumn


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns") or hasattr(value, "columns")  # A lazy frame's property would warn.


def is_missing_type(cls: type) -> bool:
    return cls.__name__ in _MISSING_TYPE_NAMES


def normalize_label(label: Any) -> Label:
    """Labels are static fields that are saved as JSON, so each becomes a str, an int, a finite float or a tuple."""
    if isinstance(label, tuple):
        return tuple(map(normalize_label, label))
    if isinstance(label, np.generic):
        label = label.item()
    is_json_scalar = type(label) in (str, int, bool) or (type(label) is float and math.isfinite(label))
    return label if is_json_scalar else str(label)


def split_frame(frame: Any, name: str) -> dict[Label, Any]:
    """Return the columns of a data frame by normalized label."""
    if hasattr(type(frame), "collect"):
        raise TypeError(f"{name} must be in memory, got a {type(frame).__name__}. Call .collect() first.")
    native_labels = frame.columns if is_pandas(frame) or not hasattr(frame, "column_names") else frame.column_names
    labels = list(map(normalize_label, native_labels))
    if len(set(labels)) < len(labels):
        raise ValueError(f"{name} has columns of the same name: {labels}.")
    return {label: frame.iloc[:, index] if is_pandas(frame) else frame[label] for index, label in enumerate(labels)}


def split_unlabeled(value: Any) -> list[Any] | None:
    """Return the columns of a series, or of an array or a list that has text or times. Otherwise return None."""
    if type(value).__module__.partition(".")[0] in ("pandas", "polars", "pyarrow"):
        return [value] if getattr(value, "ndim", 1) == 1 and hasattr(value, "__len__") else None
    if isinstance(value, list | tuple):
        entry_types = set(map(type, jax.tree.leaves(value)))
    elif isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
        entry_types = set(map(type, value.flat)) if value.dtype == object else {value.dtype.type}
    else:
        return None
    if not any(issubclass(cls, (str, *DATE_TYPES, *DURATION_TYPES)) for cls in entry_types):
        return None
    array = value if isinstance(value, np.ndarray) else np.asarray(value, object)
    return [array] if array.ndim == 1 else list(array.T) if array.ndim == 2 else None


def read_column(column: Any, name: str) -> Column:
    """Read a series or a 1-D array. The result is an unvalidated array unless it has times, text or categories."""
    dtype = getattr(column, "dtype", None)
    if isinstance(column, np.ndarray) or (isinstance(dtype, np.dtype) and dtype.kind in "iufO"):
        return _read_array(np.asarray(column), name)
    import narwhals as nw  # Imported on demand, because most programs pass arrays.

    pandas, pyarrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas and isinstance(column, pandas.Index | pandas.api.extensions.ExtensionArray):
        column = pandas.Series(column)
    if pandas and isinstance(dtype, pandas.PeriodDtype):
        column = column.dt.to_timestamp()
    if pandas and pyarrow and isinstance(dtype, pandas.ArrowDtype):
        column = pyarrow.array(column)
    if pyarrow and isinstance(column, pyarrow.Array):
        column = pyarrow.chunked_array([column])
    series = nw.from_native(column, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return _read_array(np.asarray(column), name)
    if series.dtype == nw.Boolean:
        indices = series.cast(nw.Float64).to_numpy() if series.null_count() else series.to_numpy()
        return LevelColumn(np.nan_to_num(indices, nan=-1).astype(np.intp), [False, True], False)
    if series.dtype in (nw.String, nw.Categorical, nw.Enum):
        indices, levels = _factorize(series)
        is_text = bool(series.dtype == nw.String)
        return LevelColumn(indices, levels if is_text else list(map(normalize_level, levels)), is_text)
    if isinstance(series.dtype, nw.Datetime) and series.dtype.time_zone is not None:
        times = _read_array(series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy(), name)
        return times._replace(kind="aware") if isinstance(times, TimeColumn) else times
    return _read_array(np.asarray(column), name)


def _factorize(series: Any) -> tuple[np.ndarray, list[Any]]:
    """Return the `indices` and `levels` of a narwhals series, by each library's fastest method."""
    import narwhals as nw

    column = series.to_native()
    if is_pandas(column):  # Its categories can have any type, which narwhals would cast to text.
        indices, levels = column.factorize()
        return indices, levels.tolist()
    if series.implementation.is_pyarrow():
        encoded = column.cast(getattr(column.type, "value_type", column.type)).dictionary_encode().combine_chunks()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()
    text = series.cast(nw.String)
    distinct = text.drop_nulls().unique()
    if series.implementation.is_polars() and len(distinct) <= max(_MIN_ENUM_CAPACITY, len(text) // 8):
        codes = text.cast(nw.Enum(distinct.to_list())).to_native().to_physical()
        return codes.cast(int).fill_null(-1).to_numpy(), distinct.to_list()
    # An enum of mostly distinct values, such as timestamps, costs more than one level for each row.
    is_present = ~text.is_null().to_numpy()
    return np.where(is_present, np.cumsum(is_present) - 1, -1), text.drop_nulls().to_list()


def normalize_level(level: Any) -> Level:
    """Return a JSON scalar that is the same for equal levels, such as 1 and 1.0."""
    label = normalize_label(level)
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return str(label) if isinstance(label, tuple) else label


def _read_array(array: np.ndarray, name: str) -> Column:
    if array.dtype.kind in "Mm":
        return TimeColumn(array, "naive" if array.dtype.kind == "M" else "duration")
    if array.dtype.kind not in "OUT":
        return array
    entries = array.tolist()
    entry_types = {cls for cls in set(map(type, entries)) if not is_missing_type(cls)}
    if float in entry_types and all(entry != entry for entry in entries if type(entry) is float):
        entry_types.remove(float)  # pandas fills the gaps in an object column with NaN.
    for types in (str, (bool, np.bool_), DATE_TYPES, DURATION_TYPES):
        if not any(matches := [issubclass(cls, types) for cls in entry_types]):
            continue
        if not all(matches):
            if types == (bool, np.bool_):
                break
            raise TypeError(f"{name} mixes values of type {', '.join(sorted(cls.__name__ for cls in entry_types))}.")
        entries = [entry if type(entry) in entry_types else None for entry in entries]
        if types in (DATE_TYPES, DURATION_TYPES):
            return _read_time_objects(entries, types is DURATION_TYPES, name)
        levels = [level for level in dict.fromkeys(entries) if level is not None]
        positions = {level: index for index, level in enumerate(levels)} | {None: -1}
        indices = np.fromiter(map(positions.__getitem__, entries), np.intp, len(entries))
        return LevelColumn(indices, list(map(normalize_level, levels)), types is str)
    return array


def _read_time_objects(entries: list[Any], is_duration: bool, name: str) -> TimeColumn:
    times = list(map(to_numpy_time, entries))
    array = np.array(times, np.result_type(*{time.dtype for time in times if time is not None}))
    if is_duration:
        return TimeColumn(array, "duration")
    kind = _get_time_kind({getattr(entry, "tzinfo", None) is not None for entry in entries if entry is not None}, name)
    return TimeColumn(array, kind)


def to_numpy_time(value: Any) -> Any:
    """Convert a date or a duration to a NumPy scalar, in UTC if it has a time zone. None is returned as is."""
    if hasattr(value, "to_numpy"):  # NumPy's own conversion would drop the nanoseconds of pandas scalars.
        return value.to_numpy()
    if getattr(value, "tzinfo", None) is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date):
        return np.datetime64(value)
    return np.timedelta64(value) if isinstance(value, datetime.timedelta) else value


def _get_time_kind(awareness: set[bool], name: str) -> TimeKind:
    if len(awareness) > 1:
        raise TypeError(f"{name} mixes dates with and without a time zone.")
    return "aware" if True in awareness else "naive"


def parse_dates(column: LevelColumn, name: str) -> TimeColumn | None:
    """Parse ISO 8601 text, in which an empty string is a missing entry. Return None for other levels."""
    levels: Sequence[Any] = column.levels
    if not column.is_text and not all(isinstance(level, str) for level in levels):
        return None
    # A column has few formats, so matching those is much faster than matching every value.
    formats = set("\n".join(levels).translate(_DIGITS_TO_ZERO).split("\n")) - {""}
    matches = list(filter(None, map(_ISO_8601.fullmatch, formats)))
    has_days = any(match["day"] for match in matches)  # "2019-20" may as well be the name of a season.
    if not matches or (len(matches) < len(formats) and not has_days):
        return None
    advice = "Correct it, or give the column a categorical dtype."
    if len(matches) < len(formats):
        invalid = next(level for level in levels if level and not _ISO_8601.fullmatch(level))
        raise ValueError(f"{name} has ISO 8601 dates, but also {invalid!r}. {advice}")
    kind = _get_time_kind({match["offset"] is not None for match in matches}, name)
    local_times, offsets = zip(*map(_split_utc_offset, levels), strict=True) if kind == "aware" else (levels, None)
    unit = "ns" if any("." + "0" * 7 in text for text in formats) else "us"
    try:
        times = np.array([*local_times, ""], f"datetime64[{unit}]")  # The index -1 selects NaT.
    except ValueError as error:
        if has_days:
            raise ValueError(f"{name} has an invalid date: {error}. {advice}") from None
        return None
    if offsets is not None:
        times = times - np.array([*offsets, 0], "timedelta64[m]")
    return TimeColumn(times[column.indices], kind)


def _split_utc_offset(text: str) -> tuple[str, int]:
    """Return the local time, and its offset from UTC in minutes."""
    if (match := _ISO_8601.fullmatch(text)) is None:
        return text, 0
    minutes = 60 * int(match["hours"] or 0) + int(match["minutes"] or 0)
    return match["local"], -minutes if match["sign"] == "-" else minutes


def split_seconds(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split datetime64 or timedelta64 values into whole seconds, NaN for NaT, and nanoseconds of the same sign."""
    unit = np.datetime_data(times.dtype)[0]
    unit = unit if unit in _TICKS_PER_SECOND else "ns" if unit in ("ps", "fs", "as") else "s"
    ticks, rate = times.astype(f"{times.dtype.kind}8[{unit}]").view(np.int64), _TICKS_PER_SECOND[unit]
    is_missing = np.isnat(times)
    remainder = np.where(is_missing, 0, np.fmod(ticks, rate))
    return np.where(is_missing, np.nan, (ticks - remainder) // rate), remainder * (10**9 // rate)


def to_seconds(times: np.ndarray, origin: int = 0) -> np.ndarray:
    """Convert datetime64 or timedelta64 values to float64 seconds after `origin`, identically for every resolution."""
    seconds, nanoseconds = split_seconds(times)
    return np.asarray(seconds - origin + nanoseconds / 1e9)
