"""The initial parameters that `from_data` selects."""

import chex
import numpy as np
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression

import jaxgp as gp

X, Y = make_regression(n=200, noise=0.1)
X_NEW, Y_NEW = make_regression(n=128, seed=1, noise=0.1)
x = X[:, 0]


def fit_with_defaults(X, y, **options):
    return gp.fit(gp.SparseGP.from_data(X, y, num_inducing=30, **options), X, y)


@pytest.fixture(scope="module")
def baseline():
    return fit_with_defaults(X, Y)


@pytest.mark.parametrize("seed", range(8))
def test_from_data_is_invariant_to_units(baseline, seed):
    rng = np.random.default_rng(seed)
    scale = 10.0 ** rng.choice([-6, 0, 3, 9], 3)
    shift = scale * rng.choice([0, 1e3, -1e9], 3)
    result = fit_with_defaults(X * scale[:2] + shift[:2], Y * scale[2] + shift[2])
    actual, expected = result.posterior.predict_y(X_NEW * scale[:2] + shift[:2]), baseline.posterior.predict_y(X_NEW)
    assert_allclose((np.asarray(actual.mean) - shift[2]) / scale[2], expected.mean, rtol=0.01, atol=0.01)
    assert_allclose(np.asarray(actual.variance) / scale[2] ** 2, expected.variance, rtol=0.05)


@pytest.mark.filterwarnings("ignore:.*degenerate")
@pytest.mark.parametrize(("n", "d"), [(1, 1), (2, 6)])
def test_from_data_limits_inducing_inputs_to_the_row_count(n, d):
    X, y = make_regression(n, d)
    result = fit_with_defaults(X, y)
    assert result.model.inducing.shape == (n, d) and result.status is not gp.Status.FAILED
    assert gp.metrics.coverage(result.posterior.predict_y(X), y) == 1


def test_from_data_finds_a_short_lengthscale():
    y = np.sin(8 * x) + 0.1 * np.random.default_rng(0).standard_normal(200)
    assert gp.metrics.rmse(fit_with_defaults(X, y).posterior.mean(X_NEW), np.sin(8 * X_NEW[:, 0])) < 0.1


def test_from_data_finds_a_weak_high_frequency_component():
    t = np.arange(400.0)
    f = 10 * np.sin(t / 100) + 2 * np.sin(t / 3)
    y = f + 0.3 * np.random.default_rng(0).standard_normal(400)
    assert gp.metrics.rmse(gp.fit(gp.SparseGP.from_data(t, y, num_inducing=80), t, y).posterior.mean(t), f) < 0.25


def test_from_data_identifies_relevant_features():
    X = np.random.default_rng(0).uniform(-1, 1, (1500, 20))
    y = np.sin(4 * X[:, 0]) * X[:, 1] + 0.05 * np.random.default_rng(1).standard_normal(1500)
    for seed in range(6):
        lengthscales = gp.SparseGP.from_data(X, y, num_inducing=30, key=seed).kernel.lengthscale.value
        assert lengthscales[:2].max() < lengthscales[2:].min()


def test_from_data_is_invariant_to_unix_time_offsets():
    seconds = np.round(x * 1e3).astype(np.int64)
    expected, actual = (fit_with_defaults(seconds + offset, np.sin(x) + Y / 10) for offset in (0, 1_800_000_000))
    assert_allclose(
        actual.posterior.mean(seconds + 1_800_000_000), expected.posterior.mean(seconds), rtol=1e-3, atol=1e-3
    )


def test_from_data_keeps_instances_unchanged():
    components = {
        "kernel": gp.kernels.RBF(0.3, 2),
        "likelihood": gp.likelihoods.Gaussian(0.7),
        "mean": gp.means.Constant(4),
    }
    model = gp.SparseGP.from_data(X, Y, num_inducing=5, approximation=gp.FITC(), **components)
    chex.assert_trees_all_equal({name: getattr(model, name) for name in components}, components)
    assert isinstance(model.approximation, gp.FITC)
