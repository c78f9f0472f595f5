import numpy as np
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression
from sklearn.gaussian_process.kernels import ExpSineSquared

from jaxgp import kernels

A, B = make_regression(n=12, d=3)[0], make_regression(n=7, d=3, seed=1)[0]
LAG = A[:, None] - B
SCALES = np.array([0.7, 1.5, 3.0])


def test_periodic_matches_scikit_learn():
    assert_allclose(kernels.Periodic(0.8, period=1.7)(A[:, 0], B[:, 0]), ExpSineSquared(0.8, 1.7)(A[:, :1], B[:, :1]))


def test_periodic_repeats_in_each_column():
    assert_allclose(kernels.Periodic()([[0, 0], [1, 0], [1, 1]]), np.ones((3, 3)))


def test_cosine_matches_dense_formula():
    assert_allclose(kernels.Cosine(SCALES, 2)(A, B), 2 * np.cos(2 * np.pi * LAG @ (1 / SCALES)))


def test_spectral_mixture_matches_dense_formula():
    lengthscales, frequencies = np.array([SCALES, 2 * SCALES]), np.array([[0.1, 0.2, -0.3], [0, 1, 0.5]])
    terms = np.exp(-0.5 * LAG**2 @ lengthscales.T**-2) * np.cos(2 * np.pi * LAG @ frequencies.T)
    assert_allclose(kernels.SpectralMixture(lengthscales, [2, 3], frequencies)(A, B), terms @ [2, 3])


@pytest.mark.parametrize("kernel_class", [kernels.Periodic, kernels.Cosine, kernels.SpectralMixture])
def test_periodic_kernels_are_unaffected_by_outliers(kernel_class):
    x = np.random.default_rng(0).standard_normal(100)
    expected = np.asarray(kernel_class()(x))
    for outlier_rows in ([0], [50], [0, 50, 99]):
        is_outlier = np.isin(np.arange(100), outlier_rows)
        actual = np.asarray(kernel_class()(np.where(is_outlier, 1e13, x)))
        block = np.ix_(~is_outlier, ~is_outlier)
        assert_allclose(actual[block], expected[block], rtol=0, atol=1e-13)
