"""Grid, quantile and farthest-point initializers."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression

from jaxgp import inducing

X = make_regression(n=60)[0] * [1, 1000]


def test_grid_is_evenly_spaced_and_rejects_invalid_count():
    assert_allclose(inducing.grid([3, 1, 2], 5)[:, 0], [1, 1.5, 2, 2.5, 3], atol=1e-9)
    assert np.asarray(inducing.grid([[0, 0], [2, 1]], 6)).tolist() == [[a, b] for a in (0, 1, 2) for b in (0, 1)]
    with pytest.raises(ValueError, match="num_inducing=7 does not factor into a grid in 2 columns"):
        inducing.grid(X, 7)


def test_grid_rejects_unordered_levels():
    with pytest.raises(ValueError, match="'site' has unordered levels"):
        inducing.grid(pd.DataFrame({"site": ["a", "b", "a"]}), 3)


def test_quantiles_match_numpy_and_reject_multiple_columns():
    assert_allclose(
        inducing.quantiles(X[:, 0], 7)[:, 0], np.quantile(X[:, 0], np.linspace(0, 1, 7), method="nearest"), rtol=0
    )
    with pytest.raises(ValueError, match="one input"):
        inducing.quantiles(X, 7)


def test_farthest_matches_dense_traversal():
    standardized = (X - X.mean(0)) / X.std(0)
    selected = [np.linalg.norm(standardized, axis=1).argmin()]
    while len(selected) < 8:
        selected.append(np.linalg.norm(standardized[:, None] - standardized[selected], axis=-1).min(1).argmax())
    assert_allclose(inducing.farthest(X, 8), X[selected], rtol=0)
