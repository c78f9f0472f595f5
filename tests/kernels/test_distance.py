import jax
import numpy as np
import pytest
from helpers import assert_allclose, dense, finite_difference

import jaxgp as gp
from jaxgp import kernels
from jaxgp.kernels._distance import compute_squared_distances


def make_clusters(num_features, span):
    """12 clusters of 10 rows, with centers spread over `span`."""
    rng = np.random.default_rng(0)
    offsets = 0.5 * rng.standard_normal((120, num_features))
    X = np.repeat(rng.uniform(0, span, (12, num_features)), 10, axis=0) + offsets
    return X, np.sin(offsets).sum(1) + 0.1 * rng.standard_normal(120)


@pytest.mark.parametrize("num_features", [1, 20])
def test_squared_distances_are_zero_at_equal_rows(num_features):
    compute = jax.jit(compute_squared_distances)
    for span in (1, 10, 1e8):
        X = gp.asarray(make_clusters(num_features, span)[0])
        assert_allclose(np.diag(compute(X, X, gp.asarray(0.7))), np.zeros(120), rtol=0)


@pytest.mark.parametrize("num_features", [3, 20])
def test_squared_distances_under_vmap_match_dense_formula(num_features):
    X, _ = make_clusters(num_features, 1e4)
    lengthscales = np.array([0.7, 1e4])  # Only the first needs direct differences.
    r2 = ((X[:, None] - X) ** 2).sum(-1)
    weights = np.exp(-r2)

    def compute_loss(lengthscales):
        distances = jax.vmap(lambda lengthscale: compute_squared_distances(gp.asarray(X), gp.asarray(X), lengthscale))
        return (gp.asarray(weights)[None] * distances(lengthscales)).sum()

    gradient = jax.jit(jax.grad(compute_loss))(gp.asarray(lengthscales))
    assert_allclose(gradient, -2 * (weights * r2).sum() / lengthscales**3)


def test_squared_distances_gradient_memory_is_independent_of_column_count():
    A, B = gp.asarray(np.zeros((200, 50))), gp.asarray(np.zeros((300, 50)))
    gradient = jax.grad(lambda *arguments: (compute_squared_distances(*arguments) ** 2).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(A, B, A[0]).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 10 * (8 * 200 * 300)


@pytest.mark.parametrize("num_features", [1, 7])
def test_kernels_are_accurate_at_large_offsets(num_features):
    X = np.full((2, num_features), 10**13)
    X[1, 0] += 100
    assert_allclose(kernels.RBF(100)(X)[0, 1], np.exp(-0.5), rtol=1e-12)
    assert_allclose(kernels.Periodic(period=400)(X)[0, 1], np.exp(-1), rtol=1e-12)


def test_matern12_gradient_at_coinciding_inputs():
    x = np.array([0, 1, 3.3, 7.1, 9.7])
    gradient = jax.jit(jax.grad(lambda log_scale: kernels.Matern12(0.7 * jax.numpy.exp(log_scale))(x, x).sum()))
    r = np.abs(x[:, None] - x) / 0.7
    assert_allclose(gradient(gp.asarray(0.0)), (r * np.exp(-r)).sum(), rtol=1e-12)


def test_sparse_matern12_fit_on_replicates_reaches_stationary_point():
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 10, 50))[:, None]
    X = np.repeat(times, 8, axis=0)
    y = np.sin(X[:, 0]) + 0.2 * rng.standard_normal(400)
    model = gp.SparseGP(kernels.Matern12(0.7), gp.Parameter(times, frozen=True))
    fitted = gp.fit(model, X, y).model
    lengthscale, variance = float(fitted.kernel.lengthscale.value), float(fitted.kernel.variance.value)
    noise = float(fitted.likelihood.variance.value)

    def compute_bound(log_factor):
        kernel = dense.make_kernel("Matern12", lengthscale * np.exp(log_factor), variance)
        return dense.compute_objective("VFE", kernel, times, X, y, noise)

    assert compute_bound(0) > float(model.objective(X, y)) + 100
    assert abs(finite_difference(compute_bound, 1e-2)) < 0.05


@pytest.mark.parametrize("num_features", [1, 6])
def test_vfe_over_long_span_matches_dense_formula(num_features):
    X, y = make_clusters(num_features, 1e8)
    Z = X[::4]
    X, y = np.tile(X, (3, 1)), np.tile(y, 3)  # Enough rows for the formula to be selected at run time.

    def compute_expected(step):
        return dense.compute_objective("VFE", dense.make_kernel("Matern52", 0.7 + step), Z, X, y, 0.1)

    compute = jax.value_and_grad(lambda lengthscale: gp.objectives.vfe(kernels.Matern52(lengthscale), Z, X, y, 0.1))
    value, gradient = jax.jit(compute)(gp.asarray(0.7))
    assert_allclose(value, compute_expected(0))
    assert_allclose(gradient, finite_difference(compute_expected, 1e-3), rtol=1e-6)
