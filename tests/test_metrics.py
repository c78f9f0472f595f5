import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose
from helpers.problems import make_model, make_regression
from scipy import integrate, stats

import jaxgp as gp

X, Y = make_regression(n=16)
PREDICTION = make_model("VFE", gp.kernels.RBF(), X[:3]).condition(X[:8], Y[:8]).predict_y(X)
MEAN, STD = np.asarray(PREDICTION.mean), np.asarray(PREDICTION.std)


def test_metrics_match_numpy():
    assert_allclose(gp.metrics.rmse(PREDICTION, Y[:, None]), np.sqrt(np.mean((MEAN - Y) ** 2)))
    assert_allclose(gp.metrics.rmse(list(MEAN), Y), np.sqrt(np.mean((MEAN - Y) ** 2)))
    assert_allclose(gp.metrics.nlpd(PREDICTION, Y), -stats.norm.logpdf(Y, MEAN, STD).mean())
    assert_allclose(gp.metrics.coverage(PREDICTION, Y, 0.5), np.mean(np.abs(Y - MEAN) < stats.norm.ppf(0.75) * STD))


def test_crps_matches_its_integral():
    below = integrate.quad_vec(lambda t: stats.norm.cdf(Y - t, MEAN, STD) ** 2, 0, 20)[0]
    above = integrate.quad_vec(lambda t: stats.norm.sf(Y + t, MEAN, STD) ** 2, 0, 20)[0]
    assert_allclose(gp.metrics.crps(PREDICTION, Y), np.mean(below + above))


def test_crps_by_quantiles_matches_closed_form():
    nearly_normal = gp.likelihoods.StudentT(0.5, df=500)
    prediction = gp.VariationalGP(gp.kernels.RBF(), X[:3], likelihood=nearly_normal).posterior().predict_y(X)
    normal = (
        gp.VariationalGP(gp.kernels.RBF(), X[:3], likelihood=gp.likelihoods.Gaussian(0.25)).posterior().predict_y(X)
    )
    assert_allclose(gp.metrics.crps(prediction, Y), gp.metrics.crps(normal, Y), rtol=1e-3)


@pytest.mark.parametrize("metric", [gp.metrics.rmse, gp.metrics.nlpd, gp.metrics.crps, gp.metrics.coverage])
def test_metrics_reject_invalid_targets(metric):
    with pytest.raises(ValueError, match=r"shape \(15,\), but there are 16 rows"):
        metric(PREDICTION, Y[1:])
    with pytest.raises(ValueError, match="nan at row 0"):
        metric(PREDICTION, Y * np.nan)


def test_metrics_accept_signed_binary_labels():
    model = gp.VariationalGP(gp.kernels.RBF(), X[:3], likelihood=gp.likelihoods.Bernoulli())
    prediction = model.posterior().predict_y(X)
    assert_allclose([gp.metrics.rmse(prediction, np.sign(Y)), gp.metrics.coverage(prediction, np.sign(Y))], [0.5, 1])


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.uint8, jnp.bool_])
def test_rmse_of_integer_predictions_is_not_truncated(dtype):
    assert_allclose(gp.metrics.rmse(jnp.array([1, 0, 1], dtype), [1.5, 0.5, 1.5]), 0.5)


@pytest.mark.parametrize("metric", [gp.metrics.rmse, gp.metrics.nlpd, gp.metrics.crps, gp.metrics.coverage])
def test_metrics_of_batched_integer_predictions_match_float(metric):
    integer = jax.tree.map(lambda leaf: jnp.ceil(jnp.stack([leaf, 2 * leaf])).astype(jnp.int32), PREDICTION)
    expected = metric(jax.tree.map(lambda leaf: gp.asarray(leaf[1]), integer), Y)
    with jax.numpy_rank_promotion("raise"):
        assert_allclose(metric(integer, Y)[1], expected)


def test_rmse_rejects_disagreeing_row_labels():
    with pytest.raises(ValueError, match="row labels of y and prediction disagree"):
        gp.metrics.rmse(pd.Series(MEAN), pd.Series(Y)[::-1])


def test_rmse_scores_rows_of_batched_arrays_and_columns_of_frames():
    mean, y = MEAN.reshape(4, 4), Y.reshape(4, 4)
    assert_allclose(gp.metrics.rmse(mean, y), np.sqrt(((mean - y) ** 2).mean(1)))
    expected = np.sqrt(((mean - y) ** 2).mean(0))
    assert_allclose(gp.metrics.rmse(mean, pd.DataFrame(y)), expected)
    assert_allclose(gp.metrics.rmse(pd.DataFrame(mean).iloc[:, ::-1], pd.DataFrame(y)), expected)
