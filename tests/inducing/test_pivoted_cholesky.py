"""Greedy and randomized pivoted Cholesky initializers."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, dense
from helpers.problems import make_regression

import jaxgp as gp
from jaxgp import inducing

X = make_regression(n=60)[0] * [1, 1000]
KERNEL, DENSE_KERNEL = gp.kernels.RBF([1, 1000]), dense.make_kernel("RBF", np.array([1, 1000]))


def compute_conditional_variance(Z):
    return 1 - np.diag(dense.compute_nystrom(DENSE_KERNEL, Z, X, X, 1e-12))


def test_greedy_variance_selects_largest_conditional_variance():
    Z = np.asarray(inducing.greedy_variance(X, 10, KERNEL))
    for size in range(1, 10):
        assert_allclose(
            compute_conditional_variance(Z[:size])[np.all(Z[size] == X, 1)],
            [compute_conditional_variance(Z[:size]).max()],
            atol=1e-9,
        )


def test_greedy_variance_matches_dense_across_factor_blocks():
    points = np.random.default_rng(0).standard_normal((300, 4))
    selected = np.asarray(inducing.greedy_variance(points, 260, gp.kernels.Matern32()))
    residual = dense.make_kernel("Matern32")(points, points)
    for index in (np.all(points == row, 1).argmax() for row in selected):
        assert_allclose(residual[index, index], residual.diagonal().max(), rtol=1e-7, atol=1e-7)
        residual -= np.outer(residual[index], residual[index]) / residual[index, index]


def test_pivoted_cholesky_samples_proportionally_to_conditional_variance():
    x, keys = np.array([[0.0], [0.5], [3.0]]), jax.random.split(jax.random.key(0), 6000)
    Z = np.asarray(jax.vmap(lambda key: inducing.pivoted_cholesky(x, 2, gp.kernels.RBF(), key=key))(keys))[..., 0]
    residual = 1 - dense.make_kernel()(x, x) ** 2
    frequencies = [[np.mean((Z[:, 0] == a) & (Z[:, 1] == b)) for b in x[:, 0]] for a in x[:, 0]]
    assert_allclose(frequencies, residual / residual.sum(1, keepdims=True) / 3, rtol=0, atol=0.02)


@pytest.mark.parametrize("valid_row_count", [50, 20_000])
def test_greedy_variance_subsample_ignores_masked_rows(valid_row_count):
    rng = np.random.default_rng(0)
    points, mask = rng.standard_normal((30_000, 1)), rng.permutation(30_000) < valid_row_count
    kernel = gp.kernels.RBF()
    masked = inducing.greedy_variance(np.where(mask[:, None], points, np.nan), 5, kernel, mask=mask)
    assert_allclose(masked, inducing.greedy_variance(points[mask], 5, kernel), atol=1e-9)
