"""Each Cholesky route and the jitter's growth, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
import scipy.linalg
from helpers import assert_allclose, finite_difference

import jaxgp as gp
from jaxgp import _linalg as linalg
from jaxgp._utils.device import ACCELERATOR_POLICY, CPU_POLICY, override_policy

pytestmark = pytest.mark.platform

compute_inverse_cholesky = jax.jit(linalg.compute_inverse_cholesky, static_argnames="backward_stable")
factorize = jax.jit(linalg.factorize)
# Sizes on both sides of one block, two blocks, the direct inverse and the blocked route.
ROUTES = [
    *(pytest.param(CPU_POLICY, size, id=f"CPU-{size}") for size in (1, 31, 32, 62, 63, 1536, 1537)),
    *(pytest.param(ACCELERATOR_POLICY, size, id=f"accelerator-{size}") for size in (1, 512, 513)),
]


def make_covariance(size, seed=0):
    factor = np.random.default_rng(seed).standard_normal((size, 20))
    return factor @ factor.T / 20 + np.eye(size)


def make_indefinite(size, deficit):
    """A matrix with a unit diagonal, whose smallest eigenvalue is `-deficit`."""
    K = np.eye(size)
    K[0, 1] = K[1, 0] = 1 + deficit
    return K


def invert_cholesky(K):
    return scipy.linalg.solve_triangular(np.linalg.cholesky(K), np.eye(len(K)), lower=True)


@pytest.mark.parametrize(("route_policy", "size"), ROUTES)
def test_inverse_cholesky_matches_scipy_and_flags_indefinite_matrix(route_policy, size):
    K = make_covariance(size)
    with override_policy(route_policy):
        actual = np.asarray(compute_inverse_cholesky(gp.asarray(K)))
        assert_allclose(actual, invert_cholesky(K), atol=1e-13)
        assert not np.triu(actual, 1).any()
        for index in {0, size // 2, size - 1}:
            indefinite = K.copy()
            indefinite[index, index] = -1
            assert np.isnan(np.asarray(compute_inverse_cholesky(gp.asarray(indefinite)))[-1, -1])


@pytest.mark.parametrize("backward_stable", [False, True])
def test_inverse_cholesky_whitens_ill_conditioned_matrix(policy, backward_stable):
    x = np.linspace(0, 3, 63)
    K = np.exp(-0.5 * (x[:, None] - x) ** 2) + 1e-8 * np.eye(63)
    inverse = np.asarray(compute_inverse_cholesky(gp.asarray(K), backward_stable=backward_stable))
    assert_allclose(inverse @ K @ inverse.T, np.eye(63), rtol=0, atol=np.finfo(float).eps * np.linalg.cond(K))


@pytest.mark.parametrize(
    ("deficit", "initial", "expected"),
    [(-0.5, 0, 0), (-0.5, 1e-8, 1e-8), (5e-13, 0, 1e-12), (3e-7, 0, 1e-6), (3e-7, 2e-8, 2e-6), (5e-4, 1e-8, 1e-3)],
)
def test_factorize_grows_jitter_tenfold_until_success(policy, deficit, initial, expected):
    K = 1e6 * make_indefinite(40, deficit)  # The jitter is relative to the diagonal.
    inverse, jitter = factorize(gp.asarray(K), gp.asarray(np.float64(initial)))
    assert_allclose(jitter, expected)
    assert_allclose(np.linalg.inv(inverse), np.linalg.cholesky(K + 1e6 * expected * np.eye(40)), atol=1e-6)


@pytest.mark.parametrize("deficit", [2e-3, np.nan])
def test_factorize_returns_nan_beyond_maximum_jitter(policy, deficit):
    inverse, _ = factorize(gp.asarray(make_indefinite(40, deficit)), gp.asarray(np.float64(0)))
    assert np.isnan(np.asarray(inverse)[-1, -1])


def test_factorize_grows_jitter_for_each_batch_member(policy):
    batch = np.stack([make_indefinite(40, deficit) for deficit in (-0.5, 3e-7, 3e-5)])
    inverses, jitters = jax.jit(jax.vmap(linalg.factorize))(gp.asarray(batch))
    assert_allclose(jitters, [0, 1e-6, 1e-4])
    expected = [invert_cholesky(K + jitter * np.eye(40)) for K, jitter in zip(batch, [0, 1e-6, 1e-4], strict=True)]
    assert_allclose(inverses, expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda K: linalg.factorize(K, 1e-4)[0], lambda K: invert_cholesky(K + 1e-4 * np.diag(np.diag(K)))),
        (linalg.factorize_without_jitter, invert_cholesky),
        (lambda K: linalg.compute_jittered_cholesky(K, K[0] * 0, K[0, 0] * 0), np.linalg.cholesky),
    ],
    ids=["factorize", "factorize_without_jitter", "compute_jittered_cholesky"],
)
def test_factorization_tangent_matches_finite_difference(function, reference):
    K, direction = make_covariance(40), make_covariance(40, seed=1)
    value, tangent = jax.jit(lambda K, dK: jax.jvp(function, (K,), (dK,)))(gp.asarray(K), gp.asarray(direction))
    assert_allclose(value, reference(K), atol=1e-13)
    assert_allclose(tangent, finite_difference(lambda t: reference(K + t * direction)), rtol=1e-6, atol=1e-8)
