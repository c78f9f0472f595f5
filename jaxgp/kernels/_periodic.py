"""Periodic and quasi-periodic kernels."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._data.validation import TableLike
from .._parameters.parameter import Parameter, to_positive_parameter, to_real_parameter
from .._utils.precision import float64
from .._utils.random import sample_normal
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._base import AbstractKernel, broadcast_to_columns
from ._distance import compute_squared_distances, evaluate_periodic, sum_over_columns
from ._spectral import SpectralSample, sample_mixture


class Periodic(AbstractKernel):
    """k = variance · exp(−2 Σₖ sin²(π (xₖ − x'ₖ) / periodₖ) / lengthscaleₖ²).

    Args:
        lengthscale: The dimensionless smoothness within one period: a scalar, or one value for each column.
            It equals scikit-learn's `length_scale`, and is twice the lengthscale of GPflow's base kernel.
        variance: The prior variance of the function.
        period: A scalar, or one value for each column.

    References:
        MacKay (1998). Introduction to Gaussian processes.
    """

    lengthscale: Parameter
    variance: Parameter
    period: Parameter

    _input_unit_fields: ClassVar[tuple[str, ...]] = ("period",)

    def __init__(self, lengthscale: TableLike = 1.0, variance: TableLike = 1.0, period: TableLike = 1.0) -> None:
        self.lengthscale = to_positive_parameter(lengthscale, "lengthscale", max_ndim=1)
        self.variance = to_positive_parameter(variance, "variance")
        self.period = to_positive_parameter(period, "period", max_ndim=1)

    @classmethod
    def scaled_to(cls, center: Array, std: Array, variance: Array) -> Self:
        return cls(jnp.full_like(std, math.sqrt(len(std))), variance, period=std)

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        # An RBF kernel on the embedding of each column in a circle, and therefore positive semidefinite.
        frequency = 1 / broadcast_to_columns(self.period, "period", A.shape[1])
        lengthscale = broadcast_to_columns(self.lengthscale, "lengthscale", A.shape[1])
        r2 = evaluate_periodic(
            lambda: sum_over_columns(_square_chord, A, B, frequency, lengthscale),
            lambda a, b: compute_squared_distances(_embed_on_circle(a), _embed_on_circle(b), jnp.tile(lengthscale, 2)),
            A,
            B,
            frequency,
        )
        return self.variance.value * jnp.exp(-0.5 * r2)

    def variances(self, X: Inputs) -> RowValues:
        return jnp.broadcast_to(self.variance.value, len(X))

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        # exp((cos θ − 1) / ℓ²) is the characteristic function of a difference of two Poisson variables.
        rate = 0.5 / broadcast_to_columns(self.lengthscale, "lengthscale", num_features) ** 2
        first, second = jax.random.poisson(
            key, rate.astype(jnp.float32)[None, None, :], (2, num_samples, num_features), jnp.int32
        )
        frequency = (
            2 * math.pi * float64(first - second) / broadcast_to_columns(self.period, "period", num_features)[None, :]
        )
        return SpectralSample(frequency, jnp.broadcast_to(self.variance.value, num_samples))


class Cosine(AbstractKernel):
    """k = variance · cos(2π Σₖ (xₖ − x'ₖ) / periodₖ). A sinusoid with random amplitude and phase.

    Args:
        period: A scalar, or one value for each column.
        variance: The prior variance of the function.
    """

    period: Parameter
    variance: Parameter

    _input_unit_fields: ClassVar[tuple[str, ...]] = ("period",)

    def __init__(self, period: TableLike = 1.0, variance: TableLike = 1.0) -> None:
        self.period = to_positive_parameter(period, "period", max_ndim=1)
        self.variance = to_positive_parameter(variance, "variance")

    @classmethod
    def scaled_to(cls, center: Array, std: Array, variance: Array) -> Self:
        return cls(std * len(std), variance)

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        frequency = 1 / broadcast_to_columns(self.period, "period", A.shape[1])
        return self.variance.value * _compute_cosine(A, B, frequency)

    def variances(self, X: Inputs) -> RowValues:
        return jnp.broadcast_to(self.variance.value, len(X))

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        frequency = 2 * math.pi / broadcast_to_columns(self.period, "period", num_features)
        weight = jnp.broadcast_to(self.variance.value, num_samples)
        return SpectralSample(jnp.broadcast_to(frequency, (num_samples, num_features)), weight)


class SpectralMixture(AbstractKernel):
    """k = Σ_q variance_q · exp(−r_q² / 2) · cos(2π frequency_q · (x − x')), with a Gaussian mixture spectrum.

    Args:
        lengthscale: The lengthscale of each of the q components: a scalar, (q,) or (q, d).
        variance: The variance of each component: a scalar or (q,).
        frequency: The mean frequency of each component, in cycles per unit of x: a scalar, (q,) or (q, d).

    Raises:
        ValueError: If the arguments have different numbers of components.

    References:
        Wilson and Adams (2013). Gaussian process kernels for pattern discovery and extrapolation.
    """

    lengthscale: Parameter
    variance: Parameter
    frequency: Parameter

    _per_column_ndim: ClassVar[int | None] = 2

    def __init__(self, lengthscale: TableLike = 1.0, variance: TableLike = 1.0, frequency: TableLike = 1.0) -> None:
        self.lengthscale = to_positive_parameter(lengthscale, "lengthscale", max_ndim=2)
        self.variance = to_positive_parameter(variance, "variance", max_ndim=1)
        self.frequency = to_real_parameter(frequency, "frequency", max_ndim=2)
        shapes = self.lengthscale.shape, self.variance.shape, self.frequency.shape
        if len({shape[0] for shape in shapes if shape}) > 1:
            raise ValueError(f"lengthscale, variance and frequency must have equal leading axes, got shapes {shapes}.")

    @classmethod
    def scaled_to(cls, center: Array, std: Array, variance: Array) -> Self:
        lengthscale, cycles = std * math.sqrt(len(std)), float64([0.01, 0.25, 0.5, 1.0])[:, None]
        return cls(jnp.tile(lengthscale, (4, 1)), jnp.full(4, variance / 4), cycles / lengthscale[None, :])

    def get_initial_values(self, center: Array, std: Array, variance: Array) -> dict[str, Any]:
        count = len(self._broadcast_components(len(std))[1])
        lengthscale = jnp.tile(std * math.sqrt(len(std)), (count, 1))
        return {"lengthscale": lengthscale, "variance": jnp.full(count, variance / count)}

    def _broadcast_components(
        self, num_features: int
    ) -> tuple[Float[Array, "q d"], Float[Array, " q"], Float[Array, "q d"]]:
        lengthscale, frequency = (
            broadcast_to_columns(parameter, name, num_features)
            if len(parameter.shape) == 2
            else parameter.value.reshape(-1, 1)
            for parameter, name in ((self.lengthscale, "lengthscale"), (self.frequency, "frequency"))
        )
        variance = self.variance.value.reshape(-1, 1)
        shape = jnp.broadcast_shapes(lengthscale.shape, variance.shape, frequency.shape, (1, num_features))
        lengthscale, variance, frequency = (jnp.broadcast_to(x, shape) for x in (lengthscale, variance, frequency))
        return lengthscale, variance[:, 0], frequency

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        terms = [
            variance * jnp.exp(-0.5 * compute_squared_distances(A, B, lengthscale)) * _compute_cosine(A, B, frequency)
            for lengthscale, variance, frequency in zip(*self._broadcast_components(A.shape[1]), strict=True)
        ]
        return sum(terms[1:], terms[0])

    def variances(self, X: Inputs) -> RowValues:
        return jnp.broadcast_to(self._broadcast_components(X.shape[1])[1].sum(), len(X))

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        lengthscale, variance, frequency = (array[:, None] for array in self._broadcast_components(num_features))
        key, component_key = jax.random.split(key)
        frequency = 2 * math.pi * frequency + sample_normal(key, (num_samples, num_features))[None] / lengthscale
        return sample_mixture(component_key, frequency, jnp.broadcast_to(variance, frequency.shape[:2]))


def _embed_on_circle(phases: Array) -> Array:
    return jnp.column_stack([jnp.cos(phases), jnp.sin(phases)])


def _square_chord(difference: Array, frequency: Array, lengthscale: Array) -> Array:
    return (2 / lengthscale * jnp.sin(math.pi * frequency * difference)) ** 2


def _compute_cosine(A: InducingInputs, B: Inputs, frequency: Float[Array, " d"]) -> CrossCovariance:
    """Compute cos(2π frequency · (a − b)). The angle difference identity takes O(m + n) cosines instead of m n."""
    return evaluate_periodic(
        lambda: jnp.cos(sum_over_columns(jnp.multiply, A, B, 2 * math.pi * frequency)),
        lambda a, b: _embed_on_circle(a.sum(1)) @ _embed_on_circle(b.sum(1)).T,
        A,
        B,
        frequency,
    )
