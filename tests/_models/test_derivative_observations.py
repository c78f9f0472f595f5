"""Observed and predicted derivatives, against the closed-form derivatives of the RBF kernel."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, finite_difference
from helpers.problems import make_regression
from scipy.stats import multivariate_normal

import jaxgp as gp

X, Y = make_regression(n=9)
GRADIENTS, X_NEW, Z = np.cos(X), make_regression(n=4, seed=1)[0], X[:5] + 0.1
LENGTHSCALE, NOISES, MEAN_WEIGHTS = np.array([1.2, 0.9]), np.array([0.1, 0.02, 0.05]), np.array([0.3, -0.2])
MASK = np.random.default_rng(0).uniform(size=(9, 3)) < 0.7


def compute_joint_covariance(A, B):
    """The covariance of (f, ∂₁f, ∂₂f) at each row of `A` and of `B`."""
    scaled = (A[:, None] - B) / LENGTHSCALE**2
    k, blocks = np.exp(-0.5 * (scaled * (A[:, None] - B)).sum(-1)), np.ones((len(A), len(B), 3, 3))
    blocks[..., 0, 1:], blocks[..., 1:, 0] = scaled, -scaled
    blocks[..., 1:, 1:] = np.diag(LENGTHSCALE**-2) - scaled[..., None] * scaled[..., None, :]
    return (k[..., None, None] * blocks).transpose(0, 2, 1, 3).reshape(3 * len(A), 3 * len(B))


def compute_joint_mean(A):
    return np.column_stack([A @ MEAN_WEIGHTS, np.tile(MEAN_WEIGHTS, (len(A), 1))]).ravel()


def build_model(name, kernel=None):
    likelihood = gp.likelihoods.Gaussian(NOISES[0], gradient_variance=NOISES[1:])
    components = {"likelihood": likelihood, "mean": gp.means.Linear(MEAN_WEIGHTS)}
    kernel = gp.kernels.RBF(LENGTHSCALE) if kernel is None else kernel
    return gp.ExactGP(kernel, **components) if name == "exact" else gp.SparseGP(kernel, Z, jitter=0, **components)


@pytest.mark.parametrize("name", ["exact", "VFE"])
def test_derivative_observations_match_dense_formulas(name):
    rows, noise = MASK.ravel(), np.tile(NOISES, 9)[MASK.ravel()]
    K, K_new = compute_joint_covariance(X, X)[rows][:, rows], compute_joint_covariance(X_NEW, X)[:, rows]
    penalty = 0
    if name == "VFE":
        weights = np.linalg.solve(compute_joint_covariance(Z, Z)[::3, ::3], compute_joint_covariance(Z, X)[::3, rows])
        Q, K_new = (compute_joint_covariance(A, Z)[:, ::3] @ weights for A in (X, X_NEW))
        K, penalty = Q[rows], (np.diag(K - Q[rows]) / (2 * noise)).sum()
    covariance, residual = K + np.diag(noise), (np.column_stack([Y, GRADIENTS]).ravel() - compute_joint_mean(X))[rows]
    y, gradients, model = np.where(MASK[:, 0], Y, np.nan), np.where(MASK[:, 1:], GRADIENTS, np.nan), build_model(name)
    expected = multivariate_normal(cov=covariance).logpdf(residual) - penalty
    assert_allclose(model.objective(X, y, gradients=gradients, mask=MASK), expected)

    posterior = model.condition(X[:4], y[:4], gradients=gradients[:4], mask=MASK[:4])
    posterior = posterior.update(X[4:], y[4:], gradients=gradients[4:], mask=MASK[4:])
    mean = (compute_joint_mean(X_NEW) + K_new @ np.linalg.solve(covariance, residual)).reshape(4, 3)
    variance = np.diag(compute_joint_covariance(X_NEW, X_NEW) - K_new @ np.linalg.solve(covariance, K_new.T))
    value, gradient = posterior.predict(X_NEW), posterior.predict_gradient(X_NEW)
    assert_allclose(np.column_stack([value.mean, gradient.mean]), mean, rtol=1e-7)
    assert_allclose(np.column_stack([value.variance, gradient.variance]).ravel(), variance, rtol=1e-7)
    samples = np.asarray(posterior.sample_functions(0, 2000, num_waves=64)(X_NEW))
    assert np.abs((samples.mean(0) - mean[:, 0]) / samples.std(0)).max() < 0.1
    assert_allclose(samples.var(0), variance[::3], rtol=0.2)


def test_gradient_of_matern_objective_matches_finite_differences():
    def compute_objective(lengthscale):
        return build_model("exact", gp.kernels.Matern52(lengthscale)).objective(X, Y, gradients=GRADIENTS)

    compiled = jax.jit(jax.value_and_grad(compute_objective))
    expected = finite_difference(lambda step: compiled(gp.asarray(1.3 + step))[0])
    assert_allclose(compiled(gp.asarray(1.3))[1], expected, rtol=1e-6)


def test_derivatives_lower_the_error_at_equal_row_count():
    (X, y), (X_test, f) = make_regression(n=15, noise=0.01), make_regression(n=200, seed=1, noise=0)
    X, X_test, gradients = 1e6 * X, 1e6 * X_test, 1e-6 * np.cos(X)
    errors = [
        gp.metrics.rmse(gp.fit(gp.ExactGP.from_data(X, y, **rows), X, y, **rows).posterior.mean(X_test), f)
        for rows in ({}, {"gradients": gradients})
    ]
    assert errors[1] < 0.75 * errors[0]


def test_kernel_without_derivatives_is_refused():
    with pytest.raises(ValueError, match="twice-differentiable kernel, which Matern12 is not"):
        build_model("exact", gp.kernels.RBF() + gp.kernels.Matern12()).objective(X, Y, gradients=GRADIENTS)


def test_fit_with_an_unobserved_partial_derivative_converges():
    rows = {"gradients": GRADIENTS * [1, np.nan], "mask": np.tile([True, True, False], (len(X), 1))}
    result = gp.fit(gp.ExactGP.from_data(X, Y, **rows), X, Y, **rows)
    assert result.status is gp.Status.CONVERGED
    assert_allclose(result.posterior.predict_gradient(X).mean[:, 0], GRADIENTS[:, 0], rtol=0, atol=0.2)
