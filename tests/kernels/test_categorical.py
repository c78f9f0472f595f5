"""The kernel on unordered levels."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, dense, finite_difference

import jaxgp as gp
from jaxgp import kernels
from jaxgp._data.dataset import Dataset
from jaxgp._inference.vecchia.embedding import embed_inputs

CODES = np.array([[0, 0], [1, 0], [3, 1], [0, 2], [3, 1], [2, 3]], float)
LENGTHSCALE = np.array([0.8, 2.0])
KERNEL = kernels.Categorical(LENGTHSCALE, 1.5)


def compute_one_hot_rbf(lengthscale, codes=CODES):
    one_hot = np.hstack([column[:, None] == np.unique(column) for column in codes.T]).astype(float)
    scales = np.repeat(lengthscale, [len(np.unique(column)) for column in codes.T])
    return 1.5 * dense.make_kernel("RBF", scales)(one_hot, one_hot)


def test_categorical_equals_rbf_on_one_hot_columns():
    assert_allclose(KERNEL(CODES), compute_one_hot_rbf(LENGTHSCALE))
    assert_allclose(KERNEL(2**32 - 1 - 7 * CODES), compute_one_hot_rbf(LENGTHSCALE))


def test_categorical_gradient_matches_finite_differences_and_is_zero_in_codes():
    def compute_sum(lengthscale, codes):
        return kernels.Categorical(lengthscale, 1.5).gram(codes).sum()

    gradients = jax.jit(jax.grad(compute_sum, (0, 1)))(gp.asarray(LENGTHSCALE), gp.asarray(CODES))
    expected = [
        finite_difference(lambda h, unit=unit: compute_one_hot_rbf(LENGTHSCALE + h * unit).sum()) for unit in np.eye(2)
    ]
    assert_allclose(gradients[0], expected, rtol=1e-6)
    assert not np.any(gradients[1])


def test_categorical_spectrum_reproduces_kernel():
    codes = np.vstack([CODES, [3_141_592_653, 0]])
    frequency, weight = map(np.asarray, jax.jit(lambda key: KERNEL.sample_spectrum(key, 40_000, 2))(jax.random.key(0)))
    estimate = np.cos((codes[:, None] - codes) @ frequency.T) @ weight / len(weight)
    assert_allclose(estimate, compute_one_hot_rbf(LENGTHSCALE, codes), atol=0.025)


def test_categorical_rejects_fractional_codes():
    with pytest.raises(ValueError, match="0.5 at row 0, column 0, but that column is an integer code"):
        KERNEL(CODES + 0.5)


def test_coregion_limits_a_column_that_it_shares_with_categorical():
    for kernel in (kernels.Coregion(2) * kernels.Categorical(), kernels.Categorical() * kernels.Coregion(2)):
        assert kernel.get_index_columns(1) == {0: 2}


def test_vecchia_embedding_matches_kernel_distances():
    queries = np.vstack([CODES, [3_141_592_653, 0]])
    embed = jax.jit(lambda X, data: embed_inputs(KERNEL, X, Dataset(data)))
    points = np.asarray(embed(gp.asarray(queries), gp.asarray(CODES)))
    squared_distances = ((points[:, None] - points[:-1]) ** 2).sum(-1)
    assert_allclose(1.5 * np.exp(-0.5 * squared_distances[:-1]), compute_one_hot_rbf(LENGTHSCALE))
    # The unseen level is equally far from every level of its column.
    assert_allclose(squared_distances[-1], 1 / LENGTHSCALE[0] ** 2 + 2 * (CODES[:, 1] != 0) / LENGTHSCALE[1] ** 2)
