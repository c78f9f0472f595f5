"""The gamma likelihood for positive targets."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array

from .._data.dataset import compute_masked_mean_std
from .._data.validation import TableLike
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.precision import float64
from .._utils.typing import RowValues, Scalar, Values
from ._base import Latent, Likelihood, RowWeights
from ._gaussian import INITIAL_NOISE_FRACTION
from ._incomplete_beta import compute_beta_cdf, compute_stirling_error
from ._quadrature import compute_step_expectation, invert_cdf
from ._sampling import sample_log_gamma

_LIMIT_SHAPE = 1e40
"""At this b, the beta CDF I(a, b) at odds x / b equals the gamma CDF P(a, x) to float64 precision."""


class Gamma(Likelihood):
    """Positive targets with mean μ = exp f and variance μ² / concentration.

    Args:
        concentration: The shape parameter k, as a positive scalar or a `Parameter`. At 1, y is exponential.
    """

    concentration: Parameter
    support: ClassVar[str] = "positive numbers"

    def __init__(self, concentration: TableLike = 1.0) -> None:
        self.concentration = to_positive_parameter(concentration, "concentration")

    def supports(self, y: Any) -> Any:
        """Return whether each target is positive."""
        return y > 0

    @classmethod
    def subtract_offset(cls, y: Values, offset: Values) -> Values:
        """Return y exp(−offset)."""
        return y * jnp.exp(-offset)

    @classmethod
    def scaled_to(cls, y: RowValues, keep: RowWeights) -> Self:
        """Initialize 1 / `concentration`, which approximates the noise variance of log y, to 0.1 Var[log y]."""
        return cls(1 / (INITIAL_NOISE_FRACTION * compute_masked_mean_std(jnp.log(y), keep)[1] ** 2))

    def estimate_latent(self, y: RowValues, keep: RowWeights) -> RowValues:
        """Return log y."""
        return jnp.log(y)

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute k log(k y / μ) − k y / μ − log y − log Γ(k)."""
        return self.expected_log_prob(f, float64(0), y)

    def expected_log_prob(self, mean: Latent, variance: Latent, y: Scalar) -> Scalar:
        """Compute E[log p(y | f)] in closed form, with Stirling's series so that large k causes no cancellation."""
        concentration, log_y = self.concentration.value, jnp.log(float64(y))
        log_normalizer = 0.5 * jnp.log(concentration / (2 * math.pi)) - compute_stirling_error(concentration) - log_y
        return log_normalizer - concentration * (jnp.expm1(log_y - mean + variance / 2) - (log_y - mean))

    def moments(self, f: Latent) -> tuple[Array, Array]:
        """Return μ and μ² / k."""
        return self.predictive_moments(f, float64(0))

    def predictive_moments(self, mean: Latent, variance: Latent) -> tuple[Array, Array]:
        """Compute the mean and variance of y in closed form, from the log-normal moments of exp(f)."""
        y_mean = jnp.exp(mean + variance / 2)
        return y_mean, y_mean**2 * (jnp.expm1(variance) + jnp.exp(variance) / self.concentration.value)

    def quantile(self, mean: Latent, variance: Latent, probability: Scalar) -> Scalar:
        """Invert the predictive CDF numerically in log y."""
        concentration = self.concentration.value
        log_noise_std = jnp.sqrt(1 / concentration + 1 / concentration**2)

        def compute_predictive_cdf(log_y: Scalar) -> Scalar:
            def compute_cdf(f: Array) -> Array:
                return compute_beta_cdf(concentration, _LIMIT_SHAPE, concentration * jnp.exp(log_y - f) / _LIMIT_SHAPE)

            return compute_step_expectation(compute_cdf, mean, variance, log_y, log_noise_std)

        return jnp.exp(invert_cdf(compute_predictive_cdf, probability, mean, jnp.sqrt(variance + log_noise_std**2)))

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw a gamma variable with mean exp(f)."""
        return jnp.exp(f + sample_log_gamma(key, self.concentration.value))
