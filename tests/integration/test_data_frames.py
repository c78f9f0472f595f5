"""Fitting, predicting and saving with tables of dates and text."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_allclose, dense

import jaxgp as gp

RNG = np.random.default_rng(0)
DAYS, SHOPS = np.arange(60), RNG.choice(["north", "south", "west"], 60)
FRAME = pd.DataFrame({"shop": SHOPS, "date": np.datetime64("2025-01-01") + DAYS.astype("timedelta64[D]")})
Y = np.sin(DAYS / 6) + 0.5 * (SHOPS == "south") + 0.1 * RNG.standard_normal(60)


def fit_table(X):
    return gp.fit(gp.ExactGP.from_data(X, Y, kernel=gp.kernels.RBF), X, Y)


@pytest.fixture(scope="module")
def result():
    return fit_table(FRAME)


@pytest.mark.parametrize(
    "table",
    [pl.from_pandas(FRAME), pa.table(FRAME), FRAME.assign(date=FRAME["date"].dt.strftime("%Y-%m-%d"))],
    ids=["polars", "Arrow", "ISO text"],
)
def test_fit_is_independent_of_library(result, table):
    other = fit_table(table)
    assert_allclose(other.loss, result.loss, rtol=0)
    assert_allclose(other.posterior.mean(FRAME), result.posterior.mean(table), rtol=0)


def test_prediction_matches_dense_formula_for_seen_and_unseen_levels(result):
    rbf, categorical = (part.kernel for part in result.model.kernel.parts)
    days, shops = np.append(DAYS, [10, 10]), np.append(SHOPS, ["west", "east"])
    K = dense.make_kernel("RBF", np.asarray(rbf.lengthscale.value) / 86_400)(days[:, None], days[:, None])
    K *= float(rbf.variance.value) * np.exp(
        -1.0 * (shops[:, None] != shops) / np.asarray(categorical.lengthscale.value) ** 2
    )
    weights = np.linalg.solve(K[:60, :60] + float(result.model.likelihood.variance.value) * np.eye(60), K[:60, 60:])
    mean = float(result.model.mean.value.value)

    prediction = result.posterior.predict(pl.DataFrame({"date": ["2025-01-11"] * 2, "shop": shops[60:]}))
    assert_allclose(prediction.mean, mean + (Y - mean) @ weights, rtol=1e-6)
    assert_allclose(prediction.variance, np.diag(K[60:, 60:] - K[60:, :60] @ weights), rtol=1e-5)
    assert prediction.variance[1] > 3 * prediction.variance[0]


def test_encoding_survives_saving_and_pickling(result, tmp_path):
    gp.save(tmp_path / "result", result)
    table = FRAME.assign(shop=np.where(SHOPS == "north", "east", SHOPS)).iloc[:, ::-1]
    for restored in (gp.load(tmp_path / "result"), pickle.loads(pickle.dumps(result))):
        assert restored.model.feature_names == result.model.feature_names
        assert_allclose(restored.posterior.mean(table), result.posterior.mean(table), rtol=0)


def test_posterior_rejects_numbers_for_dates(result):
    with pytest.raises(TypeError, match="'date' of X has numbers, but the model was given dates"):
        result.posterior.predict(FRAME.assign(date=DAYS))
