"""The flag for structure that the inducing inputs leave unexplained."""

import numpy as np
import pytest
from helpers.problems import make_field, make_regression

import jaxgp as gp
from jaxgp._utils.module import replace

ROW_COUNT = 1000
X_FIELD, F_FIELD, Y_FIELD = make_field(ROW_COUNT, 0.05)
X_SMOOTH, Y_SMOOTH = make_regression(ROW_COUNT)


def fit_sparse(X, y):
    return gp.fit(gp.SparseGP.from_data(X, y, num_inducing=32), X, y)


def test_flag_is_set_on_a_short_lengthscale_field_and_names_the_remedy():
    result = fit_sparse(X_FIELD, Y_FIELD)
    assert result.insufficient_inducing
    assert not result.degenerate
    assert "select_model" in result.message
    assert not replace(result, diagnostics={}).insufficient_inducing  # As in a file from an earlier release.


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (X_SMOOTH, Y_SMOOTH),
        (X_SMOOTH, np.sin(X_SMOOTH / 2).sum(1)),
        (np.tile(X_SMOOTH[:500], (2, 1)), np.tile(Y_SMOOTH[:500], 2)),
    ],
    ids=["noisy", "noiseless", "duplicated"],
)
def test_flag_is_clear_on_a_smooth_function(X, y):
    result = fit_sparse(X, y)
    assert not result.insufficient_inducing
    assert "select_model" not in result.message


@pytest.mark.parametrize(("X", "y", "expected"), [(X_FIELD, F_FIELD, True), (X_SMOOTH, Y_SMOOTH, False)])
def test_flag_of_a_classifier(X, y, expected):
    model = gp.VariationalGP.from_data(X, y > 0, num_inducing=16, likelihood=gp.likelihoods.Bernoulli())
    assert gp.fit(model, X, y > 0, max_steps=100).insufficient_inducing == expected
