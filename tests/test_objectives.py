"""The pure objective functions, against dense formulas."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose, dense, finite_difference
from helpers.problems import make_regression

import jaxgp as gp

X, Y = make_regression(n=45)
INDUCING_POINTS = np.random.default_rng(1).uniform(-3, 3, (9, 2))


def test_objectives_match_dense_formulas():
    arguments = gp.kernels.RBF(), INDUCING_POINTS, X, Y, 0.1
    functions = {"DTC": "nystrom", "FITC": "fitc", "VFE": "vfe", "TightVFE": "tight_vfe", "PowerEP": "power_ep"}
    for name, function in functions.items():
        value = getattr(gp.objectives, function)(
            *arguments, **({"alpha": dense.POWER_EP_ALPHA} if name == "PowerEP" else {})
        )
        assert_allclose(value, dense.compute_objective(name, dense.make_kernel(), *arguments[1:]))
    assert_allclose(
        gp.objectives.exact(gp.kernels.RBF(), X, Y, 0.1),
        dense.compute_objective("exact", dense.make_kernel(), None, X, Y, 0.1),
    )


@pytest.mark.parametrize("n", [1, 126, 127, 1537])
def test_exact_matches_dense_formula_at_each_size(n):
    X, y = make_regression(n=n)
    expected = dense.compute_objective("exact", dense.make_kernel(), None, X, y, 0.1)
    assert_allclose(gp.objectives.exact(gp.kernels.RBF(), X, y, 0.1), expected)


def test_exact_uses_same_jitter_with_and_without_gradient():
    def objective(y):
        return gp.objectives.exact(gp.kernels.RBF(), np.repeat(X[:4], 5, 0), y, 1e-30)

    y = gp.asarray(np.repeat(Y[:4], 5))
    # A different jitter changes the value by about 10%.
    assert_allclose(objective(y), jax.value_and_grad(objective)(y)[0], rtol=1e-4)


@pytest.mark.parametrize("function", [gp.objectives.vfe, gp.objectives.fitc])
def test_objectives_are_independent_of_chunk_size(function):
    def compute_value_and_gradient(chunk_size):
        return jax.value_and_grad(lambda Z: function(gp.kernels.RBF(), Z, X, Y, 0.1, chunk_size=chunk_size))(Z)

    Z = gp.asarray(INDUCING_POINTS)
    expected = compute_value_and_gradient(1000)
    for chunk_size in (1, 44):
        assert_trees_allclose(compute_value_and_gradient(chunk_size), expected, rtol=1e-11, atol=1e-11)


def compute_cholesky(K):
    L = np.zeros_like(K)
    for j in range(len(K)):
        column = K[j:, j] - L[j:, :j] @ L[j, :j]
        L[j:, j] = column / np.sqrt(column[0])
    return L


def solve_lower(L, B):
    B = B.copy()
    for j in range(len(L)):
        B[j] = (B[j] - L[j, :j] @ B[:j]) / L[j, j]
    return B


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
@pytest.mark.parametrize("noise", [0.04, 1e-6])
def test_vfe_gradient_is_accurate_with_ill_conditioned_kuu(noise):
    """The reference is a complex-step derivative in extended precision, because float64 solves have 1% error."""
    X, y = make_regression(n=500, d=1, noise=noise**0.5)
    Z = np.sort(np.random.default_rng(3).uniform(-3, 3, (80, 1)), 0)
    direction = np.random.default_rng(0).standard_normal(Z.shape)

    def compute_reference(Z, lengthscale):
        Kuu, Kuf = (np.exp(-0.5 * ((Z - B.T) / lengthscale) ** 2) for B in (Z, X))
        A = solve_lower(compute_cholesky(Kuu + 1e-8 * np.eye(80)), Kuf)
        L = compute_cholesky(np.eye(80) + A @ A.T / noise)
        c = solve_lower(L, A @ y) / noise
        remaining_terms = len(y) * np.log(2 * np.pi * noise) + (y @ y + len(y) - (A * A).sum()) / noise
        return 0.5 * (c @ c - remaining_terms) - np.log(np.diag(L)).sum()

    def compute_chunked(Z, lengthscale):
        return gp.objectives.vfe(gp.kernels.RBF(lengthscale), Z, X, y, noise)

    value, (grad_Z, grad_lengthscale) = jax.value_and_grad(compute_chunked, (0, 1))(gp.asarray(Z), gp.asarray(0.3))
    Z_extended = Z.astype(np.clongdouble)
    assert_allclose(value, compute_reference(Z_extended, 0.3).real, rtol=1e-7)
    assert_allclose(grad_lengthscale, compute_reference(Z_extended, 0.3 + 1e-30j).imag / 1e-30, rtol=1e-6, atol=1e-6)
    assert_allclose(
        (np.asarray(grad_Z) * direction).sum(),
        compute_reference(Z_extended + 1e-30j * direction, 0.3).imag / 1e-30,
        rtol=1e-4,
        atol=1e-4,
    )


def test_power_ep_alpha_gradient_matches_finite_difference():
    def objective(alpha):
        return gp.objectives.power_ep(gp.kernels.RBF(), INDUCING_POINTS, X, Y, 0.1, alpha, chunk_size=16)

    assert_allclose(
        jax.grad(objective)(gp.asarray(0.4)),
        finite_difference(lambda t: float(objective(0.4 + t))),
        rtol=1e-7,
        atol=1e-7,
    )


def test_vfe_interprets_noise_as_variance():
    assert_allclose(gp.objectives.vfe(gp.kernels.RBF(), [0], [0], [1], 9), -2.12023, rtol=1e-5, atol=1e-5)


def test_vfe_is_zero_when_all_rows_are_masked():
    assert_allclose(
        gp.objectives.vfe(gp.kernels.RBF(), X[:5], X * np.nan, Y, 0.1, mask=np.zeros(len(X), bool)), 0, atol=1e-9
    )
