"""Conversion of user data, and errors for invalid input."""

import json

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from helpers import assert_allclose
from helpers.problems import make_model, make_regression

import jaxgp as gp
from jaxgp._data.rows import validate_dataset
from jaxgp._data.validation import get_feature_names

X, Y = (np.round(10 * array) for array in make_regression(n=11))
MODEL = make_model("VFE", gp.kernels.RBF(10.0), X[:4])
FRAME = pd.DataFrame(X, columns=["age", "dose"])
REVERSED = np.arange(11)[::-1]


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (X.tolist(), Y.tolist()),
        (X.astype(np.int8), Y.astype(int)[:, None]),
        (FRAME.astype({"age": "Int64", "dose": "category"}).set_axis(REVERSED), pd.Series(Y, index=REVERSED)),
        (pl.DataFrame(X), pl.DataFrame(Y)),
        (np.asfortranarray(X).astype(object), np.ma.array(Y)),
    ],
    ids=["lists", "integers and a column", "pandas", "polars", "objects"],
)
def test_objective_is_independent_of_container(inputs, targets):
    assert_allclose(MODEL.objective(inputs, targets), MODEL.objective(X, Y), rtol=0)
    assert_allclose(MODEL.condition(inputs, targets).mean(inputs), MODEL.condition(X, Y).mean(X), rtol=0)


def test_columns_are_matched_by_label():
    posterior = MODEL.condition(FRAME, Y)
    assert_allclose(posterior.mean(FRAME[["dose", "age"]]), posterior.mean(X), rtol=0)
    with pytest.raises(ValueError, match=r"\['years', 'dose'\], but the model was given \['age', 'dose'\]"):
        posterior.predict(FRAME.rename(columns={"age": "years"}))


def with_invalid_entry(array, index, value=np.nan):
    array = array.copy()
    array[index] = value
    return array


INVALID_DATA = {
    r"X is nan at row 3, column 1.*mask\[3\] = False": {"X": with_invalid_entry(X, (3, 1))},
    "X is inf at row 3, column 'dose'": {
        "X": pd.DataFrame(with_invalid_entry(X, (3, 1), np.inf), columns=FRAME.columns)
    },
    r"y is nan at row 5.*mask\[5\] = False": {"y": with_invalid_entry(Y, 5)},
    "y is nan at row 0": {"y": np.ma.array(Y, mask=np.arange(11) == 0)},
    r"y has shape \(10,\), but there are 11 rows": {"y": Y[1:]},
    r"y has shape \(2, 11\)": {"y": X.T},
    r"X has shape \(11, 2, 1\)": {"X": X[..., None]},
    "columns of the same name": {"X": FRAME[["age", "age"]]},
    "X is nan at row 4, column 0": {"X": list(np.ma.array(X, mask=np.arange(22).reshape(11, 2) == 8))},
    "y is nan at row 6": {"y": list(np.ma.array(Y, mask=np.arange(11) == 6))},
    "row labels of y and X disagree: at row 0": {"X": FRAME, "y": pd.Series(Y, index=REVERSED)},
    "row labels of y and X disagree: at row 9": {"X": FRAME, "y": pd.DataFrame(Y, index=[*range(9), 10, 9])},
    "row labels of noise and X disagree": {"X": FRAME, "noise": pd.Series(1.0, index=REVERSED)},
    "row labels of mask and y disagree": {"y": pd.Series(Y), "mask": pd.Series(True, index=REVERSED)},
    "mask is nan at row 0": {"mask": pd.Series([None] + [True] * 10, dtype="boolean")},
    r"X must be dense.*toarray": {"X": scipy.sparse.csr_array(X)},
    "X must be rectangular": {"X": [[1, 2], [3]]},
    "y must be real numbers, got None": {"y": None},
    "column 'dose' of X mixes values of type int, str": {"X": FRAME.assign(dose=["high", *range(10)])},
    "y must be real numbers.*datetime": {"y": np.arange(11).astype("datetime64[D]")},
    "y must be real numbers.*complex": {"y": Y + 1j},
    "noise is -1.0 at row 2": {"noise": with_invalid_entry(Y * 0, 2, -1)},
    r"noise has shape \(3,\)": {"noise": [1, 2, 3]},
    "mask is 2.0 at row 2": {"mask": np.arange(11)},
}


@pytest.mark.parametrize("message", INVALID_DATA)
def test_entry_points_reject_invalid_data(message):
    entry_points = (
        MODEL.objective,
        MODEL.condition,
        MODEL.leave_one_out,
        gp.SparseGP.from_data,
        gp.ExactGP(MODEL.kernel).objective,
    )
    for entry_point in (*entry_points, lambda **data: gp.fit(MODEL, **data)):
        with pytest.raises((ValueError, TypeError), match=message):
            entry_point(**{"X": X, "y": Y} | INVALID_DATA[message])


@pytest.mark.parametrize("shape", [(2,), (5, 3)])
def test_posterior_rejects_wrong_input_shape(shape):
    posterior = MODEL.condition(X, Y)
    for method in (posterior.predict, posterior.predict_y, posterior.mean, posterior.covariance):
        with pytest.raises(ValueError, match=rf"shape \({shape[0]},.*\(n, 2\) is expected"):
            method(np.zeros(shape))


