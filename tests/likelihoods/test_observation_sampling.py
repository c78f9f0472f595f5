"""Draws of observations against SciPy's distribution functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxgp as gp
from jaxgp import likelihoods as lk

SAMPLE_COUNT = 20_000


class Geometric(lk.Likelihood):
    """The number of failures before the first success, with mean exp(f)."""

    def log_prob(self, f, y):
        return y * f - (y + 1) * jax.nn.softplus(f)

    def moments(self, f):
        return jnp.exp(f), jnp.exp(f) + jnp.exp(2 * f)

    def cdf(self, f, y):
        return jnp.where(y < 0, 0, 1 - jax.nn.sigmoid(f) ** (jnp.floor(y) + 1))


class Logistic(lk.Likelihood):
    def log_prob(self, f, y):
        return jax.nn.log_sigmoid(y - f) + jax.nn.log_sigmoid(f - y)

    def moments(self, f):
        return f, jnp.full_like(f, np.pi**2 / 3)

    def cdf(self, f, y):
        return jax.nn.sigmoid(y - f)


@jax.jit
def draw_samples(likelihood, f):
    return jax.vmap(likelihood.sample, (0, None))(jax.random.split(jax.random.key(0), SAMPLE_COUNT), f)


@pytest.mark.parametrize(
    ("likelihood", "f", "expected"),
    [
        (lk.Gaussian(0.25), 1, stats.norm(1, 0.5)),
        (lk.LogNormal(0.25), 1, stats.lognorm(0.5, scale=np.e)),
        (lk.StudentT(0.8, 3), 1, stats.t(3, 1, 0.8)),
        (lk.Heteroscedastic(0.25), [1, 2], stats.norm(1, 0.5 * np.e)),
        (lk.Bernoulli(), 1, stats.bernoulli(special.ndtr(1))),
        (lk.Categorical(3), np.log([2, 5, 3]), stats.rv_discrete(values=([0, 1, 2], [0.2, 0.5, 0.3]))()),
        *[(lk.Gamma(k), 1, stats.gamma(k, scale=np.e / k)) for k in (0.05, 4, 1e12)],
        *[(lk.Poisson(), np.log(rate), stats.poisson(rate)) for rate in (1e-30, 0.3, 40, 150, 1e8, 1e12)],
        (lk.NegativeBinomial(0.4), 1, stats.nbinom(2.5, 2.5 / (2.5 + np.e))),
        *[(lk.Binomial(n), f, stats.binom(n, special.ndtr(f))) for n, f in [(0, 0), (9, 1), (10**9, -5), (10**9, 1)]],
        (Geometric(), 1, stats.geom(special.expit(-1), loc=-1)),
        (Logistic(), 1, stats.logistic(1)),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, lk.Likelihood) else "",
)
def test_sample_matches_scipy(likelihood, f, expected):
    samples = np.sort(draw_samples(likelihood, gp.asarray(f)))
    assert samples.dtype == np.float64 and likelihood.supports(samples).all()
    assert hasattr(expected.dist, "pdf") or (samples % 1 == 0).all()
    points = samples[::50]
    empirical_cdf = np.searchsorted(samples, points, side="right") / SAMPLE_COUNT
    # By the Dvoretzky–Kiefer–Wolfowitz inequality, correct draws exceed this with probability below 7e-4.
    assert np.abs(empirical_cdf - expected.cdf(points)).max() < 2 / SAMPLE_COUNT**0.5


def test_sample_error_names_missing_methods():
    class Unnormalized(lk.Likelihood):
        def log_prob(self, f, y):
            return -abs(y - f)

    with pytest.raises(NotImplementedError, match=r"Define Unnormalized\.sample\(key, f\) or \.cdf"):
        draw_samples(Unnormalized(), gp.asarray(0))
