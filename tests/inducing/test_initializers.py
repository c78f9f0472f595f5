"""Properties of every inducing point initializer."""

import functools

import jax
import numpy as np
import pytest
from helpers.problems import make_regression

import jaxgp as gp
from jaxgp import inducing

X = make_regression(n=60)[0] * [1, 1000]
INITIALIZERS = {name: getattr(inducing, name) for name in ("random", "grid", "quantiles", "farthest", "kmeans")} | {
    name: functools.partial(getattr(inducing, name), kernel=gp.kernels.RBF())
    for name in ("greedy_variance", "pivoted_cholesky")
}


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializer_respects_mask_under_vmap_with_few_rows(name):
    x = X[:, :1]
    masks = np.arange(60) < np.array([[40], [3]])
    batch = gp.asarray(np.where(masks[..., None], x, np.nan))
    Z_many_rows, Z_few_rows = np.asarray(
        jax.jit(jax.vmap(lambda X, mask: INITIALIZERS[name](X, 6, mask=mask)))(batch, masks)
    )
    assert Z_many_rows.shape == (6, 1) and len(np.unique(Z_many_rows)) == 6
    for Z, X_valid in ((Z_many_rows, x[:40]), (Z_few_rows, x[:3])):
        assert np.all((X_valid.min() - 1e-12 <= Z) & (X_valid.max() + 1e-12 >= Z))
        assert name in ("grid", "kmeans") or np.isin(Z, X_valid).all()


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializer_bounds_memory_at_million_rows(name, on_cpu):
    compiled = (
        jax.jit(lambda X: INITIALIZERS[name](X, 256)).lower(jax.ShapeDtypeStruct((10**6, 1), np.float32)).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27
