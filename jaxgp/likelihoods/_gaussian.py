"""Likelihoods that are Gaussian in the targets or in their logarithms, for which conditioning has a closed form."""

import abc
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from .._data.dataset import compute_masked_mean_std
from .._data.validation import TableLike, to_numeric_array, to_numpy_if_concrete
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.compat import normal_log_density, normal_quantile
from .._utils.precision import float64
from .._utils.random import sample_normal
from .._utils.typing import Values
from ._base import Likelihood

Targets = Float[Array, "n *p"]
TargetWeights = Shaped[Array, "n ..."]
"""A mask or frequency weights, for each row or for each entry of the targets."""

INITIAL_NOISE_FRACTION = 0.1
_MIN_NOISE_FRACTION = 1e-10
"""The lower bound that `from_data` puts on noise variance / Var[y]. Below it, rounding error dominates the fit."""


def initialize_noise(std: Values, power: float = 1) -> Parameter:
    """Return the noise variance, raised to `power`, for targets with standard deviation `std`."""
    return Parameter((INITIAL_NOISE_FRACTION * std**2) ** power, lower=(_MIN_NOISE_FRACTION * std**2) ** power)


def _to_noise_parameter(variance: TableLike, name: str) -> Parameter:
    if not isinstance(variance, Parameter):
        values = to_numpy_if_concrete(to_numeric_array(variance, name))
        variance = Parameter(values, frozen=True) if values is not None and not values.any() else variance
    return to_positive_parameter(variance, name, max_ndim=1)


class AbstractGaussian(Likelihood):
    """The base class of `Gaussian` and `LogNormal`: g(y) ~ N(f, variance), where g is fixed and increasing.

    The methods are elementwise, so a row may hold one value per target.

    Args:
        variance: The noise variance of g(y): a scalar, one value per target, or a `Parameter`.
        gradient_variance: The noise variance of observed `gradients=`: a scalar, one value per input column, or a
            `Parameter`.
    """

    variance: Parameter
    gradient_variance: Parameter | None = None

    def __init__(self, variance: TableLike = 1.0, gradient_variance: TableLike = None) -> None:
        self.variance = _to_noise_parameter(variance, "variance")
        self.gradient_variance = (
            None if gradient_variance is None else _to_noise_parameter(gradient_variance, "gradient_variance")
        )

    @classmethod
    @abc.abstractmethod
    def transform_targets(cls, y: Values) -> Values:
        """Transform targets to the scale of f.

        Args:
            y: Targets of any shape.

        Returns:
            g(y).
        """

    @classmethod
    @abc.abstractmethod
    def invert_transform(cls, values: Values) -> Values:
        """Transform values on the scale of f to targets.

        Args:
            values: An array of any shape.

        Returns:
            g⁻¹(values).
        """

    @classmethod
    @abc.abstractmethod
    def compute_log_jacobian(cls, y: Values) -> Values:
        """Compute the term that converts a log density of g(y) to one of y.

        Args:
            y: Targets of any shape.

        Returns:
            log g′(y), with the shape of `y`.
        """

    @property
    def resolution(self) -> Values:
        """The noise variance."""
        return self.variance.value

    @classmethod
    def subtract_offset(cls, y: Values, offset: Values) -> Values:
        """Return g⁻¹(g(y) − offset)."""
        return cls.invert_transform(cls.transform_targets(y) - offset)

    @classmethod
    def scaled_to(cls, y: Targets, keep: TargetWeights) -> Self:
        """Initialize each target's `variance` to 0.1 Var[g(y)], with lower bound 1e-10 Var[g(y)]."""
        return cls(initialize_noise(compute_masked_mean_std(cls.transform_targets(y), keep)[1]))

    def estimate_latent(self, y: Targets, keep: TargetWeights) -> Targets:
        """Return g(y)."""
        return self.transform_targets(y)

    def latent_scales(self, y: Targets, keep: TargetWeights) -> list[tuple[Values, Values]]:
        """Return the mean and variance of g(y), for each target."""
        center, std = compute_masked_mean_std(self.transform_targets(y), keep)
        return [(center, std**2)]

    def log_prob(self, f: Values, y: Values) -> Values:
        """Compute log N(g(y) | f, σ²) + log g′(y), where σ² is the noise variance."""
        return self._compute_log_density(y, f, self.variance.value)

    def moments(self, f: Values) -> tuple[Array, Array]:
        """Compute the mean and variance of y given f."""
        return self.predictive_moments(f, jnp.zeros_like(f))

    def expected_log_prob(self, mean: Values, variance: Values, y: Values, noise: Values | float = 0) -> Values:
        """Compute log N(g(y) | mean, s) + log g′(y) − variance / (2 s), where s is σ² plus the row's known `noise`."""
        noise_variance = self.variance.value + noise
        return self._compute_log_density(y, mean, noise_variance) - 0.5 * variance / noise_variance

    def predictive_log_prob(self, mean: Values, variance: Values, y: Values) -> Values:
        """Compute log N(g(y) | mean, variance + σ²) + log g′(y)."""
        return self._compute_log_density(y, mean, variance + self.variance.value)

    def quantile(self, mean: Values, variance: Values, probability: Values) -> Values:
        """Compute g⁻¹(mean + √(variance + σ²) Φ⁻¹(probability))."""
        return self.invert_transform(mean + jnp.sqrt(variance + self.variance.value) * normal_quantile(probability))

    def sample(self, key: Array, f: Values) -> Values:
        """Draw g⁻¹(f + σ z), where z is standard normal."""
        return self.invert_transform(f + jnp.sqrt(self.variance.value) * sample_normal(key, jnp.shape(f)))

    def _compute_log_density(self, y: Values, mean: Values, variance: Values) -> Values:
        y = float64(y)
        return normal_log_density(self.transform_targets(y), mean, variance) + self.compute_log_jacobian(y)