INVALID_CALLS = {
    "kernel must be an instance": lambda: gp.SparseGP(gp.kernels.RBF, X),
    "approximation must be an instance": lambda: gp.SparseGP(gp.kernels.RBF(), X, approximation="fitc"),
    "use gp.VariationalGP": lambda: gp.ExactGP(gp.kernels.RBF(), likelihood=gp.likelihoods.Poisson()),
    "minibatches would bias it.*VariationalGP": lambda: gp.fit(MODEL, X, Y, batch_size=4),
    "optimizer must be an optax": lambda: gp.fit(MODEL, X, Y, optimizer="adam"),
    "num_inducing must be": lambda: gp.SparseGP.from_data(X, Y, num_inducing=0),
    "leaves no data": lambda: gp.fit(MODEL, X, Y, mask=Y * 0),
    "Every parameter is frozen": lambda: gp.fit(gp.freeze(MODEL), X, Y),
    r"alpha is 0.0.*VFE": lambda: gp.PowerEP(0),
    "level is 95.0": lambda: MODEL.condition(X, Y).predict(X).interval(95),
    "inducing is nan at row 0": lambda: gp.SparseGP(gp.kernels.RBF(), [np.nan]),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_entry_points_reject_invalid_arguments(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()


def test_entry_points_reject_oversized_requests():
    large_X = np.zeros((10**6, 2))
    with pytest.raises(MemoryError, match="exact GP with a 1,000,000 × 1,000,000.*SparseGP"):
        gp.fit(gp.ExactGP(gp.kernels.RBF()), large_X, large_X[:, 0])
    with pytest.raises(MemoryError, match="1,000,000 inputs.*sample_functions"):
        MODEL.condition(X, Y).covariance(large_X)


def test_fit_fails_on_traced_nan():
    result = jax.jit(lambda X: gp.fit(MODEL, X, Y))(with_invalid_entry(X, (3, 1)))
    assert result.status is gp.Status.FAILED and "NaN" in result.message


@pytest.mark.parametrize(("n", "on_disk"), [(30_000, False), (100_000, False), (300_000, True)])
def test_objective_ignores_writes_after_return(n, on_disk, tmp_path):
    buffer = np.memmap(tmp_path / "buffer", np.float64, "w+", shape=(3, n))  # Aligned, so JAX would not copy it.
    buffer[:] = np.random.default_rng(0).standard_normal((3, n))
    buffer = buffer if on_disk else np.asarray(buffer)
    inputs, targets = buffer[:2].reshape(n, 2), buffer[2]
    expected = float(MODEL.objective(inputs, targets))
    objective = MODEL.objective(inputs, targets)
    buffer[:, ::-1] = 0
    assert_allclose(objective, expected)


@pytest.mark.parametrize(
    "labels",
    [
        [400.5, 700.5],
        [np.nan, np.inf],
        [1, "1"],
        [True, False],
        pd.to_datetime(["2020-01-01", "2021-01-01"]),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_tuples([("a", 1), ("a", pd.Timestamp("2020"))]),
    ],
    ids=["floats", "non-finite", "mixed", "booleans", "dates", "intervals", "MultiIndex"],
)
def test_columns_are_matched_by_non_string_label(labels):
    frame = FRAME.set_axis(labels, axis=1)
    names = get_feature_names(frame)
    assert len(set(names)) == 2 and json.dumps(names, allow_nan=False)
    assert_allclose(validate_dataset(frame.iloc[:, ::-1], Y, {}, feature_names=names).X, X, rtol=0)
    with pytest.raises(ValueError, match="but the model was given"):
        validate_dataset(FRAME, Y, {}, feature_names=names)


def test_posterior_keeps_multiindex_labels_when_saved(tmp_path):
    frame = FRAME.set_axis(pd.MultiIndex.from_tuples([("a", 0.5), ("a", 1.5)]), axis=1)
    gp.save(tmp_path / "posterior", MODEL.condition(frame, Y))
    posterior = gp.load(tmp_path / "posterior")
    assert_allclose(posterior.mean(frame.iloc[:, ::-1]), posterior.mean(X), rtol=0)


TEXT = ["02134", "10001"]


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        [None, "02134"],
        [b"02134"],
        np.array([1.0, "02134"], object),
        np.array(TEXT, np.dtypes.StringDType()),
        np.ma.array(TEXT),
        *(pd.DataFrame({"zip": TEXT}, dtype=dtype) for dtype in (object, "string", "category")),
        *(pl.DataFrame({"zip": TEXT}, {"zip": dtype}) for dtype in (pl.String, pl.Categorical, pl.Enum(TEXT))),
    ],
)
def test_asarray_rejects_numeric_text(text):
    with pytest.raises(TypeError, match="must be real numbers, got text"):
        gp.asarray(text)


def test_asarray_rejects_text_beside_a_tracer():
    with pytest.raises(TypeError, match="got text"):
        jax.jit(lambda x: gp.asarray([x, "02134"]))(1.0)


def test_asarray_converts_nested_masked_arrays():
    rows = [[np.ma.array([1, 2], mask=[False, True])], [[np.ma.masked, 4]]]
    np.testing.assert_array_equal(gp.asarray(rows), [[[1, np.nan]], [[np.nan, 4]]])


def test_checked_rows_accepts_missing_booleans_in_masked_rows():
    column = pd.Series([True, None, False], dtype="boolean")
    rows = validate_dataset(column.to_frame(), column, {"mask": column.notna()})
    np.testing.assert_array_equal([rows.X[:, 0], rows.y], [[1, np.nan, 0]] * 2)


def test_empty_data_is_rejected_only_where_rows_are_required():
    assert validate_dataset(FRAME[:0], Y[:0], {}).X.shape == (0, 2)
    for entry_point in (gp.SparseGP.from_data, lambda X, y: gp.fit(MODEL, X, y), lambda X, y: gp.inducing.kmeans(X, 2)):
        with pytest.raises(ValueError, match="X has no rows"):
            entry_point(X[:0], Y[:0])


def test_targets_with_shifted_row_labels_are_paired_by_position():
    assert_allclose(MODEL.objective(FRAME, pd.Series(Y, index=np.arange(1, 12))), MODEL.objective(X, Y), rtol=0)
