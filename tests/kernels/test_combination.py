import numpy as np
import pytest
from helpers import assert_allclose, dense
from helpers.problems import make_regression

from jaxgp import kernels

A, B = make_regression(n=12, d=3)[0], make_regression(n=7, d=3, seed=1)[0]


def test_on_columns_ignores_other_columns():
    kernel = 2 * (kernels.RBF() + kernels.Linear()).on(0) + kernels.Matern32().on([0, -1])
    shifted = A + [0, 5, 0]
    assert_allclose(kernel(shifted), kernel(A), rtol=0)
    assert_allclose(kernel.diag(shifted), kernel.diag(A), rtol=0)
    first_term = dense.make_kernel("RBF")(A[:, :1], B[:, :1]) + np.outer(A[:, 0], B[:, 0])
    assert_allclose(kernel(A, B), 2 * first_term + dense.make_kernel("Matern32")(A[:, ::2], B[:, ::2]))


def test_on_columns_rejects_invalid_columns():
    with pytest.raises(ValueError, match=r"columns \(3,\), but X has 3"):
        kernels.RBF().on(3)(A)
    with pytest.raises(TypeError, match=r"integer indices or string labels, got \[0.5\]"):
        kernels.RBF().on(0.5)
