"""`fit` and `grow` on regression problems."""

import chex
import jax
import numpy as np
import optax
import pytest
import scipy.optimize
from helpers import assert_allclose, dense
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


def test_fit_converges_with_defaults(baseline):
    prediction = baseline.posterior.predict_y(X_NEW)
    assert baseline.status is gp.Status.CONVERGED and not baseline.degenerate
    assert gp.metrics.rmse(prediction, Y_NEW) < 0.13 and gp.metrics.coverage(prediction, Y_NEW) > 0.88
    assert_allclose(baseline.loss, -baseline.model.objective(X, Y) - gp.log_prior(baseline.model))
    assert_allclose(baseline.history.min(), baseline.loss)
    assert "Converged" in repr(baseline) and "kernel.lengthscale" in repr(baseline)
    assert baseline.jitter == gp.asarray(1e-8) and baseline.floored == 0


def test_fit_converges_after_patience_steps_at_a_fixed_point():
    model = gp.SparseGP.from_data(X, Y, num_inducing=30)
    assert gp.fit(model, X, Y, optimizer=optax.sgd(0.0), patience=7).steps == 7


def test_fit_accepts_numpy_integer_settings_under_jit():
    model = gp.VariationalGP(gp.kernels.RBF(), X[:3])
    steps = jax.jit(lambda y: gp.fit(model, X, y, max_steps=np.int64(2), batch_size=np.int64(50)).steps)
    assert steps(gp.asarray(Y)) == 2


def test_fit_does_not_recompile_for_new_data_or_settings(baseline, compilations):
    baseline.posterior.predict_y(X_NEW)
    jax.jit(lambda x: x + 1)(0)
    assert compilations
    compilations.clear()
    X, y = make_regression(n=200, seed=7)
    model = gp.SparseGP.from_data(X, y, num_inducing=30)
    gp.fit(model, X, y, max_steps=10**7, tolerance=1e-3, patience=9).posterior.predict_y(X_NEW + 1)
    assert not compilations


@pytest.mark.parametrize(
    "inputs",
    [X[np.arange(200) % 10], X * [1, 0] + [0, 1e6 / 3], np.round(X).astype(int)],
    ids=["ten distinct rows", "a constant column", "integers"],
)
def test_fit_handles_degenerate_inputs(inputs):
    y = np.sin(inputs[:, 0]) + 0.1 * np.random.default_rng(0).standard_normal(200)
    result = fit_with_defaults(inputs, y)
    assert result.status is gp.Status.CONVERGED
    assert gp.metrics.rmse(result.posterior.mean(inputs), np.sin(inputs[:, 0])) < 0.05


@pytest.mark.parametrize("constant", [0.0, 70.0])
def test_fit_warns_on_constant_targets(constant):
    with pytest.warns(RuntimeWarning, match="signal has collapsed"):
        prediction = fit_with_defaults(X, np.full(200, constant)).posterior.predict_y(X_NEW)
    assert_allclose(prediction.mean, np.full(len(X_NEW), constant), atol=1e-9)
    assert np.all(np.asarray(prediction.variance) > 0)


def test_fit_interpolates_noiseless_targets():
    result = fit_with_defaults(X, np.sin(x))
    assert gp.metrics.rmse(result.posterior.mean(X_NEW), np.sin(X_NEW[:, 0])) < 2e-3 and not result.degenerate


def test_fit_recovers_small_noise_under_a_large_trend():
    y = 1e4 * x + 0.5 * np.random.default_rng(0).standard_normal(200)
    assert 0.4 < gp.fit(gp.ExactGP.from_data(x, y), x, y).model.likelihood.variance.value ** 0.5 < 0.6


def test_fit_passes_per_row_arrays_to_a_custom_approximation():
    class CustomFITC(gp.Approximation):
        def terms(self, noise, unexplained):
            return noise + unexplained, np.zeros(len(noise))

    custom, fitc = (
        gp.SparseGP(gp.kernels.RBF(), x[::20], approximation=choice) for choice in (CustomFITC(), gp.FITC())
    )
    assert_allclose(gp.fit(custom, x, np.sin(x), max_steps=3).loss, gp.fit(fitc, x, np.sin(x), max_steps=3).loss)


