"""An inference family defined outside the package, from public names alone: Bayesian linear regression."""

import jax
import jax.numpy as jnp
import matplotlib.figure
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose
from scipy import optimize, stats

import jaxgp as gp
from jaxgp import plot

RNG = np.random.default_rng(0)
X, X_TEST = RNG.standard_normal((2, 50, 1))
Y = 2 * X[:, 0] + 0.3 * RNG.standard_normal(50)


class LinearPosterior(gp.AbstractPosterior):
    likelihood: gp.likelihoods.Gaussian
    weight_mean: jax.Array
    weight_covariance: jax.Array

    @property
    def num_features(self):
        return self.weight_mean.shape[-1]

    def compute_marginals(self, X):
        return X @ self.weight_mean, (X @ self.weight_covariance * X).sum(1)

    def compute_covariance(self, X):
        return X @ self.weight_covariance @ X.T


class LinearModel(gp.AbstractModel):
    weight_variance: gp.Parameter
    likelihood: gp.likelihoods.Gaussian

    def compute_posterior(self, data: gp.Dataset):
        data = data.fill_masked_rows()
        weighted = data.X.T * (data.row_mask / data.get_noise_variances(self.likelihood.variance.value))
        identity = jnp.eye(data.num_features, dtype=data.X.dtype)
        covariance = jnp.linalg.inv(weighted @ data.X + identity / self.weight_variance.value)
        mean = covariance @ (weighted @ data.y)
        return LinearPosterior(self.likelihood, mean, covariance, feature_names=data.feature_names)

    def compute_objective(self, data: gp.Dataset):
        data, posterior = data.fill_masked_rows(), self.compute_posterior(data)
        noise, mean = data.get_noise_variances(self.likelihood.variance.value), posterior.weight_mean
        row_terms = (data.y - data.X @ mean) ** 2 / noise + jnp.log(2 * np.pi * noise)
        factor = jnp.linalg.cholesky(posterior.weight_covariance / self.weight_variance.value)
        penalty = (row_terms * data.row_mask).sum() + mean @ mean / self.weight_variance.value
        return jnp.log(jnp.diagonal(factor)).sum() - penalty / 2


MODEL = LinearModel(gp.Parameter(1.0, lower=0), gp.likelihoods.Gaussian(1.0))


def compute_dense_objective(weight_variance, noise_variance):
    return stats.multivariate_normal(cov=weight_variance * X @ X.T + noise_variance * np.eye(len(X))).logpdf(Y)


def get_variances(model):
    return float(model.weight_variance.value), float(model.likelihood.variance.value)


@pytest.fixture(scope="module")
def result():
    return gp.fit(MODEL, X, Y, tolerance=1e-9)


def test_custom_objective_matches_dense_formula_and_ignores_masked_rows():
    padded = np.append(X, [[np.nan]], 0), np.append(Y, np.nan)
    assert_allclose(MODEL.objective(*padded, mask=np.arange(51) < 50), compute_dense_objective(1, 1))


def test_custom_model_fit_matches_scipy(result):
    expected = optimize.minimize(lambda logs: -compute_dense_objective(*np.exp(logs)), np.zeros(2))
    assert result.status == gp.Status.CONVERGED
    assert not result.degenerate
    assert_allclose(result.loss, expected.fun, rtol=1e-7)
    assert_allclose(get_variances(result.model), np.exp(expected.x), rtol=1e-3)


def test_custom_posterior_matches_function_space_formula(result):
    weight_variance, noise_variance = get_variances(result.model)
    cross = weight_variance * X_TEST @ X.T
    gain = cross @ np.linalg.inv(weight_variance * X @ X.T + noise_variance * np.eye(len(X)))
    covariance = weight_variance * X_TEST @ X_TEST.T - gain @ cross.T
    prediction = result.posterior.predict_y(X_TEST)
    assert_allclose(prediction.mean, gain @ Y)
    assert_allclose(prediction.variance, np.diag(covariance) + noise_variance)
    assert_allclose(result.posterior.covariance(X_TEST), covariance, atol=1e-10)
    assert_allclose(np.var(np.asarray(result.posterior.sample(0, X_TEST, 4000)), 0), np.diag(covariance), rtol=0.1)


def test_custom_posterior_plot_shows_its_mean(result):
    axes = plot.posterior(result.posterior, X, Y, start=MODEL, ax=matplotlib.figure.Figure().subplots())
    grid, curve = axes.lines[0].get_data()
    assert_allclose(curve, grid * float(result.posterior.weight_mean[0]), atol=1e-12)


def test_custom_fit_result_survives_save_and_load(result, tmp_path):
    gp.save(tmp_path / "result.jaxgp", result)
    loaded = gp.load(tmp_path / "result.jaxgp", like=[LinearModel, LinearPosterior])
    assert_trees_allclose(loaded, result, rtol=0)
    assert_trees_allclose(loaded.posterior.predict_y(X_TEST), result.posterior.predict_y(X_TEST), rtol=0)
