"""Weights, offsets, trials and log-normal noise, against repeated rows and transformed targets."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, assert_trees_allclose, dense, finite_difference
from helpers.problems import make_model, make_regression
from scipy import stats

import jaxgp as gp
from jaxgp import likelihoods
from jaxgp._data import memmap

X, Y = make_regression(n=20)
X_NEW, Z = make_regression(n=5, seed=1)[0], X[:6]
KERNEL = gp.kernels.RBF(1.3, 0.8)
WEIGHTS = np.random.default_rng(0).integers(0, 4, 20)
REPEATS = np.repeat(np.arange(20), WEIGHTS)
OFFSET = np.linspace(-1, 1, 20)


def make_any_model(name, likelihood=None):
    if name == "Vecchia":
        model = gp.VecchiaGP(KERNEL, num_neighbors=63, likelihood=likelihoods.Gaussian(0.1))
    else:
        model = make_model(name, KERNEL, Z)
    return model if likelihood is None else eqx.tree_at(lambda model: model.likelihood, model, likelihood)


def make_variational(likelihood):
    model = gp.VariationalGP(KERNEL, Z, likelihood=likelihood)
    return eqx.tree_at(lambda model: model.q.mean, model, gp.asarray(np.linspace(-1, 1, 6)[None]))


@pytest.mark.parametrize("name", ["exact", "VFE", "FITC", "Vecchia"])
def test_integer_weights_equal_repeated_rows(name):
    model = make_any_model(name)
    assert_allclose(model.objective(X, Y, weights=WEIGHTS), model.objective(X[REPEATS], Y[REPEATS]))
    expected = model.condition(X[REPEATS], Y[REPEATS]).predict(X_NEW)
    first = model.condition(X[:9], Y[:9], weights=WEIGHTS[:9])
    assert_trees_allclose(first.update(X[9:], Y[9:], weights=WEIGHTS[9:]).predict(X_NEW), expected, rtol=1e-7)


def test_weighted_gradient_matches_finite_differences():
    def compute_objective(scale):
        model = make_model("VFE", gp.kernels.RBF(scale), Z, noise=0.1 * scale)
        return model.objective(X, Y, weights=gp.asarray(WEIGHTS + 1) * scale)

    compiled, scale = jax.jit(jax.value_and_grad(compute_objective)), gp.asarray(1.2)
    assert_allclose(compiled(scale)[1], finite_difference(lambda step: compiled(gp.asarray(1.2 + step))[0]), rtol=1e-6)


def test_weighted_fit_equals_fit_on_repeated_rows():
    def fit_with_fixed_noise(X, y, **rows):
        # Exact repeats would drive a trained noise variance to its bound, where rounding decides each step.
        model = gp.freeze(gp.ExactGP.from_data(X, y, **rows), lambda model: model.likelihood)
        return gp.fit(model, X, y, **rows)

    weighted = fit_with_fixed_noise(X, Y, weights=WEIGHTS, offset=OFFSET)
    repeated = fit_with_fixed_noise(X[REPEATS], (Y - OFFSET)[REPEATS])
    assert_allclose(weighted.loss, repeated.loss)
    assert_allclose(weighted.posterior.mean(X_NEW), repeated.posterior.mean(X_NEW), rtol=1e-6)


@pytest.mark.parametrize("name", ["exact", "VFE", "Vecchia"])
def test_log_normal_model_is_gaussian_model_of_log_targets(name):
    model, gaussian, y = make_any_model(name, likelihoods.LogNormal(0.1)), make_any_model(name), np.exp(Y + OFFSET)
    assert_allclose(model.objective(X, y, offset=OFFSET), float(gaussian.objective(X, Y)) - np.log(y).sum())
    normal = gaussian.condition(X, Y).predict(X_NEW)
    expected = stats.lognorm(np.sqrt(np.asarray(normal.variance) + 0.1 / 2), scale=np.exp(np.asarray(normal.mean) + 1))
    actual = model.condition(X, y, offset=OFFSET).predict_y(X_NEW, offset=1, weights=2)
    assert_allclose(actual.mean, expected.mean(), rtol=1e-7)
    assert_allclose(actual.quantile(0.025), expected.ppf(0.025), rtol=1e-7)


@pytest.mark.parametrize("name", ["exact", "FITC"])
def test_leave_one_out_with_weights_and_offset_equals_refitting(name):
    model, weights = make_any_model(name), WEIGHTS + 0.5
    actual = model.leave_one_out(X, Y, weights=weights, offset=OFFSET)
    posterior = model.condition(X, Y, weights=weights, offset=OFFSET, mask=np.arange(20) != 3)
    expected = posterior.predict_y(X[3:4], weights=weights[3], offset=OFFSET[3])
    assert_allclose([actual.mean[3], actual.variance[3]], [expected.mean[0], expected.variance[0]], rtol=1e-7)


def test_binomial_equals_expanded_bernoulli_rows():
    trials = WEIGHTS + 1
    successes = np.random.default_rng(1).binomial(trials, 0.4)
    labels = np.concatenate([np.arange(total) < count for total, count in zip(trials, successes, strict=True)])
    expected = make_variational(likelihoods.Bernoulli()).objective(np.repeat(X, trials, 0), labels)
    model = make_variational(likelihoods.Binomial())
    log_coefficients = stats.binom.logpmf(successes, trials, 0.5) + trials * np.log(2)
    assert_allclose(model.objective(X, successes, trials=trials), float(expected) + log_coefficients.sum())
    prediction = model.posterior().predict_y(X, trials=trials)
    samples = np.asarray(model.posterior().sample(0, X, 4000, observed=True, trials=trials))
    assert_allclose(samples.mean(0), prediction.mean, rtol=0, atol=0.1)


def test_poisson_bound_with_offset_and_weights_matches_formula():
    model, counts = make_variational(likelihoods.Poisson()), np.arange(20) % 5
    mean, variance = map(np.asarray, jax.tree.leaves(model.posterior().predict(X)))
    terms = stats.poisson.logpmf(counts, np.exp(mean + OFFSET)) - np.exp(mean + OFFSET) * np.expm1(variance / 2)
    expected = WEIGHTS @ terms - float(model.q.compute_kl_divergence())
    assert_allclose(model.objective(X, counts, weights=WEIGHTS, offset=OFFSET), expected)
    assert_allclose(model.posterior().predict_y(X, offset=OFFSET).mean, np.exp(mean + OFFSET + variance / 2))


def test_minibatch_fit_recovers_rate_from_exposures():
    rng = np.random.default_rng(0)
    x, exposure = rng.uniform(0, 6, 400), 10 ** rng.uniform(3, 5, 400)
    y, rows = rng.poisson(1e-3 * np.exp(np.sin(x)) * exposure), {"offset": np.log(exposure), "weights": np.ones(400)}
    model = gp.VariationalGP.from_data(x, y, num_inducing=8, likelihood=likelihoods.Poisson, **rows)
    posterior = gp.fit(model, x, y, batch_size=100, max_steps=300, **rows).posterior
    assert gp.metrics.rmse(posterior.mean(x), np.sin(x) + np.log(1e-3)) < 0.06


def test_memory_mapped_rows_take_weights_and_offset():
    x = np.linspace(0, 6, memmap.BLOCK_SIZE + 5)
    X_file, y_file = gp.spool([(x, np.exp(np.sin(x)))])
    model = gp.SparseGP(KERNEL, np.linspace(0, 6, 4), likelihood=likelihoods.LogNormal(0.1))
    rows = {"weights": np.arange(len(x)) % 3, "offset": x / 10}
    assert isinstance(model.bind_data(X_file, y_file, **rows)[1], memmap.MemmapDataset)
    assert_allclose(model.objective(X_file, y_file, **rows), model.objective(x, np.exp(np.sin(x)), **rows))


def test_zero_likelihood_variance_leaves_only_known_noise():
    noise = np.linspace(0.1, 0.2, 20)
    expected = dense.compute_objective("VFE", dense.make_kernel("RBF", 1.3, 0.8), Z, X, Y, noise)
    assert_allclose(make_model("VFE", KERNEL, Z, noise=0.0).objective(X, Y, noise=noise), expected)
    for model in (make_model("VFE", KERNEL, Z, noise=0.0), make_variational(likelihoods.Gaussian(0.0))):
        with pytest.raises(ValueError, match="needs some noise in each row"):
            model.objective(X, Y)


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ({"weights": -WEIGHTS}, ValueError, "weights is -3.0 at row 0"),
        ({"weights": WEIGHTS[:5]}, ValueError, r"shape \(5,\), but there are 20 rows"),
        ({"offset": np.full(20, np.nan)}, ValueError, "offset is nan at row 0"),
        ({"trials": 3}, TypeError, "ExactGP got the keyword 'trials'"),
        ({"weight": WEIGHTS}, TypeError, "ExactGP got the keyword 'weight'"),
        ({"gradients": X}, TypeError, "gradient_variance"),
    ],
)
def test_invalid_row_argument_is_named(rows, error, message):
    with pytest.raises(error, match=message):
        make_any_model("exact").objective(X, Y, **rows)


def test_linear_mean_refuses_unordered_levels():
    model = gp.ExactGP(gp.kernels.Categorical(), mean=gp.means.Linear(1.0))
    with pytest.raises(ValueError, match="'site' has unordered levels, which means.Linear"):
        model.objective(pd.DataFrame({"site": ["a", "b", "a"]}), Y[:3])
