"""Identities and inequalities that theory guarantees, and a published experiment."""

import numpy as np
import pytest
from helpers import assert_allclose, dense
from helpers.problems import APPROXIMATIONS, make_model, make_regression

import jaxgp as gp

KERNEL = gp.kernels.RBF([0.9, 1.2], 1.4)
SEEDS = range(5)


@pytest.mark.parametrize("name", APPROXIMATIONS)
def test_sparse_model_equals_exact_when_z_equals_x(name):
    X, y = make_regression(n=40)
    X_new = make_regression(n=16, seed=1)[0]
    sparse, exact = make_model(name, KERNEL, X, jitter=1e-12), make_model("exact", KERNEL, None)
    assert_allclose(sparse.objective(X, y), exact.objective(X, y), rtol=1e-7)
    actual, expected = (model.condition(X, y).predict(X_new) for model in (sparse, exact))
    assert_allclose(actual.mean, expected.mean, rtol=1e-7, atol=1e-7)
    if name != "SoR":
        assert_allclose(actual.variance, expected.variance, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("seed", SEEDS)
def test_nystrom_is_bounded_by_kernel_and_monotonic_in_z(seed):
    X, Z = make_regression(n=25, seed=seed)[0], make_regression(n=9, seed=seed + 50)[0]
    smaller, larger = (np.asarray(gp.SparseGP(KERNEL, Z[:m]).nystrom(X, X)) for m in (8, 9))
    assert_allclose(
        larger, dense.compute_nystrom(dense.make_kernel("RBF", np.array([0.9, 1.2]), 1.4), Z, X, X), atol=1e-9
    )
    for difference in (smaller, larger - smaller, np.asarray(KERNEL(X)) - larger):
        assert np.linalg.eigvalsh(difference).min() > -1e-12


@pytest.mark.parametrize("seed", SEEDS)
def test_bounds_are_ordered(seed):
    (X, y), Z = make_regression(seed=seed), make_regression(n=9, seed=seed + 50)[0]
    noise = np.random.default_rng(seed).uniform(0, 0.2, len(y))
    vfe_subset, vfe = (gp.objectives.vfe(KERNEL, Z[:m], X, y, 0.1, noise=noise) for m in (8, 9))
    tight = gp.objectives.tight_vfe(KERNEL, Z, X, y, 0.1, noise=noise)
    bounds = make_model("FITC", KERNEL, Z).bounds(X, y, noise=noise)
    assert vfe_subset <= vfe <= tight <= gp.objectives.exact(KERNEL, X, y, 0.1, noise=noise) <= bounds.upper
    assert_allclose(bounds.lower, vfe)


def test_upper_bound_matches_titsias_formula():
    (X, y), Z = make_regression(), make_regression(n=12, seed=5)[0]
    Q, eye = dense.compute_nystrom(dense.make_kernel(), Z, X, X), np.eye(len(X))
    trace = len(X) - np.trace(Q)
    upper = -0.5 * (np.linalg.slogdet(2 * np.pi * (Q + 0.1 * eye))[1] + y @ np.linalg.solve(Q + (0.1 + trace) * eye, y))
    assert_allclose(make_model("VFE", gp.kernels.RBF(), Z).bounds(X, y)[1:], [upper, trace], atol=1e-9)


def test_power_ep_interpolates_between_vfe_and_fitc():
    X, y = make_regression()
    arguments = KERNEL, X[:8], X, y, 0.1
    assert_allclose(gp.objectives.power_ep(*arguments, 1), gp.objectives.fitc(*arguments), rtol=1e-12)
    assert_allclose(gp.objectives.power_ep(*arguments, 1e-9), gp.objectives.vfe(*arguments), rtol=1e-7)


class TestPublishedExperiment:
    rng = np.random.default_rng(42)
    X = rng.uniform(-10, 10, (5000, 1))
    X_new = np.linspace(-10, 10, 500)
    kernel = gp.kernels.RBF(0.7, 1.0)

    @staticmethod
    def compute_latent(x):
        return np.sin(x) + 0.5 * np.sin(3 * x) + 0.1 * x

    y = compute_latent(X[:, 0]) + 0.2 * rng.standard_normal(5000)

    def make_posterior(self, name, Z, **options):
        return make_model(name, self.kernel, Z, 0.04, **options).condition(self.X, self.y)

    def test_exact_rmse_matches_and_kmeans_reproduces_exact_mean(self):
        exact = self.make_posterior("exact", None).mean(self.X_new)
        assert_allclose(gp.metrics.rmse(exact, self.compute_latent(self.X_new)), 0.01765, rtol=5e-6, atol=5e-6)
        sparse = self.make_posterior("SoR", gp.inducing.kmeans(self.X, 100), jitter=1e-10).mean(self.X_new)
        assert gp.metrics.rmse(sparse, exact) < 1e-6

    def test_grid_rmse_matches(self):
        mean = self.make_posterior("SoR", gp.inducing.grid(self.X, 25)).mean(self.X_new)
        assert_allclose(gp.metrics.rmse(mean, self.compute_latent(self.X_new)), 0.03633, rtol=5e-6, atol=5e-6)

    @pytest.mark.parametrize(("name", "expected_std"), [("SoR", 0), ("DTC", 1), ("FITC", 1), ("VFE", 1)])
    def test_std_far_from_inducing_points_matches(self, name, expected_std):
        X_far = self.X_new[self.X_new > 2]
        std = self.make_posterior(name, np.linspace(-10, -3, 15)).predict(X_far).std
        assert_allclose(std, np.full(len(X_far), expected_std), rtol=1e-8, atol=1e-8)
