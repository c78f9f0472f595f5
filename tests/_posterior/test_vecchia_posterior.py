"""The Vecchia posterior against dense formulas."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose, dense, finite_difference, vecchia
from helpers.problems import make_model, make_regression
from scipy.spatial.distance import cdist

import jaxgp as gp
from jaxgp._utils import device

X, Y = make_regression(n=40)
X_NEW = make_regression(n=6, seed=1)[0]
Z = X[:4] + 0.3
LENGTHSCALE = np.array([0.7, 2.0])
NOISE = np.linspace(0, 0.2, len(X))
DENSE_KERNEL = dense.make_kernel("Matern32", LENGTHSCALE, 1.3)
KERNEL = gp.kernels.Matern32(LENGTHSCALE, 1.3)
with_and_without_inducing = pytest.mark.parametrize("inducing", [None, Z], ids=["m = 0", "m = 4"])


def make_vecchia(inducing, num_neighbors=3):
    return gp.VecchiaGP(KERNEL, inducing, num_neighbors=num_neighbors, likelihood=gp.likelihoods.Gaussian(0.1))


def compute_dense_marginals(inducing, X_new):
    neighbors = vecchia.find_predecessors(X / LENGTHSCALE, 3)
    new_neighbors = cdist(X_new / LENGTHSCALE, X / LENGTHSCALE).argsort()[:, :12]
    return vecchia.compute_marginals(DENSE_KERNEL, inducing, X, Y, 0.1 + NOISE, neighbors, X_new, new_neighbors)


@with_and_without_inducing
def test_marginals_and_their_gradients_match_the_dense_formula(inducing):
    posterior = make_vecchia(inducing).condition(X, Y, noise=NOISE)
    prediction = posterior.predict(X_NEW)
    assert_allclose([prediction.mean, prediction.variance], compute_dense_marginals(inducing, X_NEW), rtol=1e-8)
    gradient = jax.grad(lambda X: sum(jax.tree.leaves(posterior.predict(X))).sum())(gp.asarray(X_NEW))
    direction = np.random.default_rng(0).normal(size=X_NEW.shape)
    expected = finite_difference(lambda step: compute_dense_marginals(inducing, X_NEW + step * direction).sum())
    assert_allclose(np.vdot(gradient, direction), expected, rtol=1e-6)


@with_and_without_inducing
def test_posterior_with_all_neighbors_is_exact(inducing):
    model = make_vecchia(inducing, len(X))
    posterior = model.condition(X, Y, noise=NOISE)
    mean, covariance = dense.compute_predictive("exact", DENSE_KERNEL, None, X, Y, 0.1 + NOISE, X_NEW)
    assert_allclose(posterior.mean(X_NEW), mean)
    assert_allclose(posterior.covariance(X_NEW), covariance, atol=1e-12)
    expected = make_model("exact", KERNEL, None).leave_one_out(X, Y, noise=NOISE)
    assert_trees_allclose(model.leave_one_out(X, Y, noise=NOISE), expected)


def test_posterior_without_neighbors_is_fitc():
    model, fitc = make_vecchia(Z, 0), make_model("FITC", KERNEL, Z)
    _, covariance = dense.compute_predictive("FITC", DENSE_KERNEL, Z, X, Y, 0.1, X_NEW)
    assert_allclose(model.condition(X, Y).covariance(X_NEW), covariance, atol=1e-12)
    assert_trees_allclose(model.leave_one_out(X, Y), fitc.leave_one_out(X, Y))


@with_and_without_inducing
def test_covariance_is_positive_definite_with_the_marginal_variances(inducing):
    posterior, inputs = make_vecchia(inducing).condition(X, Y, noise=NOISE), np.linspace([-1, -1], [1, 1], 20)
    with device.override_policy(dataclasses.replace(device.CPU_POLICY, chunk_elements=1000)):
        covariance = np.asarray(posterior.covariance(inputs))
    assert_allclose(np.diag(covariance), posterior.predict(inputs).variance)
    assert np.linalg.eigvalsh(covariance).min() > 0
    _, exact = dense.compute_predictive("exact", DENSE_KERNEL, None, X, Y, 0.1 + NOISE, inputs)
    assert_allclose(covariance, exact, atol=0.01)
    assert_allclose(np.cov(np.asarray(posterior.sample(0, inputs, 20_000)).T), covariance, atol=0.03)


def test_leave_one_out_equals_masking_the_row_among_duplicates():
    model, inputs = make_vecchia(None), np.vstack([X[:38], X[:2]])
    prediction = model.leave_one_out(inputs, Y)
    for row in (0, 1, 38, 39):
        expected = model.condition(inputs, Y, mask=np.arange(len(X)) != row).predict_y(inputs[[row]])
        assert_trees_allclose(jax.tree.map(lambda moment, row=row: moment[row : row + 1], prediction), expected)


@pytest.mark.parametrize("split", [0, 25])
def test_update_equals_conditioning_on_all_rows(split):
    posterior = make_vecchia(Z).condition(X[:split], Y[:split], noise=NOISE[:split])
    prediction = posterior.update(X[split:], Y[split:], noise=NOISE[split:]).predict(X_NEW)
    assert_allclose([prediction.mean, prediction.variance], compute_dense_marginals(Z, X_NEW), rtol=1e-8)


def test_posterior_interpolates_duplicated_noiseless_rows():
    model = gp.VecchiaGP(gp.kernels.RBF(), likelihood=gp.likelihoods.Gaussian(1e-20), num_neighbors=3)
    prediction = model.condition(np.vstack([X[:20]] * 2), np.tile(Y[:20], 2)).predict(X[:6])
    assert_allclose(prediction.mean, Y[:6], atol=1e-5)
    assert (np.asarray(prediction.variance) > 0).all()


@with_and_without_inducing
def test_model_and_posterior_survive_saving(inducing, tmp_path):
    model = make_vecchia(inducing)
    posterior = model.condition(X, Y, noise=NOISE)
    gp.save(tmp_path / "vecchia.jaxgp", [model, posterior])
    loaded_model, loaded_posterior = gp.load(tmp_path / "vecchia.jaxgp")
    assert loaded_model == model
    assert_trees_allclose(loaded_posterior.predict(X_NEW), posterior.predict(X_NEW), rtol=0)
