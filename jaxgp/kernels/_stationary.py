"""Kernels that are functions of r² = Σₖ (xₖ − x'ₖ)² / ℓₖ²."""

import abc
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._data.validation import TableLike
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.precision import float64
from .._utils.random import sample_normal
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues, Values
from ._base import AbstractKernel, broadcast_to_columns
from ._distance import compute_squared_distances
from ._spectral import SpectralSample


class Stationary(AbstractKernel):
    """The base class of kernels that depend only on r² = Σₖ (xₖ − x'ₖ)² / ℓₖ². A subclass defines `covariance`.

    Args:
        lengthscale: A scalar, or one value for each column.
        variance: The prior variance of the function.
    """

    lengthscale: Parameter
    variance: Parameter

    _input_unit_fields: ClassVar[tuple[str, ...]] = ("lengthscale",)
    _is_smooth: ClassVar[bool] = False  # Whether `covariance` is known to have a bounded derivative at r2 = 0.

    def __init__(self, lengthscale: TableLike = 1.0, variance: TableLike = 1.0) -> None:
        self.lengthscale = to_positive_parameter(lengthscale, "lengthscale", max_ndim=1)
        self.variance = to_positive_parameter(variance, "variance")

    @abc.abstractmethod
    def covariance(self, r2: Values) -> Values:
        """Compute the covariance elementwise.

        Args:
            r2: Squared distances, scaled by the lengthscales.

        Returns:
            The covariance, including the factor `variance`, with the shape of `r2`.
        """

    def get_initial_values(self, center: Array, std: Array, variance: Array) -> dict[str, Any]:
        values = super().get_initial_values(center, std, variance)
        is_from_subclass = isinstance(values["lengthscale"], Parameter)
        return values if is_from_subclass else values | {"lengthscale": std * math.sqrt(len(std))}

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        lengthscale = broadcast_to_columns(self.lengthscale, "lengthscale", A.shape[1])
        return self.covariance(compute_squared_distances(A, B, lengthscale, is_smooth=self._is_smooth))

    def variances(self, X: Inputs) -> RowValues:
        broadcast_to_columns(self.lengthscale, "lengthscale", X.shape[1])  # Validates the number of columns.
        return jnp.broadcast_to(self.covariance(float64([[0]]))[0], len(X))


class _AbstractScaleMixture(Stationary, init=False):
    """A kernel E[exp(−τ r² / 2)] over a precision τ, whose spectrum is a scale mixture of Gaussians."""

    _is_smooth: ClassVar[bool] = True

    @abc.abstractmethod
    def _sample_precision(self, key: PRNGKeyArray, num_samples: int) -> Float[Array, " num_samples"]: ...

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        key, precision_key = jax.random.split(key)
        lengthscale = broadcast_to_columns(self.lengthscale, "lengthscale", num_features)
        scale = jnp.sqrt(self._sample_precision(precision_key, num_samples))[:, None] / lengthscale[None, :]
        return SpectralSample(
            scale * sample_normal(key, (num_samples, num_features)), jnp.broadcast_to(self.variance.value, num_samples)
        )


class RBF(_AbstractScaleMixture, init=False):
    """k = variance · exp(−r² / 2). Samples are infinitely differentiable.

    Args:
        lengthscale: A scalar, or one value for each column.
        variance: The prior variance of the function.

    References:
        Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2.
    """

    def covariance(self, r2: Values) -> Values:
        # With the variance inside the exponential, reverse mode stores one residual array instead of two.
        return jnp.exp(jnp.log(self.variance.value) - 0.5 * r2)

    def _sample_precision(self, key: PRNGKeyArray, num_samples: int) -> Float[Array, " num_samples"]:
        return jnp.ones(num_samples, jnp.float64)


class Matern12(_AbstractScaleMixture, init=False):
    """k = variance · exp(−r). Samples are continuous but not differentiable.

    Args:
        lengthscale: A scalar, or one value for each column.
        variance: The prior variance of the function.

    References:
        Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2.
    """

    _is_smooth: ClassVar[bool] = False

    def covariance(self, r2: Values) -> Values:
        return _compute_matern(1, r2, jnp.log(self.variance.value))

    def _sample_precision(self, key: PRNGKeyArray, num_samples: int) -> Float[Array, " num_samples"]:
        return _sample_inverse_chi_squared(key, num_samples, 1)


