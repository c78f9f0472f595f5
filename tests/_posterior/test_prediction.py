"""Predictive means, variances and covariances."""

import chex
import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import assert_allclose, dense, finite_difference
from helpers.posteriors import (
    DENSE_KERNEL,
    KERNEL,
    KEY,
    MASK,
    MODEL_NAMES,
    NOISE,
    X_NEW,
    X,
    Y,
    Z,
    compute_trend,
    make_model_with_trend,
)
from helpers.problems import make_model, make_regression
from scipy import stats

import jaxgp as gp
from jaxgp.kernels import RBF, Matern32


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_predict_matches_dense_formula(name, x64_mode):
    posterior = make_model_with_trend(name).condition(X, np.where(MASK, Y, np.nan), noise=NOISE, mask=MASK)
    mean, covariance = dense.compute_predictive(
        name, DENSE_KERNEL, Z, X[MASK], (Y - compute_trend(X))[MASK], 0.1 + NOISE[MASK], X_NEW
    )
    latent = posterior.predict(X_NEW)
    assert_allclose([latent.mean, posterior.mean(X_NEW)], [mean + compute_trend(X_NEW)] * 2, atol=1e-9)
    assert_allclose(latent.variance, np.diag(covariance), atol=1e-9)
    assert_allclose(posterior.covariance(X_NEW), covariance, atol=1e-9)


def test_observed_covariance_adds_noise_to_diagonal():
    posterior = make_model_with_trend("VFE").condition(X, Y)
    latent = np.asarray(posterior.covariance(X_NEW))
    assert_allclose(posterior.covariance(X_NEW, observed=True), latent + 0.1 * np.eye(6), atol=1e-9)
    assert_allclose(
        posterior.covariance(X_NEW, observed=True, noise=NOISE[:6]), latent + np.diag(0.1 + NOISE[:6]), atol=1e-9
    )
    prediction = posterior.predict_y(X_NEW, noise=NOISE[:6])
    normal = stats.norm(np.asarray(prediction.mean), np.sqrt(np.diag(latent) + 0.1 + NOISE[:6]))
    assert_allclose(prediction.std, normal.std(), atol=1e-9)
    assert_allclose(prediction.interval(0.9), normal.interval(0.9), atol=1e-9)
    assert_allclose(prediction.log_prob(Y[:6, None]), normal.logpdf(Y[:6]), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "expected"), [("VFE", (1.29634, 0.21373)), ("DTC", (1.29634, 0.21373)), ("FITC", (0.55139, 0.66556))]
)
def test_predict_applies_diagonal_correction_only_for_fitc(name, expected):
    prediction = make_model(name, RBF(), [1]).condition([0], [1]).predict([1])
    assert_allclose([prediction.mean[0], prediction.variance[0]], expected, rtol=1e-5, atol=1e-5)


def test_inducing_distribution_matches_dense_formula():
    mean, covariance = make_model("FITC", KERNEL, Z).condition(X, Y).inducing_distribution()
    expected = dense.compute_predictive("FITC", DENSE_KERNEL, Z, X, Y, 0.1, Z)
    assert_allclose(mean, expected[0], atol=1e-9)
    assert_allclose(covariance, expected[1], atol=1e-9)


@pytest.mark.parametrize("name", ["VFE", "exact"])
def test_singular_posterior_has_nonnegative_variances_and_finite_samples(name):
    x = np.linspace(0, 1, 60)
    with pytest.warns(RuntimeWarning, match="exceeds the noise variance"):
        posterior = make_model(name, RBF(3.0, 1e6), x, noise=1e-12, jitter=0).condition(x, np.sin(x))
    assert np.all(np.asarray(posterior.predict(x).variance) >= 0)
    assert posterior.jitter > 0
    chex.assert_tree_all_finite(posterior.sample(KEY, x, 2))


def test_predict_reuses_compilations_across_row_counts(compilations, on_cpu):
    posterior = make_model_with_trend("VFE").condition(X, Y)
    X_new = make_regression(n=20_000, seed=4)[0]
    expected = jax.jit(lambda X: posterior.predict(X))(gp.asarray(X_new))
    compilations.clear()
    posterior.predict(X_new[:40]), posterior.predict(X_new[:9000]), posterior.predict(np.tile(X_new, (4, 1)))
    assert compilations
    compilations.clear()
    for row_count in (33, 50, 64, 10_001, 20_000):
        assert_allclose(
            posterior.predict(X_new[:row_count]).variance,
            np.asarray(expected.variance)[:row_count],
            rtol=1e-12,
            atol=1e-12,
        )
    assert not compilations
    assert posterior.predict(X_new[:0]).mean.shape == (0,)


def test_sparse_posterior_shapes_are_independent_of_row_count():
    chex.assert_trees_all_equal_shapes(
        make_model_with_trend("VFE").condition(X, Y), make_model_with_trend("VFE").condition(X[:3], Y[:3])
    )


@pytest.mark.parametrize("kernel", [Matern32, gp.kernels.Matern52])
def test_mean_gradient_at_training_input_matches_finite_difference(kernel):
    posterior = make_model("VFE", kernel(), X[:8]).condition(X, Y)
    gradient = jax.grad(lambda x: posterior.mean(x[None])[0])(gp.asarray(X[0]))
    assert_allclose(
        gradient[0], finite_difference(lambda t: float(posterior.mean(X[:1] + [t, 0])[0]), 1e-6), rtol=1e-5, atol=1e-5
    )


def test_mean_second_derivative_matches_finite_difference():
    posterior = make_model_with_trend("VFE", RBF()).condition(X, Y)
    compute_first_derivative = jax.jit(jax.grad(lambda t: posterior.mean(gp.asarray(X_NEW) + t).sum()))
    assert_allclose(
        jax.grad(compute_first_derivative)(gp.asarray(0.0)),
        finite_difference(lambda t: float(compute_first_derivative(gp.asarray(t)))),
        rtol=1e-6,
        atol=1e-6,
    )


def test_condition_preserves_parameters_with_nonfinite_entries():
    model = gp.SparseGP(gp.kernels.RBF([np.pi, 2.0]), X[:3], likelihood=gp.likelihoods.Gaussian(0.1))
    with_nan = eqx.tree_at(lambda model: model.kernel.lengthscale.raw, model, gp.asarray([np.nan, np.inf]))
    posterior = with_nan.condition(X, Y)
    actual, expected = (posterior.latents[0].prior.kernel, posterior.likelihood), (with_nan.kernel, with_nan.likelihood)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
