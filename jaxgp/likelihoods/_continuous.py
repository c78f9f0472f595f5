"""Likelihoods with heavy-tailed or input-dependent additive noise."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array

from .._data.dataset import compute_masked_mean_std
from .._data.validation import TableLike
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.compat import normal_cdf, normal_log_density
from .._utils.precision import float64
from .._utils.random import sample_normal
from .._utils.typing import RowValues, Scalar, Values
from ._base import Latent, Likelihood, RowWeights
from ._gaussian import initialize_noise
from ._incomplete_beta import compute_beta_cdf
from ._quadrature import compute_log_expectation, compute_mixture_quantile
from ._sampling import sample_log_gamma


def _compute_robust_moments(y: RowValues, weights: RowWeights) -> tuple[Scalar, Scalar]:
    """Return the median and the normalized median absolute deviation, or the standard deviation if that is zero."""

    def compute_median(values: RowValues) -> Scalar:
        values, sorted_weights = jax.lax.sort((jnp.where(weights > 0, values, jnp.inf), float64(weights)))
        return jnp.where(jnp.cumsum(sorted_weights) > sorted_weights.sum() / 2, values, jnp.inf).min()

    median = compute_median(y)
    std = 1.4826 * compute_median(jnp.abs(y - median))
    return median, jnp.where(std > 0, std, compute_masked_mean_std(y, weights)[1])


class _AbstractAdditiveNoise(Likelihood):
    """y is the first latent function plus noise."""

    @classmethod
    def subtract_offset(cls, y: Values, offset: Values) -> Values:
        """Return y − offset."""
        return y - offset

    def estimate_latent(self, y: RowValues, keep: RowWeights) -> RowValues:
        """Return y."""
        return y


class StudentT(_AbstractAdditiveNoise):
    """Student's t noise, which is robust to outliers: y = f + scale · t.

    Args:
        scale: A positive scalar or a `Parameter`.
        df: The degrees of freedom of t. A Python number above 2 gets the lower bound 2, so that the predictive
            variance stays finite in training.
    """

    scale: Parameter
    df: Parameter

    def __init__(self, scale: TableLike = 1.0, df: TableLike = 4.0) -> None:
        self.scale = to_positive_parameter(scale, "scale")
        self.df = Parameter(df, lower=2) if isinstance(df, int | float) and df > 2 else to_positive_parameter(df, "df")

    @property
    def resolution(self) -> Scalar:
        """The squared scale."""
        return self.scale.value**2

    @classmethod
    def scaled_to(cls, y: RowValues, keep: RowWeights) -> Self:
        """Initialize `scale` from the median absolute deviation of y."""
        return cls(initialize_noise(_compute_robust_moments(y, keep)[1], power=0.5))

    def latent_scales(self, y: RowValues, keep: RowWeights) -> list[tuple[Scalar, Scalar]]:
        """Return the median of y and a robust estimate of its variance."""
        center, std = _compute_robust_moments(y, keep)
        return [(center, std**2)]

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute the log density of Student's t distribution with location f."""
        df, squared_scale = self.df.value, self.df.value * self.scale.value**2
        log_normalizer = gammaln((df + 1) / 2) - gammaln(df / 2) - 0.5 * jnp.log(math.pi * squared_scale)
        return log_normalizer - (df + 1) / 2 * jnp.log1p((y - f) ** 2 / squared_scale)

    def moments(self, f: Latent) -> tuple[Array, Array]:
        """Return f and scale² · df / (df − 2). The variance is infinite for df ≤ 2."""
        df = self.df.value
        return f, jnp.where(df > 2, self.scale.value**2 * df / (df - 2), jnp.inf)

    def quantile(self, mean: Latent, variance: Latent, probability: Scalar) -> Scalar:
        """Invert the predictive CDF numerically."""
        df, scale = self.df.value, self.scale.value

        def compute_cdf(f: Array, y: Array) -> Array:
            tail = 0.5 * compute_beta_cdf(df / 2, 0.5, df / (((y - f) / scale) ** 2 + 1e-200))
            return jnp.where(y < f, tail, 1 - tail)

        return compute_mixture_quantile(compute_cdf, mean, variance, probability, mean, jnp.sqrt(variance + scale**2))

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw f + scale · z / √g, where z is standard normal and g is χ²(df) / df."""
        normal_key, gamma_key = jax.random.split(key)
        log_precision = sample_log_gamma(gamma_key, self.df.value / 2)
        return f + self.scale.value * sample_normal(normal_key, ()) * jnp.exp(-log_precision / 2)


class Heteroscedastic(_AbstractAdditiveNoise):
    """Gaussian noise whose log variance is a second latent function: y ~ N(f₀, variance · exp(f₁)).

    Args:
        variance: The noise variance at f₁ = 0, as a positive scalar or a `Parameter`.
    """

    variance: Parameter

    def __init__(self, variance: TableLike = 1.0) -> None:
        self.variance = to_positive_parameter(variance, "variance")

    @property
    def num_latent(self) -> int:
        """Two: the mean and the log noise factor."""
        return 2

    @property
    def resolution(self) -> Scalar:
        """The noise variance at f₁ = 0."""
        return self.variance.value

    @classmethod
    def scaled_to(cls, y: RowValues, keep: RowWeights) -> Self:
        """Initialize `variance` to 0.1 Var[y], with lower bound 1e-10 Var[y]."""
        return cls(initialize_noise(compute_masked_mean_std(y, keep)[1]))

    def latent_scales(self, y: RowValues, keep: RowWeights) -> list[tuple[Scalar, Scalar]]:
        """Return the mean and variance of y for f₀, and (0, 1) for f₁."""
        center, std = compute_masked_mean_std(y, keep)
        return [(center, std**2), (float64(0), float64(1))]

    def _compute_noise_variance(self, log_factor: Array) -> Array:
        return self.variance.value * jnp.exp(log_factor)

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute log N(y | f₀, variance · exp(f₁))."""
        return normal_log_density(y, f[..., 0], self._compute_noise_variance(f[..., 1]))

    def expected_log_prob(self, mean: Latent, variance: Latent, y: Scalar) -> Scalar:
        """Compute E[log p(y | f)] in closed form."""
        scaled_squared_error = ((y - mean[0]) ** 2 + variance[0]) / self._compute_noise_variance(
            mean[1] - variance[1] / 2
        )
        return -0.5 * (jnp.log(2 * math.pi * self.variance.value) + mean[1] + scaled_squared_error)

    def predictive_log_prob(self, mean: Latent, variance: Latent, y: Scalar) -> Scalar:
        """Integrate over f₀ in closed form and over f₁ by quadrature."""
        return compute_log_expectation(
            lambda g: normal_log_density(y, mean[0], variance[0] + self._compute_noise_variance(g)),
            mean[1],
            variance[1],
        )

    def predictive_moments(self, mean: Latent, variance: Latent) -> tuple[Array, Array]:
        """Compute the mean and variance of y in closed form."""
        return mean[0], variance[0] + self._compute_noise_variance(mean[1] + variance[1] / 2)

    def quantile(self, mean: Latent, variance: Latent, probability: Scalar) -> Scalar:
        """Invert the predictive CDF numerically."""

        def compute_std(g: Array) -> Array:
            return jnp.sqrt(variance[0] + self._compute_noise_variance(g))

        def compute_cdf(g: Array, y: Array) -> Array:
            return normal_cdf((y - mean[0]) / compute_std(g))

        return compute_mixture_quantile(compute_cdf, mean[1], variance[1], probability, mean[0], compute_std(mean[1]))

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw from N(f₀, variance · exp(f₁))."""
        return f[0] + jnp.sqrt(self._compute_noise_variance(f[1])) * sample_normal(key, ())
