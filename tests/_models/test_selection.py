"""The choices of `select_model`."""

import re

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import dense
from helpers.problems import make_field, make_regression
from scipy.signal import lfilter

import jaxgp as gp

ROW_COUNT = 1600


def test_select_model_matches_kriging_on_a_short_lengthscale_field():
    X, f, y = make_field(ROW_COUNT + 500, 0.04)
    (X, X_test), y, f_test = np.split(X, [ROW_COUNT]), y[:ROW_COUNT], f[ROW_COUNT:]
    model = gp.select_model(X, y)
    assert re.fullmatch(r"VecchiaGP, Matern[35]2 kernel, 30 neighbors .*", gp.summary(model).splitlines()[-1])
    prediction = gp.fit(model, X, y).posterior.predict(X_test)
    kernel = dense.make_kernel("Matern32", 0.04)
    kriging_mean, _ = dense.compute_predictive("exact", kernel, None, X, y, 0.04, X_test)
    assert gp.metrics.rmse(prediction, f_test) < 1.02 * np.sqrt(np.mean((kriging_mean - f_test) ** 2))
    lower, upper = map(np.asarray, prediction.interval())
    assert 0.92 < np.mean((lower < f_test) & (f_test < upper)) < 0.98


@pytest.mark.parametrize("kernel_name", ["Matern12", "RBF"])
def test_select_model_recovers_the_smoothness(kernel_name):
    X, _, y = make_field(ROW_COUNT, 0.04, kernel_name, noise=0.05)
    assert type(gp.select_model(X, y).kernel).__name__ == kernel_name


def test_select_model_fills_gaps_in_a_seasonal_series_better_than_interpolation():
    day = np.arange(1.0, 1800)
    y = 4 * np.cos(day / 58) + lfilter([2], [1, -0.5], np.random.default_rng(0).standard_normal(len(day)))
    mask = day % 10 > 0
    model = gp.select_model(day, y, mask=mask)
    assert isinstance(model.kernel, gp.kernels.Sum)
    prediction = gp.fit(model, day, y, mask=mask).posterior.predict(day[~mask])
    interpolated = np.interp(day[~mask], day[mask], y[mask])
    assert gp.metrics.rmse(prediction, y[~mask]) < gp.metrics.rmse(interpolated, y[~mask])


def test_select_model_chooses_inducing_inputs_for_a_smooth_function_in_any_units():
    X, y = make_regression(ROW_COUNT)
    model = gp.select_model(pd.DataFrame(X * [1e-5, 1e4] + 1e3, columns=["a", "b"]), 1e6 + 1e3 * y)
    assert isinstance(model, gp.SparseGP)
    assert model.feature_names == ("a", "b")
    assert 0.03 < model.likelihood.variance.value / 1e6 < 0.05


def test_select_model_counts_only_unmasked_rows():
    X, y = make_regression(ROW_COUNT)
    mask = np.arange(ROW_COUNT) < 50
    model = gp.select_model(X, np.where(mask, y, np.nan), mask=mask)
    assert gp.summary(model).splitlines()[-1] == "ExactGP, Matern52 kernel, averaged over 32 hyperparameter samples"


def test_select_model_keeps_a_given_kernel_with_fewer_rows_than_neighbors():
    X, y = make_regression(20)
    model = gp.select_model(X, y, kernel=gp.kernels.Matern12(0.1).on(0) + gp.kernels.White(), max_exact=0)
    assert isinstance(model.kernel, gp.kernels.Sum)
    assert np.isfinite(model.objective(X, y))


def test_select_model_rejects_traced_data():
    with pytest.raises(TypeError, match="select_model cannot run under jit"):
        jax.jit(gp.select_model)(*make_regression())
