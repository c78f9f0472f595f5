import numpy as np
import pytest
from helpers import assert_allclose, dense
from helpers.problems import make_regression

import jaxgp as gp
from jaxgp import kernels


def test_coregion_matches_dense_formula():
    W, index, x = np.array([[1.0], [-0.5], [2.0]]), np.arange(12) % 3, make_regression(n=12, d=1)[0]
    kernel = kernels.RBF().on(0) * kernels.Coregion(3, weights=W, variance=[0.1, 0.2, 0.3]).on(1)
    expected = dense.make_kernel()(x, x) * (W @ W.T + np.diag([0.1, 0.2, 0.3]))[np.ix_(index, index)]
    assert_allclose(kernel(np.column_stack([x, index])), expected)


@pytest.mark.parametrize("index", [3, 0.5, -1])
def test_coregion_rejects_invalid_index(index):
    with pytest.raises(ValueError, match="row 0, column 1, but that column is an index from 0 to 2"):
        (kernels.RBF().on(0) * kernels.Coregion(3).on(1))([[0.0, index]])


def test_coregion_fit_predicts_unobserved_output_and_keeps_inducing_indices():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-3, 3, 80), rng.uniform(-3, 0, 40)])
    index = np.repeat([0, 1], [80, 40])
    X, y = np.column_stack([x, index]), np.sin(2 * x) * (1 - 3 * index) + 0.05 * rng.standard_normal(120)
    model = gp.SparseGP.from_data(X, y, num_inducing=24, kernel=kernels.RBF().on(0) * kernels.Coregion(2).on(1))
    result = gp.fit(model, X, y)
    assert set(np.asarray(model.inducing.value)[:, 1]) == {0, 1}
    assert_allclose(result.model.inducing.value[:, 1], model.inducing.value[:, 1], rtol=0)
    x_test = np.linspace(1, 3, 16)
    mean = result.posterior.mean(np.column_stack([x_test, np.ones(16)]))
    assert gp.metrics.rmse(mean, -2 * np.sin(2 * x_test)) < 0.15
