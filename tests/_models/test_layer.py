"""`VariationalLayer` against dense formulas."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, dense, finite_difference
from scipy import stats

import jaxgp as gp

RNG = np.random.default_rng(0)
X, Z = RNG.standard_normal((16, 2)), 2 * RNG.standard_normal((4, 2))
Q_MEAN, Q_FACTOR = RNG.standard_normal((2, 4)), np.eye(4) + 0.3 * RNG.standard_normal((2, 4, 4))
Q_COVARIANCE = np.tril(Q_FACTOR).mT @ np.tril(Q_FACTOR)


def make_layer():
    layer = gp.VariationalLayer(gp.kernels.RBF(1.5), Z, 2, mean=lambda x: x, jitter=0)
    return eqx.tree_at(lambda layer: jax.tree.leaves(layer.q), layer, [gp.asarray(Q_MEAN), gp.asarray(Q_FACTOR)])


def compute_dense_marginals(X):
    kernel = dense.make_kernel("RBF", 1.5)
    A = np.linalg.solve(np.linalg.cholesky(kernel(Z, Z)), kernel(Z, X))
    return X + (Q_MEAN @ A).T, 1 + np.einsum("in,kij,jn->nk", A, Q_COVARIANCE - np.eye(4), A)


@pytest.fixture(scope="module")
def layer():
    return make_layer()


def test_predict_matches_dense_marginals_with_identity_mean(layer):
    prediction, (mean, variance) = layer.predict(X), compute_dense_marginals(X)
    assert_allclose(prediction.mean, mean)
    assert_allclose(prediction.variance, variance)


def test_kl_divergence_matches_entropy_identity(layer):
    cross_entropy = 0.5 * (8 * np.log(2 * np.pi) + (Q_MEAN**2).sum() + np.einsum("kii", Q_COVARIANCE).sum())
    entropy = sum(stats.multivariate_normal(cov=covariance).entropy() for covariance in Q_COVARIANCE)
    assert_allclose(layer.compute_kl_divergence(), cross_entropy - entropy)


def test_sample_draws_independent_marginals(layer):
    mean, variance = compute_dense_marginals(X)
    residuals = np.stack([(np.asarray(layer.sample(seed, X)) - mean) / np.sqrt(variance) for seed in range(200)])
    assert stats.kstest(residuals.ravel(), "norm").pvalue > 0.01
    assert_allclose(np.cov(residuals.reshape(200, -1).T), np.eye(32), atol=0.35)


def test_sample_is_differentiable_in_inputs(layer):
    mean, variance = compute_dense_marginals(X)
    normals, direction = (np.asarray(layer.sample(0, X)) - mean) / np.sqrt(variance), np.cos(X)

    def compute_dense_sum(t):
        mean, variance = compute_dense_marginals(X + t * direction)
        return (mean + np.sqrt(variance) * normals).sum()

    gradient = jax.jit(jax.grad(lambda X: layer.sample(0, X).sum()))(gp.asarray(X))
    assert_allclose((np.asarray(gradient) * direction).sum(), finite_difference(compute_dense_sum), rtol=1e-6)


def test_sample_has_finite_gradient_at_zero_variance():
    layer = gp.VariationalLayer(gp.kernels.Linear(), [1.0])
    sample, gradient = jax.jit(jax.value_and_grad(lambda X: layer.sample(0, X).sum()))(jnp.zeros(1))
    assert sample == 0 and sample.dtype == np.float32 and np.isfinite(gradient).all()


def test_variational_gp_objective_is_the_bound_of_its_layer(layer):
    likelihood, y = gp.likelihoods.Gaussian(0.3), X[:, 0]
    model = gp.VariationalGP(layer.kernel, Z, likelihood=likelihood)
    model = eqx.tree_at(lambda model: model.q, model, jax.tree.map(lambda leaf: leaf[:1], layer.q))
    mean, variance = map(np.asarray, jax.tree.leaves(model.layer.predict(X)))
    expected = (stats.norm.logpdf(y, mean, 0.3**0.5) - variance / 0.6).sum() - float(
        model.layer.compute_kl_divergence()
    )
    assert_allclose(model.objective(X, y), expected)


def test_layer_rejects_inconsistent_arguments(layer):
    with pytest.raises(ValueError, match="3 latent functions, but 2 kernels"):
        gp.VariationalLayer([gp.kernels.RBF()] * 2, Z, 3)
    with pytest.raises(ValueError, match="num_latent must be a Python integer of at least 1, not 0"):
        gp.VariationalLayer(gp.kernels.RBF(), Z, 0)
    with pytest.raises(ValueError, match=r"X has shape \(16, 1\), but \(n, 2\) is expected"):
        layer.predict(X[:, :1])
    with pytest.raises(ValueError, match=r"mean returns shape \(2,\) for a row, but its kernel has num_latent=1"):
        gp.VariationalLayer(gp.kernels.RBF(), Z, mean=lambda x: x).predict(X)
