import jax
import numpy as np
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression

import jaxgp as gp

X, y = make_regression(n=12, d=3)


def test_built_in_means_match_formulas():
    weights = np.array([0.7, 1.5, 3.0])
    assert_allclose(gp.means.Zero()(X), np.zeros(12), rtol=0)
    assert_allclose(gp.means.Constant(0.1)(X), np.full(12, 0.1), rtol=0)
    assert_allclose(gp.means.Linear(weights, 2)(X), X @ weights + 2)


def test_function_mean_is_subtracted_from_targets():
    model = gp.ExactGP(gp.kernels.RBF(), mean=lambda x: x[0] ** 2)
    assert_allclose(model.objective(X, y), gp.ExactGP(gp.kernels.RBF()).objective(X, y - X[:, 0] ** 2))


def test_means_add_with_means_and_functions():
    mean = (lambda x: x[0] ** 2) + gp.means.Constant(0.5) + (gp.means.Linear(np.ones(3)) + (lambda x: x[1]))
    assert len(mean.parts) == 4
    assert_allclose(mean(X), X[:, 0] ** 2 + 0.5 + X.sum(1) + X[:, 1])


def test_means_give_one_column_per_target():
    weights, bias = np.arange(6.0).reshape(3, 2), np.array([1.0, -2.0])
    with jax.numpy_rank_promotion("raise"):
        assert_allclose(gp.means.Constant(bias)(X), np.tile(bias, (12, 1)))
        assert_allclose(gp.means.Linear(weights, bias)(X), X @ weights + bias)
        assert_allclose(gp.means.Linear(weights[:, 0], bias)(X[:2]), X[:2] @ weights[:, :1] + bias)
        assert_allclose((gp.means.Linear(np.ones(3)) + (lambda x: x[:2]))(X), X.sum(1, keepdims=True) + X[:, :2])


def test_means_reject_invalid_terms():
    with pytest.raises(ValueError, match=r"different numbers of targets: \[2, 3\]"):
        (gp.means.Constant([1, 2]) + (lambda x: x))(X)
    with pytest.raises(ValueError, match=r"got shape \(3, 1\)"):
        gp.means.Function(lambda x: x[:, None])(X)
    with pytest.raises(TypeError, match=r"gp\.means\.Constant\(1\.0\), or a function, not 2"):
        gp.means.Zero() + 2
