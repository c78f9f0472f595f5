"""Dates, durations and levels from pandas, polars, Arrow and NumPy."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import jaxgp as gp
from jaxgp._data.dataset import validate_input_dataset
from jaxgp._data.validation import decode_column, encode_matrix, get_feature_names, is_categorical, validate_inputs

ISO_TEXT = ["1969-12-31T23:59:58.250", "2021-03-28T01:30:00.125", "2021-03-28T00:00:00.000"]
TIMES = np.array(ISO_TEXT, "datetime64[ms]")
SECONDS = np.array([time.replace(tzinfo=datetime.UTC).timestamp() for time in TIMES.tolist()])
DURATIONS = TIMES - np.datetime64(0, "s")
FRAME = pd.DataFrame(
    {
        "time": TIMES,
        "aware": pd.Series(TIMES).dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin"),
        "lag": DURATIONS,
        "text": ["10001", "02134", "10001"],
        "category": pd.Categorical(["b", "c", "a"], ["c", "unused", "b", "a"]),
        "flag": [True, False, True],
        "number": [1.5, 2.0, -1.0],
    }
)
ENCODED = np.column_stack([SECONDS, SECONDS, SECONDS, [1, 0, 1], [1, 2, 0], [1, 0, 1], [1.5, 2, -1]])
FEATURE_NAMES = get_feature_names(FRAME)
CONVERTERS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype(object).astype({"category": "category"}),
    "nullable": lambda frame: frame.convert_dtypes(),
    "Arrow-backed": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "Arrow": pa.table,
    "Arrow batch": pa.record_batch,
}
each_library = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


def encode(X, feature_names=FEATURE_NAMES):
    return validate_inputs(X, feature_names=feature_names, infer_encoding=False)


@each_library
def test_encoding_is_independent_of_library(convert):
    array, feature_names = encode_matrix(convert(FRAME))
    assert_array_equal(array, ENCODED)
    assert feature_names == FEATURE_NAMES and hash(feature_names) == hash(FEATURE_NAMES)
    assert list(feature_names) == list(FRAME)
    assert [is_categorical(feature_names, index) for index in range(7)] == [0, 0, 0, 1, 1, 1, 0]


@each_library
def test_encoding_is_independent_of_order_resolution_and_time_zone(convert):
    changed = FRAME.assign(
        time=TIMES.astype("datetime64[ns]"),
        aware=FRAME["aware"].dt.tz_convert("Asia/Tokyo").dt.as_unit("us"),
        lag=DURATIONS.astype("timedelta64[ns]"),
        text=FRAME["text"].astype("category"),
        category=FRAME["category"].cat.reorder_categories(["a", "b", "unused", "c"], ordered=True),
    )
    assert_array_equal(encode(convert(changed.iloc[:1, ::-1])), ENCODED[:1])
    assert_array_equal(encode(convert(changed.iloc[:0])), ENCODED[:0])


@each_library
@pytest.mark.parametrize("label", FRAME)
def test_missing_value_points_to_mask(convert, label):
    is_present = np.array([True, True, False])
    table = convert(FRAME.assign(**{label: FRAME[label].convert_dtypes().where(is_present)}))
    with pytest.raises(ValueError, match=rf"nan at row 2, column '{label}'.*mask\[2\] = False"):
        validate_input_dataset(table)
    assert_array_equal(
        np.asarray(validate_input_dataset(table, is_present, feature_names=FEATURE_NAMES).X)[:2], ENCODED[:2]
    )


@pytest.mark.parametrize(
    "times",
    [
        TIMES,
        TIMES[:, None],
        TIMES.tolist(),
        list(TIMES),
        ISO_TEXT,
        np.array(ISO_TEXT),
        pd.Series(TIMES),
        pd.DatetimeIndex(TIMES),
        pd.DatetimeIndex(TIMES).array,
        pd.PeriodIndex(TIMES, freq="ms"),
        pd.DataFrame({"Date": ISO_TEXT}),
        pl.Series(TIMES),
        pl.DataFrame({"Date": ISO_TEXT}),
        pa.array(TIMES),
        pa.chunked_array([ISO_TEXT[:1], ISO_TEXT[1:]]),
    ],
    ids=lambda times: type(times).__name__,
)
def test_one_column_of_dates_is_accepted_in_any_container(times):
    assert_array_equal(validate_inputs(times), SECONDS[:, None])
    assert_array_equal(encode(times, get_feature_names(TIMES)), SECONDS[:, None])


@pytest.mark.parametrize("convert", [list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("date", [datetime.date(1500, 2, 1), "1500-02-01", "1500-02"])
def test_calendar_dates_are_midnight(convert, date):
    expected = datetime.datetime(1500, 2, 1, tzinfo=datetime.UTC).timestamp()
    assert_array_equal(validate_inputs(convert([date])), [[expected]])


def test_text_with_utc_offsets_is_converted_to_utc():
    text = ["2021-03-28T01:30:00+01:00", "2021-03-28 03:30+0200", "2021-03-28T00:00:01.5-03:30", "2021-03-28T00:00Z"]
    expected = [datetime.datetime.fromisoformat(entry).timestamp() for entry in text]
    assert_array_equal(encode(text, get_feature_names(FRAME["aware"]))[:, 0], expected)


@pytest.mark.parametrize("text", [["2018-19", "2019-20"], ["2020", "2021"], ["2020-01", "unknown"], ["now", "today"]])
def test_text_that_resembles_dates_is_categorical(text):
    assert is_categorical(get_feature_names(text), 0)


def test_nanoseconds_are_preserved():
    times = np.datetime64("2024-05-01T12:00:00", "ns") + np.array([0, 1, 2, 10**15 + 7], "timedelta64[ns]")
    array, feature_names = encode_matrix(list(pd.DatetimeIndex(times)))
    assert_array_equal(decode_column(array[:, 0], feature_names, 0), times)
    assert_array_equal(encode(times[:1].astype("datetime64[s]"), feature_names), array[:1])


def test_decode_column_inverts_encoding():
    expected = [TIMES, TIMES, DURATIONS, *(FRAME[label].tolist() for label in FRAME.columns[3:])]
    for index, values in enumerate(expected):
        assert_array_equal(decode_column(ENCODED[:, index], FEATURE_NAMES, index), values)


def test_unseen_levels_get_distinct_codes_that_are_independent_of_the_batch():
    codes = encode(FRAME.assign(text=["new", "other", "02134"]))[:, 3]
    assert 2 <= codes[0] < 2**32 and 2 <= codes[1] < 2**32 and codes[0] != codes[1] and codes[2] == 0
    assert encode(pl.from_pandas(FRAME.assign(text="other")))[0, 3] == codes[1]
    assert decode_column(codes, FEATURE_NAMES, 3).tolist() == [None, None, "02134"]


@pytest.mark.parametrize("convert", [pd.Series, pl.Series, pa.array])
def test_many_levels_get_their_sorted_index(convert):
    codes = np.random.default_rng(0).permutation(3000) // 2
    array, _ = encode_matrix(convert([None, *(f"{code:04}" for code in codes)]))
    assert_array_equal(array[:, 0], [np.nan, *codes])


def test_numeric_categories_match_numbers():
    frame = pd.DataFrame({"year": [2021, 1999], "dose": [2.0, 0.5]})
    array, feature_names = encode_matrix(frame.astype("category"))
    assert_array_equal(array, [[2021, 1], [1999, 0]])
    assert get_feature_names(pa.table(frame.astype("category"))) == feature_names
    assert_array_equal(encode(frame, feature_names), array)


def test_rows_and_encoded_arrays_are_matched_by_position():
    assert_array_equal(encode(FRAME.to_numpy()), ENCODED)
    assert_array_equal(encode(FRAME.to_numpy().tolist()), ENCODED)
    assert_array_equal(encode(ENCODED), ENCODED)


def test_numeric_frame_has_plain_feature_names():
    assert get_feature_names(pa.table({"a": [1], "b": [2.5]})) == ("a", "b")
    assert get_feature_names(FRAME["number"]) is None


INVALID_COLUMNS = {
    "'time' of X has dates with a time zone, but .* without a time zone": {"time": FRAME["aware"]},
    "'aware' of X has dates without a time zone, but .* with a time zone": {"aware": ISO_TEXT},
    "'time' of X has numbers, but the model was given dates": {"time": SECONDS},
    "'time' of X has text, but the model was given dates": {"time": "03/28/2021"},
    "'lag' of X has dates without a time zone, but the model was given durations": {"lag": TIMES},
    "'text' of X has numbers, but the model was given text": {"text": 2134},
    "'flag' of X has text, but the model was given booleans": {"flag": "yes"},
    "'number' of X must be real numbers, got dates": {"number": TIMES},
    "'number' of X must be real numbers, got durations": {"number": DURATIONS},
    "'number' of X must be real numbers, got text": {"number": "1.5"},
    "'time' of X has ISO 8601 dates, but also 'unknown'": {"time": [*ISO_TEXT[:2], "unknown"]},
    "'time' of X has an invalid date.*2021-02-30": {"time": "2021-02-30"},
    "'time' of X mixes dates with and without a time zone": {"time": [*ISO_TEXT[:2], "2021-01-01T00:00Z"]},
    "nan at row 0, column 'text'": {"text": None},
}


@pytest.mark.parametrize("message", INVALID_COLUMNS)
def test_encoding_rejects_column_of_another_type(message):
    with pytest.raises((TypeError, ValueError), match=message):
        encode(FRAME.assign(**INVALID_COLUMNS[message]))


def test_encoding_is_not_inferred_on_request():
    with pytest.raises(TypeError, match="X must be real numbers, got dates"):
        encode(TIMES, None)


def test_lazy_frame_is_rejected():
    with pytest.raises(TypeError, match=r"got a LazyFrame. Call .collect\(\)"):
        validate_inputs(pl.LazyFrame({"a": [1.0]}))


@pytest.mark.parametrize("day", [datetime.timedelta(days=1), np.timedelta64(24, "h"), pd.Timedelta(days=1)])
def test_durations_are_seconds_in_parameters(day):
    assert_array_equal(gp.kernels.RBF([2 * day, 3]).lengthscale.value, [172_800, 3])
    assert_array_equal(gp.Parameter(day, lower=day / 2, upper=2 * day).bounds, [43_200, 172_800])
    assert_array_equal(gp.asarray(pd.Series([-day, None])), [-86_400, np.nan])


def test_arrays_need_no_data_frame_library():
    program = "import sys, jaxgp; jaxgp.asarray([1]); print({'narwhals', 'pandas', 'polars'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.strip() == "set()"