def test_fit_matches_the_scipy_optimum():
    X, y = make_regression(n=50, d=1)
    expected = scipy.optimize.minimize(
        lambda p: -dense.compute_objective("exact", dense.make_kernel("RBF", *np.exp(p[:2])), None, X, y, np.exp(p[2])),
        [0, 0, 0],
    )
    model = gp.fit(gp.ExactGP.from_data(X, y, kernel=gp.kernels.RBF, mean=gp.means.Zero(), priors=False), X, y).model
    actual = [model.kernel.lengthscale.value[0], model.kernel.variance.value, model.likelihood.variance.value]
    assert_allclose(actual, np.exp(expected.x), rtol=1e-3)


def test_fit_keeps_fixed_leaves_under_weight_decay():
    model = gp.SparseGP(gp.kernels.RBF(0.3), x[:10], approximation=gp.PowerEP(0.5))
    model = gp.with_bounds(gp.freeze(model, lambda m: m.kernel.lengthscale), lambda m: m.likelihood.variance, 0.9, 2)
    result = gp.fit(model, x, 5 + np.sin(4 * x), optimizer=optax.adamw(0.1, weight_decay=0.1), max_steps=60)
    chex.assert_trees_all_equal(gp.partition(result.model)[1], gp.partition(model)[1])
    assert result.model.kernel.variance.value > 2 and 0.9 <= result.model.likelihood.variance.value <= 2
    assert_allclose(result.posterior.mean([100.0]), [0], atol=1e-9)


def test_fit_reports_signal_collapse_and_restarts_avoid_it():
    model = gp.SparseGP(gp.kernels.RBF(5.0), np.linspace(-3, 3, 30), mean=gp.means.Constant(70))
    noise = np.random.default_rng(0).standard_normal(200)
    with pytest.warns(RuntimeWarning, match="signal has collapsed"):
        result = gp.fit(model, x, 70 + noise)
    chex.assert_tree_all_finite(result.model)
    assert result.degenerate and "restarts" in result.message
    y = 70 + np.sin(5 * x) + 0.3 * noise
    with pytest.warns(RuntimeWarning, match="signal has collapsed"):
        degenerate = gp.fit(model, x, y)
    assert gp.fit(model, x, y, restarts=20).loss < degenerate.loss - 100


def test_fit_reports_fitc_noise_collapse():
    X, y = make_regression(n=40, d=3, noise=0.3)
    with pytest.warns(RuntimeWarning, match="FITC is prone"):
        gp.fit(gp.SparseGP.from_data(X, y, num_inducing=12, approximation=gp.FITC()), X, y)


def test_grow_stops_below_min_gain():
    y = np.sin(2 * x) + 0.1 * np.random.default_rng(0).standard_normal(200)
    results = gp.grow(gp.SparseGP.from_data(x, y, num_inducing=6, kernel=gp.kernels.RBF), x, y)
    assert [result.model.inducing.shape[0] for result in results] == [6, 12, 24]
    assert results[0].loss > results[1].loss > results[2].loss


@pytest.mark.parametrize("batch_size", [None, 50])
def test_fit_runs_under_debug_nans(batch_size):
    model = gp.VariationalGP(gp.kernels.RBF(), x[:8])
    with jax.debug_nans(True):
        result = gp.fit(model, x, np.sin(x), batch_size=batch_size, max_steps=300, restarts=1)
    assert gp.metrics.rmse(result.posterior.mean(x), np.sin(x)) < 0.1


def test_fit_runs_a_line_search_on_minibatches():
    line_search = optax.chain(optax.sgd(0.01), optax.scale_by_backtracking_linesearch(10))
    model = gp.freeze(gp.VariationalGP(gp.kernels.RBF(), np.linspace(-3, 3, 8)), lambda m: (m.kernel, m.inducing))
    optimizer = gp.natural_gradient(0.2, rest=line_search)
    result = gp.fit(model, x, np.sin(x), optimizer=optimizer, batch_size=50, max_steps=40)
    assert gp.metrics.rmse(result.posterior.mean(x), np.sin(x)) < 0.1
    assert result.model.likelihood.variance.value < model.likelihood.variance.value / 2
