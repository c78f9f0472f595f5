"""Training a `VariationalGP` with a Gaussian likelihood reaches the collapsed optimum."""

import jax
import numpy as np
from helpers import assert_allclose, assert_trees_allclose
from helpers.problems import make_regression
from helpers.variational import SPARSE_MODEL, X, Y

import jaxgp as gp


def test_from_sparse_preserves_objective_and_predictions():
    model = gp.VariationalGP.from_sparse(SPARSE_MODEL, X, Y)
    assert_allclose(model.objective(X, Y), SPARSE_MODEL.objective(X, Y))
    assert_trees_allclose(model.posterior().predict_y(X), SPARSE_MODEL.condition(X, Y).predict_y(X), atol=1e-9)


def test_fit_reaches_collapsed_optimum_in_few_steps():
    X, y = make_regression(n=200, d=1)
    Z = np.linspace(X.min(), X.max(), 6)
    collapsed = gp.fit(gp.freeze(gp.SparseGP(gp.kernels.RBF(), Z), lambda m: m.inducing), X, y)
    result = gp.fit(gp.freeze(gp.VariationalGP(gp.kernels.RBF(), Z), lambda m: m.inducing), X, y)
    assert result.status == gp.Status.CONVERGED and result.steps < 100
    assert np.all(np.diff(result.history) <= 0)
    assert_allclose(result.loss, collapsed.loss, rtol=0, atol=0.02)


def test_fit_of_q_reaches_collapsed_bound():
    model = gp.VariationalGP(
        SPARSE_MODEL.kernel,
        SPARSE_MODEL.inducing,
        likelihood=SPARSE_MODEL.likelihood,
        mean=SPARSE_MODEL.mean,
        jitter=1e-4,
    )
    result = gp.fit(gp.freeze(model, lambda m: (m.kernel, m.inducing, m.likelihood, m.mean)), X, Y)
    assert result.steps < 20
    assert_allclose(-result.loss, SPARSE_MODEL.objective(X, Y), rtol=1e-6, atol=1e-6)


def test_minimize_accepts_ensemble_with_scaled_loss():
    model = gp.VariationalGP.from_sparse(SPARSE_MODEL, X, -Y)
    model = gp.freeze(model, lambda m: (m.kernel, m.inducing, m.likelihood, m.mean))
    ensemble = jax.tree.map(lambda leaf: gp.asarray(np.stack([leaf, leaf])), model)
    result = gp.minimize(lambda models: -1e-4 * jax.vmap(lambda m: m.objective(X, Y))(models).mean(), ensemble)
    assert_allclose(-1e4 * result.loss, SPARSE_MODEL.objective(X, Y), rtol=1e-6, atol=1e-6)


def test_minibatch_fit_reaches_collapsed_optimum():
    X, y = make_regression(n=1000, d=1)
    order = X[:, 0].argsort()
    X, y = X[order] * 1e4, y[order] * 1e-3 + 5
    collapsed = gp.fit(gp.SparseGP.from_data(X, y, num_inducing=10), X, y)
    result = gp.fit(gp.VariationalGP.from_data(X, y, num_inducing=10), X, y, batch_size=100)
    assert result.status is gp.Status.CONVERGED
    assert 0 < -collapsed.loss - result.model.objective(X, y) - gp.log_prior(result.model) < 2
