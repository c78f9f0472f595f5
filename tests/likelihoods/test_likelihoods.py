"""Likelihoods against SciPy's densities and integrals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose
from scipy import integrate, special, stats

import jaxgp as gp
from jaxgp import likelihoods as lk
from jaxgp._posterior.prediction import MarginalizedPrediction, NormalPrediction
from jaxgp.likelihoods._incomplete_beta import compute_beta_cdf

CASES = {
    "Gaussian": (lk.Gaussian(0.3), lambda f: stats.norm(f, 0.3**0.5), 0.7),
    "probit": (lk.Bernoulli(), lambda f: stats.bernoulli(special.ndtr(f)), 1),
    "logit": (lk.Bernoulli("logit"), lambda f: stats.bernoulli(special.expit(f)), 0),
    "Poisson": (lk.Poisson(), lambda f: stats.poisson(np.exp(f)), 4),
    "negative binomial": (lk.NegativeBinomial(0.4), lambda f: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(f))), 4),
    "binomial probit": (lk.Binomial(9), lambda f: stats.binom(9, special.ndtr(f)), 4),
    "binomial logit": (lk.Binomial(30, "logit"), lambda f: stats.binom(30, special.expit(f)), 30),
    "gamma": (lk.Gamma(2.5), lambda f: stats.gamma(2.5, scale=np.exp(f) / 2.5), 0.7),
    "log-normal": (lk.LogNormal(0.3), lambda f: stats.lognorm(0.3**0.5, scale=np.exp(f)), 0.7),
    "Student-t": (lk.StudentT(0.8, 5), lambda f: stats.t(5, f, 0.8), 2.0),
}


def compute_expectation(function, mean, variance):
    grid = np.linspace(-9, 9, 6001)
    return integrate.simpson(function(mean + variance**0.5 * grid) * stats.norm.pdf(grid), x=grid)


def compute_log_density(distribution, y):
    return (distribution.logpdf if hasattr(distribution.dist, "pdf") else distribution.logpmf)(y)


def make_prediction(likelihood, mean, variance):
    return MarginalizedPrediction(likelihood, NormalPrediction(gp.asarray([mean]), gp.asarray([variance])))


@pytest.mark.parametrize("name", CASES)
def test_likelihood_matches_scipy(name, x64_mode):
    likelihood, conditional, y = CASES[name]
    mean, variance = 0.6, 0.5
    expected = jax.jit(lambda *row: likelihood.expected_log_prob(*row))(*map(gp.asarray, (mean, variance, y)))
    assert_allclose(
        expected, compute_expectation(lambda f: compute_log_density(conditional(f), y), mean, variance), rtol=1e-7
    )
    prediction = make_prediction(likelihood, mean, variance)
    assert_allclose(
        prediction.log_prob([y])[0],
        np.log(compute_expectation(lambda f: np.exp(compute_log_density(conditional(f), y)), mean, variance)),
        rtol=1e-7,
    )
    expected_mean = compute_expectation(lambda f: conditional(f).mean(), mean, variance)
    assert_allclose(prediction.mean[0], expected_mean, rtol=1e-7)
    assert_allclose(
        prediction.variance[0],
        compute_expectation(lambda f: conditional(f).var() + conditional(f).mean() ** 2, mean, variance)
        - expected_mean**2,
        rtol=1e-6,
    )
    margin = 1e-3 if hasattr(conditional(0).dist, "pdf") else 1
    for endpoint, level in zip(np.ravel(prediction.interval(0.9)), (0.05, 0.95), strict=True):
        below, at = (
            compute_expectation(lambda f, y=y: conditional(f).cdf(y), mean, variance)
            for y in (endpoint - margin, endpoint + margin % 1)
        )
        assert below < level <= at


@pytest.mark.parametrize(
    ("likelihood", "conditional", "y"),
    [(lk.Poisson(), CASES["Poisson"][1], 2000), (lk.StudentT(0.02, 3), lambda f: stats.t(3, f, 0.02), 5.0)],
)
def test_predictive_log_prob_resolves_narrow_likelihood(likelihood, conditional, y):
    expected = np.log(compute_expectation(lambda f: np.exp(compute_log_density(conditional(f), y)), 1.0, 4.0))
    assert_allclose(make_prediction(likelihood, 1.0, 4.0).log_prob([y])[0], expected, rtol=1e-5)


def test_probit_tails_are_not_clipped():
    for f in (-10.0, -26.0, -300.0):
        value, gradient = jax.jit(jax.value_and_grad(lambda f: lk.Bernoulli().log_prob(f, 1)))(gp.asarray(f))
        assert_allclose(
            [value, gradient], [special.log_ndtr(f), np.exp(stats.norm.logpdf(f) - special.log_ndtr(f))], rtol=1e-10
        )


def test_probit_derivatives_match_scipy():
    def log_cdf(f):
        return lk.Bernoulli().log_prob(f, 1)

    f = np.linspace(-30, 30, 601)
    ratio = np.exp(stats.norm.logpdf(f) - special.log_ndtr(f))
    actual = jax.jit(jax.vmap(lambda f: (log_cdf(f), jax.grad(log_cdf)(f), jax.hessian(log_cdf)(f))))(gp.asarray(f))
    np.testing.assert_allclose(actual[0], special.log_ndtr(f), rtol=1e-13, atol=1e-14)
    np.testing.assert_allclose(actual[1], ratio, rtol=1e-11)
    np.testing.assert_allclose(actual[2], -ratio * (f + ratio), atol=1e-9)


def test_heteroscedastic_matches_quadrature():
    likelihood, mean, variance = lk.Heteroscedastic(0.3), gp.asarray([0.2, -0.4]), gp.asarray([0.5, 0.8])

    @jax.jit
    def compute_results(y, level):
        closed_form, by_quadrature = (
            cls.expected_log_prob(likelihood, mean, variance, y) for cls in (type(likelihood), lk.Likelihood)
        )
        predictive = (likelihood.predictive_log_prob(mean, variance, y), likelihood.quantile(mean, variance, level))
        return closed_form, by_quadrature, *predictive, likelihood.predictive_moments(mean, variance)[1]

    def conditional(g):
        return stats.norm(0.2, np.sqrt(0.5 + 0.3 * np.exp(g)))

    closed_form, by_quadrature, log_prob, quantile, y_variance = map(
        float, compute_results(gp.asarray(1.5), gp.asarray(0.9))
    )
    assert_allclose(closed_form, by_quadrature)
    assert_allclose(log_prob, np.log(compute_expectation(lambda g: conditional(g).pdf(1.5), -0.4, 0.8)))
    assert_allclose(compute_expectation(lambda g: conditional(g).cdf(quantile), -0.4, 0.8), 0.9, rtol=1e-5)
    assert_allclose(y_variance, compute_expectation(lambda g: conditional(g).var(), -0.4, 0.8))


@pytest.mark.parametrize(("num_classes", "tolerance"), [(3, 3e-3), (7, 1e-2)])
def test_categorical_matches_sampling(num_classes, tolerance):
    rng = np.random.default_rng(0)
    mean, variance = rng.normal(size=num_classes), rng.uniform(0.2, 1.5, num_classes)
    log_probabilities = special.log_softmax(mean + variance**0.5 * rng.standard_normal((400_000, num_classes)), 1)
    likelihood, row = lk.Categorical(num_classes), (gp.asarray(mean), gp.asarray(variance))
    assert_allclose(likelihood.expected_log_prob(*row, gp.asarray(1)), log_probabilities[:, 1].mean(), rtol=tolerance)
    assert_allclose(likelihood.predictive_moments(*row)[0], np.exp(log_probabilities).mean(0), rtol=0, atol=tolerance)


def test_custom_likelihood_requires_only_log_prob():
    class Exponential(lk.Likelihood):
        def log_prob(self, f, y):
            return f - y * jnp.exp(f)

    prediction = make_prediction(Exponential(), 0.1, 0.4)
    assert_allclose(
        prediction.log_prob([2.0])[0],
        np.log(compute_expectation(lambda f: stats.expon.pdf(2, scale=np.exp(-f)), 0.1, 0.4)),
        rtol=1e-7,
    )
    with pytest.raises(NotImplementedError, match=r"Define Exponential.moments"):
        prediction.mean  # noqa: B018


@pytest.mark.parametrize(
    ("likelihood", "y"),
    [
        (lk.Bernoulli(), [1, 0, 2]),
        (lk.Bernoulli(), [1, 0, -1]),
        (lk.Poisson(), [1, 0, 0.5]),
        (lk.NegativeBinomial(), [1, 0, -1]),
        (lk.Categorical(3), [1, 0, 3]),
        (lk.Binomial(2), [2, 0, 3]),
        (lk.Gamma(), [1, 2, 0]),
        (lk.LogNormal(), [1, 2, -1]),
    ],
)
def test_likelihood_rejects_targets_outside_support(likelihood, y):
    model = gp.VariationalGP(gp.kernels.RBF(), [0.0], likelihood=likelihood)
    with pytest.raises(ValueError, match=f"y is {float(y[2])} at row 2.*{type(likelihood).__name__} needs"):
        gp.fit(model, [0, 1, 2], y)
    assert np.isfinite(model.objective([0, 1, 2], y, mask=[1, 1, 0]))


@jax.jit
def compute_quantiles(likelihood, mean, variance, probability):
    return jax.vmap(likelihood.quantile)(mean, variance, probability)


RATES, PROBABILITIES = (grid.ravel() for grid in np.meshgrid([0.01, 3, 700, 2e4, 3e6, 1e8], [0.025, 0.5, 0.975]))


def compute_quantiles_at_rates(likelihood, variance):
    arguments = np.log(RATES), np.full_like(RATES, variance), PROBABILITIES
    return np.asarray(compute_quantiles(likelihood, *map(gp.asarray, arguments)))


@pytest.mark.parametrize("dispersion", [0, 3e-8, 1e-3, 0.5, 30])
def test_count_quantiles_match_scipy(dispersion):
    likelihood = lk.NegativeBinomial(dispersion) if dispersion else lk.Poisson()
    expected = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * RATES)) if dispersion else stats.poisson(RATES)
    assert_allclose(compute_quantiles_at_rates(likelihood, 0), expected.ppf(PROBABILITIES), rtol=0)


def test_poisson_quantiles_integrate_over_a_wide_latent():
    # Y ≤ y if and only if a Gamma(y + 1) variable exceeds the rate.
    def compute_cdf(y):
        z = np.linspace(-7, 7, 701)[:, None]
        gamma = stats.gamma.ppf(special.ndtr(z), np.maximum(y, 0) + 1)
        cdf = integrate.simpson(special.ndtr(np.log(gamma / RATES) / 0.5) * stats.norm.pdf(z), x=z[:, 0], axis=0)
        return np.where(y < 0, 0, cdf)

    quantiles = compute_quantiles_at_rates(lk.Poisson(), 0.25)
    assert (compute_cdf(quantiles - 1) < PROBABILITIES).all() and (compute_cdf(quantiles) >= PROBABILITIES).all()


@pytest.mark.parametrize("link", ["probit", "logit"])
def test_binomial_quantiles_match_scipy(link):
    trials, f = (grid.ravel() for grid in np.meshgrid([0, 1, 7, 900, 3e8 + 1], [-5, 0.3, 2]))
    prediction = MarginalizedPrediction(lk.Binomial(link=link), NormalPrediction(*gp.asarray([f, 0 * f])), trials)
    expected = stats.binom(trials, (special.ndtr if link == "probit" else special.expit)(f))
    assert_allclose(prediction.interval(0.9), [expected.ppf(0.05), expected.ppf(0.95)], rtol=0)
    assert_allclose(prediction.variance, expected.var(), rtol=1e-6)

    # Y ≤ y if and only if a Beta(y + 1, trials − y) variable exceeds the success probability.
    def compute_cdf(y):
        z = np.linspace(-6, 6, 241)[:, None]
        beta = stats.beta.ppf(special.ndtr(z), np.maximum(y + 1, 1), np.maximum(trials - y, 1))
        threshold = (special.ndtri if link == "probit" else special.logit)(beta)
        cdf = integrate.simpson(special.ndtr((threshold - f) / 2) * stats.norm.pdf(z), x=z[:, 0], axis=0)
        return np.where(y < 0, 0, np.where(y < trials, cdf, 1))

    wide = MarginalizedPrediction(prediction.likelihood, NormalPrediction(*gp.asarray([f, 0 * f + 4])), trials)
    quantiles = np.asarray(wide.quantile(0.4))
    assert (compute_cdf(quantiles - 1) < 0.4 + 1e-8).all() and (compute_cdf(quantiles) > 0.4 - 1e-8).all()


@pytest.mark.parametrize("concentration", [0.05, 1, 300, 1e9])
def test_gamma_quantiles_match_scipy(concentration):
    likelihood, noise = lk.Gamma(concentration), stats.gamma(concentration, scale=1 / concentration)
    assert_allclose(compute_quantiles_at_rates(likelihood, 0), RATES * noise.ppf(PROBABILITIES), rtol=1e-5)
    z = np.linspace(-7, 7, 701)[:, None]
    log_ratio = np.log(compute_quantiles_at_rates(likelihood, 4) / RATES / noise.ppf(special.ndtr(z)))
    cdf = integrate.simpson(special.ndtr(log_ratio / 2) * stats.norm.pdf(z), x=z[:, 0], axis=0)
    assert_allclose(cdf, PROBABILITIES, rtol=1e-5)


@pytest.mark.parametrize("link", ["probit", "logit"])
def test_binomial_equals_expanded_bernoulli_rows(link):
    @jax.jit
    def compute_terms(mean, variance, y):
        likelihoods = lk.Binomial(7, link), lk.Bernoulli(link), lk.Bernoulli(link)
        return [likelihood.expected_log_prob(mean, variance, y[index]) for index, likelihood in enumerate(likelihoods)]

    binomial, success, failure = map(float, compute_terms(*map(gp.asarray, (0.3, 0.8, [2, 1, 0]))))
    assert_allclose(binomial, 2 * success + 5 * failure + np.log(special.comb(7, 2)))


def test_binomial_trials_are_validated_and_not_trained():
    assert not jax.tree.leaves(gp.partition(lk.Binomial(3).with_trials([2.0, 5.0]))[0])
    with pytest.raises(ValueError, match=r"trials is 2\.5"):
        lk.Binomial(2.5)
    with pytest.raises(ValueError, match=r"trials has shape \(2,\)"):
        lk.Binomial([2, 3])
    with pytest.raises(ValueError, match=r"y is 16777217\.0 at row 1"):
        lk.Binomial().with_trials([2**24 + 1, 2**24]).check(np.full(2, 2.0**24 + 1))
    with pytest.raises(TypeError, match="`trials` needs a Binomial likelihood, but this one is Poisson"):
        lk.Poisson().with_trials(3)


@pytest.mark.parametrize("cls", [lk.Gaussian, lk.LogNormal, lk.Gamma, lk.StudentT, lk.Heteroscedastic, lk.Poisson])
def test_initialization_with_weights_equals_repeated_rows(cls):
    @jax.jit
    def initialize(y, weights):
        likelihood = cls.scaled_to(y, weights)
        return likelihood, likelihood.latent_scales(y, weights)

    y, weights = np.array([1.0, 9, 4, 30, 2, 7]), np.array([3, 0, 1, 0, 0, 2])
    expected = initialize(gp.asarray(y.repeat(weights)), gp.asarray(np.ones(6)))
    assert_trees_allclose(initialize(gp.asarray(y), gp.asarray(weights)), expected)


def test_log_normal_is_scaled_to_each_target():
    y, mask = np.array([[1, 10], [2, np.nan], [8, 500]]), np.array([[1, 1], [1, 0], [1, 1]], bool)
    likelihood = jax.jit(lk.LogNormal.scaled_to)(gp.asarray(y), mask)
    assert_allclose(likelihood.variance.value, 0.1 * np.nanvar(np.log(y), 0))


@pytest.mark.parametrize(
    ("cls", "expected"),
    [(lk.Gaussian, 4), (lk.StudentT, 4), (lk.LogNormal, 6 / np.e**2), (lk.Gamma, 6 / np.e**2), (lk.Poisson, 6)],
)
def test_subtract_offset_inverts_the_link(cls, expected):
    assert_allclose(cls.subtract_offset(gp.asarray(6), gp.asarray(2)), expected)


@pytest.mark.parametrize("df", [2.5, 30, 1e8])
def test_student_t_quantiles_match_scipy(df):
    actual = compute_quantiles_at_rates(lk.StudentT(0.7, df), 0)
    assert_allclose(actual, stats.t.ppf(PROBABILITIES, df, np.log(RATES), 0.7), rtol=0, atol=2e-7)


def test_beta_cdf_matches_scipy():
    rng = np.random.default_rng(0)
    a, b = 10 ** rng.uniform(-2, 9, (2, 2000))
    odds = a / b * np.exp(rng.integers(-3, 4, 2000) * np.sqrt(1 / a + 1 / b))
    expected = np.where(odds < 1, special.betainc(a, b, odds / (1 + odds)), special.betaincc(b, a, 1 / (1 + odds)))
    assert_allclose(jax.jit(compute_beta_cdf)(*map(gp.asarray, (a, b, odds))), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(("likelihood", "expected"), [(lk.Poisson(), 0), (lk.StudentT(), 1)])
def test_quantile_supports_reverse_mode_without_callbacks(likelihood, expected):
    gradient = jax.jit(jax.grad(lambda mean: likelihood.quantile(mean, gp.asarray(0.5), gp.asarray(0.9))))
    assert "callback" not in str(gradient.trace(gp.asarray(1)).jaxpr)
    assert_allclose(gradient(gp.asarray(1)), expected)


@pytest.mark.parametrize("likelihood", [*(case[0] for case in CASES.values()), lk.Heteroscedastic(), lk.Categorical(3)])
def test_likelihood_needs_no_rank_promotion(likelihood):
    def call_methods(mean, y):
        quantile = None if isinstance(likelihood, lk.Categorical) else likelihood.quantile(mean, mean, y / 2)
        return (
            likelihood.expected_log_prob(mean, mean, y),
            likelihood.predictive_log_prob(mean, mean, y),
            (quantile, likelihood.predictive_moments(mean, mean), likelihood.latent_scales(y[None], y[None] > 0)),
        )

    mean = np.ones(likelihood.num_latent).squeeze()
    with jax.numpy_rank_promotion("raise"):
        assert jax.eval_shape(call_methods, gp.asarray(mean), gp.asarray(1))[0].shape == ()
