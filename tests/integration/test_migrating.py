"""The conversions in docs/migrating.md reproduce the other libraries' numbers."""

import re
from pathlib import Path

import numpy as np
from helpers import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ExpSineSquared

import jaxgp as gp


def test_migration_recipe_matches_scikit_learn():
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
    namespace = {"np": np, "gp": gp}
    exec(re.search(r"## Reproducing a scikit-learn model.*?```python\n(.*?)```", page, re.S)[1], namespace)
    regressor = GaussianProcessRegressor(2.0 * ExpSineSquared(0.8, 3.0), alpha=namespace["alpha"], optimizer=None)
    expected = regressor.fit(namespace["X"], namespace["y"]).log_marginal_likelihood()
    assert_allclose(namespace["log_marginal_likelihood"], expected)


def test_periodic_lengthscale_is_twice_that_of_gpflow():
    x, gpflow_lengthscale = np.linspace(0, 10, 30), 0.4
    expected = np.exp(-0.5 * (np.sin(np.pi * (x[:, None] - x) / 3.0) / gpflow_lengthscale) ** 2)
    assert_allclose(gp.kernels.Periodic(2 * gpflow_lengthscale, period=3.0)(x), expected)
