"""Training a `VariationalGP` with non-Gaussian likelihoods recovers the generating function."""

import jax
import numpy as np
import optax
import pytest
from helpers import assert_allclose
from scipy import stats

import jaxgp as gp
from jaxgp import likelihoods


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_poisson_fit_recovers_large_rates_from_unscaled_initialization(rng):
    x = rng.uniform(0, 10, 100)
    rates = np.exp(7 + np.sin(x))
    model = gp.VariationalGP(gp.kernels.RBF(), np.linspace(0, 10, 12), likelihood=likelihoods.Poisson())
    result = gp.fit(model, x, rng.poisson(rates))
    assert_allclose(result.posterior.predict_y(x).mean, rates, rtol=0.1)


def fit_with_defaults(X, y, likelihood, **options):
    return gp.fit(gp.VariationalGP.from_data(X, y, num_inducing=12, likelihood=likelihood), X, y, **options)


x = np.linspace(-3, 3, 512)


def test_bernoulli_fit_is_independent_of_label_encoding(rng):
    probability = stats.norm.cdf(2 * np.sin(2 * x))
    labels = rng.uniform(size=len(x)) < probability
    fits = [
        fit_with_defaults(x, y, likelihoods.Bernoulli()).posterior.predict_y(x).mean
        for y in (labels, labels * 1, labels * 2 - 1)
    ]
    assert_allclose(fits, [fits[0]] * 3, rtol=0)
    assert gp.metrics.rmse(fits[0], probability) < 0.06


def test_categorical_fit_progresses_on_contiguous_classes():
    x = np.linspace(-10, 10, 2000)
    y = np.digitize(x, [-3, 3])
    model = gp.VariationalGP(gp.kernels.RBF(), np.linspace(-10, 10, 100), likelihood=likelihoods.Categorical(3))
    result = gp.fit(model, x, y, optimizer=gp.natural_gradient(0.1, optax.adam(0.01)), batch_size=100, max_steps=60)
    probabilities = np.asarray(result.posterior.predict_y(x).mean)
    assert result.status is gp.Status.MAX_STEPS and np.all(np.diff(result.history) != 0)
    assert np.mean(probabilities.argmax(1) == y) > 0.98
    assert_allclose(probabilities.sum(1), np.ones(len(x)), atol=1e-9)


@pytest.mark.parametrize("likelihood", [likelihoods.Poisson, likelihoods.NegativeBinomial])
def test_count_fit_recovers_large_rates(likelihood, rng):
    rate = 300 * np.exp(2 * np.sin(x))
    prediction = fit_with_defaults(x, rng.poisson(rate), likelihood).posterior.predict_y(x)
    assert_allclose(np.log(prediction.mean / rate), np.zeros(len(x)), atol=0.1)


def test_student_t_fit_ignores_outliers(rng):
    y = np.sin(x) + 0.05 * rng.standard_normal(len(x)) + 10 * (rng.uniform(size=len(x)) < 0.1)
    assert gp.metrics.rmse(fit_with_defaults(x, y, likelihoods.StudentT).posterior.mean(x), np.sin(x)) < 0.03


def test_student_t_fit_ignores_sentinel_values(rng):
    y = np.where(np.arange(len(x)) % 100 == 50, 1e9, np.sin(x) + 0.05 * rng.standard_normal(len(x)))
    result = fit_with_defaults(x, y, likelihoods.StudentT)
    assert gp.metrics.rmse(result.posterior.mean(x), np.sin(x)) < 0.03
    assert result.model.likelihood.scale.value < 0.06


class Logistic(likelihoods.Likelihood):
    scale: gp.Parameter

    def log_prob(self, f, y):
        return jax.scipy.stats.logistic.logpdf(y, f, self.scale.value)

    def moments(self, f):
        return f, (np.pi * self.scale.value) ** 2 / 3

    def cdf(self, f, y):
        return jax.nn.sigmoid((y - f) / self.scale.value)


@pytest.mark.parametrize("scale", [1e-4, 1e5])
def test_custom_likelihood_fit_is_accurate_at_any_scale(scale, rng):
    f = scale * (100 + np.sin(x))
    y = f + rng.logistic(0, 0.05 * scale, len(x))
    result = fit_with_defaults(x, y, Logistic(gp.Parameter(scale, lower=0)))
    prediction = result.posterior.predict_y(x)
    assert gp.metrics.rmse(prediction, f) < 0.03 * scale and not result.degenerate
    assert 0.86 < gp.metrics.coverage(prediction, y, 0.9) < 0.94


def test_custom_log_link_fit_recovers_small_targets(rng):
    class Exponential(likelihoods.Likelihood):
        def log_prob(self, f, y):
            return -f - y * jax.numpy.exp(-f)

    y = rng.exponential(1e-5 * np.exp(np.sin(x)))
    assert gp.metrics.rmse(fit_with_defaults(x, y, Exponential).posterior.mean(x), np.log(1e-5) + np.sin(x)) < 0.2


def test_heteroscedastic_fit_recovers_noise_std(rng):
    noise_std = 100 * np.exp(np.sin(x) - 2)
    y = 100 * np.sin(2 * x) + noise_std * rng.standard_normal(len(x))
    posterior = fit_with_defaults(x, y, likelihoods.Heteroscedastic).posterior
    assert posterior.predict(x).mean.shape == (512, 2)
    assert posterior.sample(jax.random.key(0), x[:5], 3).shape == (3, 5, 2)
    assert np.abs(np.log(np.asarray(posterior.predict_y(x).std) / noise_std)).mean() < 0.12
    assert 0.86 < gp.metrics.coverage(posterior.predict_y(x), y, 0.9) < 0.95