class Gaussian(AbstractGaussian, init=False):
    """Gaussian noise: y ~ N(f, variance).

    Args:
        variance: The noise variance (not the standard deviation): a scalar, one value per target, or a `Parameter`.
            Zero stays fixed in training, so that the known `noise=` of the rows is all of the noise.
        gradient_variance: The noise variance of observed `gradients=`: a scalar, one value per input column, or a
            `Parameter`.
    """

    @classmethod
    def transform_targets(cls, y: Values) -> Values:
        """Return y."""
        return y

    @classmethod
    def invert_transform(cls, values: Values) -> Values:
        """Return `values`."""
        return values

    @classmethod
    def compute_log_jacobian(cls, y: Values) -> Values:
        """Return zeros."""
        return jnp.zeros_like(y)

    def predictive_moments(self, mean: Values, variance: Values) -> tuple[Array, Array]:
        """Return `mean` and variance + σ²."""
        return mean, variance + self.variance.value


class LogNormal(AbstractGaussian, init=False):
    """Positive targets with multiplicative noise: log y ~ N(f, variance), so exp(f) is the median of y.

    Inference is that of a Gaussian model of log y, so every model accepts it. Objectives and `predict_y` are in the
    units of y.

    Args:
        variance: The noise variance of log y: a scalar, one value per target, or a `Parameter`.
    """

    support: ClassVar[str] = "positive numbers"

    @classmethod
    def transform_targets(cls, y: Values) -> Values:
        """Compute log y."""
        return jnp.log(y)

    @classmethod
    def invert_transform(cls, values: Values) -> Values:
        """Compute exp(values)."""
        return jnp.exp(values)

    @classmethod
    def compute_log_jacobian(cls, y: Values) -> Values:
        """Compute −log y."""
        return -jnp.log(y)

    def supports(self, y: Any) -> Any:
        """Return whether each target is positive."""
        return y > 0

    def predictive_moments(self, mean: Values, variance: Values) -> tuple[Array, Array]:
        """Compute μ = exp(mean + s / 2) and μ² (exp(s) − 1), where s = variance + σ²."""
        total_variance = variance + self.variance.value
        y_mean = jnp.exp(mean + total_variance / 2)
        return y_mean, y_mean**2 * jnp.expm1(total_variance)
