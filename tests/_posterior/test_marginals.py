"""Predictions of several targets, their batches, and draws from them."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose
from scipy import integrate, stats

import jaxgp as gp
from jaxgp._posterior.prediction import MarginalizedPrediction, NormalPrediction

# The batch, row and target axes have equal lengths, so that shapes cannot distinguish them.
MEAN, VARIANCE, Y = np.random.default_rng(0).uniform(0.2, 1, (3, 3, 3, 3))
NOISE = np.array([0.1, 0.2, 0.4])
NAMES = ("a", "b", "c")


def make_normal(mean, variance):
    return NormalPrediction(mean, variance + gp.asarray(NOISE), NAMES)


def make_log_normal(mean, variance):
    return MarginalizedPrediction(gp.likelihoods.LogNormal(NOISE), NormalPrediction(mean, variance, NAMES))


CASES = {
    make_normal: lambda mean, variance: stats.norm(mean, np.sqrt(variance + NOISE)),
    make_log_normal: lambda mean, variance: stats.lognorm(np.sqrt(variance + NOISE), scale=np.exp(mean)),
}


@pytest.mark.parametrize("is_batched", [False, True], ids=["single", "batch"])
@pytest.mark.parametrize("make_prediction", CASES)
def test_prediction_and_metrics_of_several_targets_match_scipy(make_prediction, is_batched):
    mean, variance, y = (MEAN, VARIANCE, Y[0]) if is_batched else (MEAN[0], VARIANCE[0], Y[0])
    prediction = (jax.vmap(make_prediction) if is_batched else make_prediction)(*map(gp.asarray, (mean, variance)))
    expected, probabilities = CASES[make_prediction](mean, variance), np.array([0.1, 0.5, 0.7])
    assert_allclose([prediction.mean, prediction.variance], [expected.mean(), expected.var()])
    assert_allclose(prediction.quantile(probabilities), expected.ppf(probabilities[:, None]))
    assert_allclose(prediction.log_prob(y), expected.logpdf(y))

    frame = pd.DataFrame(y, columns=NAMES)[["c", "a", "b"]]
    assert_allclose(gp.metrics.rmse(prediction, frame), np.sqrt(((expected.mean() - y) ** 2).mean(-2)))
    assert_allclose(gp.metrics.nlpd(prediction, frame), -expected.logpdf(y).mean(-2))
    assert_allclose(gp.metrics.coverage(prediction, frame, 0.7), (abs(expected.cdf(y) - 0.5) < 0.35).mean(-2))
    crps = integrate.quad_vec(lambda t: expected.cdf(y - t) ** 2 + expected.sf(y + t) ** 2, 0, 100, epsrel=1e-4)[0]
    assert_allclose(gp.metrics.crps(prediction, frame), crps.mean(-2), rtol=2e-3)
    with pytest.raises(ValueError, match=r"y has shape \(3,\), but \(3, 3\) is expected"):
        prediction.log_prob(y[0])


@pytest.mark.parametrize("make_prediction", CASES)
def test_prediction_sample_draws_independent_marginals(make_prediction):
    samples = np.asarray(make_prediction(gp.asarray(MEAN[0]), gp.asarray(VARIANCE[0])).sample(0, 4000))
    assert samples.shape == (4000, 3, 3)
    uniforms = CASES[make_prediction](MEAN[0], VARIANCE[0]).cdf(samples).reshape(4000, 9)
    assert stats.kstest(uniforms, "uniform").pvalue.min() > 1e-4
    assert_allclose(np.corrcoef(uniforms.T), np.eye(9), atol=0.06)


def test_batched_binomial_prediction_uses_trials_of_each_row():
    def make_prediction(mean, trials):
        return MarginalizedPrediction(gp.likelihoods.Binomial(), NormalPrediction(mean, 0 * mean), trials)

    trials = np.arange(1, 10).reshape(3, 3)
    prediction = jax.vmap(make_prediction)(gp.asarray(MEAN[0]), trials)
    expected = stats.binom(trials, stats.norm.cdf(MEAN[0]))
    assert_allclose(gp.metrics.nlpd(prediction, trials - 1), -expected.logpmf(trials - 1).mean(-1), rtol=1e-6)
    assert_allclose(np.mean(np.asarray(prediction.sample(0, 4000)), 0), expected.mean(), rtol=0.04)
    with pytest.raises(ValueError, match=r"y is 2\.0 at row 0, but Binomial needs"):
        prediction.log_prob(2)


def test_prediction_sample_rejects_too_many_samples():
    with pytest.raises(MemoryError, match="n=1,000,000,000,000"):
        make_normal(gp.asarray(MEAN[0]), gp.asarray(VARIANCE[0])).sample(0, 10**12)
