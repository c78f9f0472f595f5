import jax
import numpy as np
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression

import jaxgp as gp
from jaxgp import kernels


def test_stationary_diagonal_is_covariance_at_zero():
    class ScaledCauchy(kernels.Stationary):
        def covariance(self, r2):
            return 2 * self.variance.value / (1 + r2)

    assert_allclose(ScaledCauchy(variance=3.0)([0.0, 0.0]), np.full((2, 2), 6))


def test_stationary_metric_is_euclidean():
    assert_allclose(kernels.Matern52()([[1, 1]], [[2, 2]]), [[0.31728336]], rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("kernel", "expected"), [(kernels.RBF(), -1), (kernels.Matern32(), -3), (kernels.Matern52(), -5 / 3)]
)
@pytest.mark.parametrize(("num_rows", "num_features"), [(1, 1), (1, 7), (2000, 7)])
def test_stationary_hessian_at_zero_distance(kernel, expected, num_rows, num_features):
    hessian = jax.jit(jax.hessian(lambda x: kernel(x[None], np.zeros((num_rows, num_features)))[0, 0]))
    assert_allclose(hessian(gp.asarray(np.zeros(num_features))), expected * np.eye(num_features))


def test_matern52_fourth_derivative_at_zero_distance():
    def compute_covariance(x):
        return kernels.Matern52()(x[None], [0.0])[0, 0]

    assert_allclose(jax.jit(jax.hessian(jax.hessian(compute_covariance)))(gp.asarray(0.0)), 25)


@pytest.mark.parametrize("num_features", [1, 2])
def test_stationary_rejects_wrong_number_of_lengthscales(num_features):
    kernel = kernels.RBF([0.7, 1.5, 3.0])
    for call in (kernel, kernel.diag):
        with pytest.raises(ValueError, match=f"3 values of lengthscale, but its inputs have {num_features} columns"):
            call(make_regression(d=num_features)[0])