class Matern32(_AbstractScaleMixture, init=False):
    """k = variance · (1 + √3 r) exp(−√3 r). Samples are once differentiable.

    Args:
        lengthscale: A scalar, or one value for each column.
        variance: The prior variance of the function.

    References:
        Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2.
    """

    def covariance(self, r2: Values) -> Values:
        return _compute_matern(3, r2, jnp.log(self.variance.value))

    def _sample_precision(self, key: PRNGKeyArray, num_samples: int) -> Float[Array, " num_samples"]:
        return _sample_inverse_chi_squared(key, num_samples, 3)


class Matern52(_AbstractScaleMixture, init=False):
    """k = variance · (1 + √5 r + 5r²/3) exp(−√5 r). Samples are twice differentiable.

    Args:
        lengthscale: A scalar, or one value for each column.
        variance: The prior variance of the function.

    References:
        Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2.
    """

    def covariance(self, r2: Values) -> Values:
        return _compute_matern(5, r2, jnp.log(self.variance.value))

    def _sample_precision(self, key: PRNGKeyArray, num_samples: int) -> Float[Array, " num_samples"]:
        return _sample_inverse_chi_squared(key, num_samples, 5)


class RationalQuadratic(_AbstractScaleMixture):
    """k = variance · (1 + r² / 2α)^−α. A scale mixture of RBF kernels, which tends to `RBF` as α → ∞.

    Args:
        lengthscale: A scalar, or one value for each column.
        variance: The prior variance of the function.
        alpha: The shape parameter α of the gamma distribution of inverse squared lengthscales.

    References:
        Rasmussen and Williams (2006). Gaussian Processes for Machine Learning, section 4.2.
    """

    alpha: Parameter

    def __init__(self, lengthscale: TableLike = 1.0, variance: TableLike = 1.0, alpha: TableLike = 1.0) -> None:
        super().__init__(lengthscale, variance)
        self.alpha = to_positive_parameter(alpha, "alpha")

    def covariance(self, r2: Values) -> Values:
        alpha = self.alpha.value
        return self.variance.value * jnp.exp(-alpha * jnp.log1p(r2 / (2 * alpha)))

    def _sample_precision(self, key: PRNGKeyArray, num_samples: int) -> Float[Array, " num_samples"]:
        alpha = self.alpha.value
        return float64(jax.random.gamma(key, alpha.astype(jnp.float32), (num_samples,), jnp.float32)) / alpha


def _sample_inverse_chi_squared(
    key: PRNGKeyArray, num_samples: int, degrees_of_freedom: int
) -> Float[Array, " num_samples"]:
    return 1 / ((sample_normal(key, (num_samples, degrees_of_freedom)) ** 2).mean(1) + math.ulp(1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _compute_matern(degrees_of_freedom: int, r2: Values, log_variance: Values) -> Values:
    """The Matérn covariance with smoothness ν = degrees_of_freedom / 2."""
    r = math.sqrt(degrees_of_freedom) * _compute_safe_sqrt(r2)  # For one column, XLA simplifies the root to abs.
    polynomial, normalizer = {1: (float64(1), 1), 3: (1 + r, 1), 5: (3 + r * (3 + r), 3)}[degrees_of_freedom]
    return polynomial * jnp.exp(log_variance - math.log(normalizer) - r)


@_compute_matern.defjvp
def _compute_matern_jvp(
    degrees_of_freedom: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Values, Values]:
    """Compute the tangent as a multiple of the value. The derivative in r2 is finite at zero unless ν = 1/2."""
    value, r2 = _compute_matern(degrees_of_freedom, *primals), primals[0]
    r = math.sqrt(degrees_of_freedom) * _compute_safe_sqrt(r2)
    log_derivative = {
        1: -_compute_sqrt_derivative(r),
        3: -1.5 / (1 + r),
        5: -2.5 * (1 + r) / (3 * (1 + r) + 5 * r2),
    }[degrees_of_freedom]
    r2_tangent, log_variance_tangent = tangents
    return value, value * (log_variance_tangent + log_derivative * r2_tangent)


@jax.custom_jvp
def _compute_safe_sqrt(square: Values) -> Values:
    return jnp.sqrt(square)


def _compute_sqrt_derivative(root: Values) -> Values:
    """The derivative of the square root, given its value. It is defined as 0 at 0, where it is unbounded."""
    return jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0)


_compute_safe_sqrt.defjvps(lambda tangent, root, _: tangent * _compute_sqrt_derivative(root))
