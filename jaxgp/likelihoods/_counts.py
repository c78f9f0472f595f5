"""Likelihoods for counts with mean exp(f)."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

from .._data.validation import TableLike
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.precision import float64
from .._utils.typing import RowValues, Scalar
from ._base import Latent, Likelihood, RowWeights
from ._incomplete_beta import compute_beta_cdf
from ._quadrature import compute_step_expectation, invert_cdf
from ._sampling import sample_log_gamma, sample_poisson

_MIN_DISPERSION = 1e-40
"""At this dispersion, the negative binomial CDF equals the Poisson CDF to float64 precision."""


class _AbstractCountLikelihood(Likelihood):
    """The negative binomial family, in which Poisson has dispersion 0."""

    support: ClassVar[str] = "non-negative integers"

    @abc.abstractmethod
    def _get_dispersion(self) -> Scalar:
        """Return the c in Var[y | f] = mean + c · mean²."""

    def supports(self, y: Any) -> Any:
        """Return whether each target is a non-negative integer."""
        return (y >= 0) & (y % 1 == 0)

    def estimate_latent(self, y: RowValues, keep: RowWeights) -> RowValues:
        """Return log(y + ½)."""
        return jnp.log(y + 0.5)

    def predictive_moments(self, mean: Latent, variance: Latent) -> tuple[Array, Array]:
        """Compute the mean and variance of y in closed form, from the log-normal moments of exp(f)."""
        rate = jnp.exp(mean + variance / 2)
        return rate, rate + rate**2 * (jnp.expm1(variance) + self._get_dispersion() * jnp.exp(variance))

    def quantile(self, mean: Latent, variance: Latent, probability: Scalar) -> Scalar:
        """Find the smallest count whose predictive CDF is at least `probability`."""
        rate = jnp.exp(mean)
        scale = jnp.sqrt(1 + rate + (variance + self._get_dispersion()) * rate**2)
        quantile = invert_cdf(
            lambda y: self._compute_predictive_cdf(mean, variance, y), probability, rate, scale, is_integer=True
        )
        return jnp.maximum(quantile, 0)

    def _compute_predictive_cdf(self, mean: Scalar, variance: Scalar, y: Scalar) -> Scalar:
        """Compute E[P(Y ≤ y | f)] for f ~ N(mean, variance) and an integer `y`."""
        dispersion = jnp.maximum(self._get_dispersion(), float64(_MIN_DISPERSION))
        shape = jnp.maximum(y, 0) + 1

        def compute_cdf(f: Array) -> Array:
            return compute_beta_cdf(1 / dispersion, shape, jnp.exp(-f) / dispersion)

        step_width = jnp.sqrt(1 / shape + dispersion + dispersion**2)
        return jnp.where(y < 0, 0, compute_step_expectation(compute_cdf, mean, variance, jnp.log(shape), step_width))


class Poisson(_AbstractCountLikelihood):
    """Counts y ~ Poisson(exp f)."""

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute y f − exp(f) − log y!."""
        return y * f - jnp.exp(f) - gammaln(float64(y) + 1)

    def expected_log_prob(self, mean: Latent, variance: Latent, y: Scalar) -> Scalar:
        """Compute y · mean − exp(mean + variance / 2) − log y!."""
        return y * mean - jnp.exp(mean + variance / 2) - gammaln(y + 1)

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw a count with mean exp(f)."""
        return sample_poisson(key, jnp.exp(float64(f)))

    def _get_dispersion(self) -> Scalar:
        return float64(0)


class NegativeBinomial(_AbstractCountLikelihood):
    """Counts with mean μ = exp f and variance μ + dispersion · μ².

    Args:
        dispersion: A positive scalar or a `Parameter`. The limit at 0 is `Poisson`.
    """

    dispersion: Parameter

    def __init__(self, dispersion: TableLike = 0.5) -> None:
        self.dispersion = to_positive_parameter(dispersion, "dispersion")

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute log[Γ(y + r) / (Γ(r) y!) · μʸ rʳ / (μ + r)ʸ⁺ʳ], with r = 1 / dispersion."""
        concentration, y = 1 / self.dispersion.value, float64(y)
        log_odds = f - jnp.log(concentration)
        log_binomial = gammaln(y + concentration) - gammaln(concentration) - gammaln(y + 1)
        return log_binomial + y * log_odds - (y + concentration) * jnp.logaddexp(log_odds, 0)

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw a Poisson count whose rate is gamma-distributed with mean exp(f)."""
        rate_key, count_key = jax.random.split(key)
        return sample_poisson(count_key, jnp.exp(f + sample_log_gamma(rate_key, 1 / self.dispersion.value)))

    def _get_dispersion(self) -> Scalar:
        return self.dispersion.value
