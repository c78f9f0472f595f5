"""Blocked triangular products and diagonals, against NumPy."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose

import jaxgp as gp
from jaxgp import _linalg as linalg
from jaxgp._utils.device import CPU_POLICY, override_policy

pytestmark = pytest.mark.platform


@jax.jit
def compute_products(lower, B, weighted_B):
    return {
        "lower": linalg.matmul_lower(lower, B),
        "upper": linalg.matmul_upper(lower.T, B),
        "squared norms": linalg.compute_squared_norms(lower, B),
        "symmetric": linalg.assemble_symmetric(linalg.compute_lower_blocks(B, weighted_B)),
        "symmetrized": linalg.symmetrize_lower(lower),
        "inverse": linalg.compute_inverse(lower),
        "log determinant": linalg.compute_log_determinant(lower),
    }


@pytest.mark.parametrize(("size", "expected"), [(1, 1), (191, 1), (192, 2), (767, 2), (768, 3), (1025, 4), (5000, 4)])
def test_row_blocks_partition_rows(size, expected):
    with override_policy(CPU_POLICY):
        blocks = linalg.get_row_blocks(size)
    assert len(blocks) == expected
    assert [row for start, stop in blocks for row in range(start, stop)] == list(range(size))


@pytest.mark.parametrize("size", [1, 257, 769, 1025])
def test_triangular_products_match_numpy(policy, size):
    rng = np.random.default_rng(size)
    lower = np.tril(rng.standard_normal((size, size))) / size + 2 * np.eye(size)
    B, weights = rng.standard_normal((size, 5)), rng.uniform(size=5)
    expected = {
        "lower": lower @ B,
        "upper": lower.T @ B,
        "squared norms": ((lower @ B) ** 2).sum(0),
        "symmetric": B * weights @ B.T,
        "symmetrized": lower + np.tril(lower, -1).T,
        "inverse": lower.T @ lower,
        "log determinant": -np.linalg.slogdet(lower.T @ lower)[1],
    }
    assert_trees_allclose(compute_products(*map(gp.asarray, (lower, B, B * weights))), expected, atol=1e-13)


def test_diagonal_operations_and_gradient_match_numpy():
    batch = np.random.default_rng(0).standard_normal((2, 3, 3))
    matrices = gp.asarray(batch)
    assert_allclose(jax.jit(linalg.get_diagonal)(matrices), np.einsum("bii->bi", batch))
    gradient = jax.jit(jax.grad(lambda matrices: (linalg.get_diagonal(matrices) ** 2).sum()))(matrices)
    assert_allclose(gradient, 2 * batch * np.eye(3))
    total = jax.jit(lambda matrices: linalg.add_diagonal(matrices[0], matrices[1, 0]))(matrices)
    assert_allclose(total, batch[0] + np.diag(batch[1, 0]))
