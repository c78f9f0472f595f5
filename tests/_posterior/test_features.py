"""Random features against kernel matrices computed with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose

import jaxgp as gp
from jaxgp._posterior.features import RandomFourierFeatures, sample_features
from jaxgp._utils.jit import jit_compile
from jaxgp.kernels import RBF, Coregion, Deep, Linear, Periodic, Polynomial

X = np.array([[0.3, 2.0], [-1.0, 0.0], [1.2, 1.0], [0.5, 2.0]])
VALUES, INDICES = X[:, 0], X[:, 1].astype(int)
WEIGHTS, VARIANCES = np.array([[1.0, 0.2], [-0.7, 0.5], [0.4, 0.0]]), np.array([0.3, 0.6, 0.9])
COREGION = Coregion(3, 2, weights=WEIGHTS, variance=VARIANCES).on(1)
COREGION_GRAM = (WEIGHTS @ WEIGHTS.T + np.diag(VARIANCES))[INDICES][:, INDICES]
LINEAR_GRAM = ((X - [0.5, 1.0]) * [2.0, 0.3]) @ (X - [0.5, 1.0]).T
KEY = jax.random.key(0)


def compute_rbf_gram(values):
    return np.exp(-(np.subtract.outer(values, values) ** 2) / 2)


@jit_compile
def sample_prior(kernel, X, shape):
    return sample_features(kernel, KEY, shape, X[0])(X)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (Linear([2.0, 0.3], centre=[0.5, 1.0]), LINEAR_GRAM),
        (Polynomial([2.0, 0.3], 0.4, degree=3, centre=[0.5, 1.0]), (0.4 + LINEAR_GRAM) ** 3),
        (COREGION, COREGION_GRAM),
        (Deep(lambda x: jnp.tanh(2 * x[0]), RBF()), compute_rbf_gram(np.tanh(2 * VALUES))),
        (
            (RBF() + Linear() + 0.5).on(0) * COREGION,
            (compute_rbf_gram(VALUES) + np.outer(VALUES, VALUES) + 0.5) * COREGION_GRAM,
        ),
    ],
    ids=["Linear", "Polynomial", "Coregion", "Deep", "composite"],
)
def test_sample_features_has_zero_mean_and_kernel_covariance(kernel, expected):
    samples = np.asarray(sample_prior(kernel, gp.asarray(X), (20_000, 8)))
    for errors in (samples, samples[:, :, None] * samples[:, None] - expected):
        assert np.all(np.abs(errors.mean(0)) < 4.5 * errors.std(0) / len(errors) ** 0.5)


def test_sample_features_of_product_tends_to_gaussian():
    """One product of two normal variables has kurtosis 9, and a sum of F has 3 + 6 / F."""
    samples = np.asarray(sample_prior(Polynomial(), gp.asarray(X), (5000, 128)))
    assert_allclose((samples**4).mean(0) / samples.var(0) ** 2, np.full(len(X), 3 + 6 / 128), atol=0.35)


def test_sample_features_merges_stationary_parts():
    kernel = RBF().on(0) * Periodic().on(1) + 0.5
    features = jax.eval_shape(lambda origin: sample_features(kernel, KEY, (3, 8), origin), gp.asarray(X[0]))
    assert type(features) is RandomFourierFeatures
