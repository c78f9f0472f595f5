"""The kernel on unordered levels."""

import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._data.validation import TableLike
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.precision import float64
from .._utils.random import sample_uniform
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._base import AbstractKernel, broadcast_to_columns
from ._distance import sum_over_columns
from ._spectral import SpectralSample


class Categorical(AbstractKernel):
    """k = variance · exp(−Σₖ [xₖ ≠ x'ₖ] / ℓₖ²), on columns of text, categories, booleans or integer codes.

    It is `RBF` on the one-hot encoding of each column. Any two levels of column k have the correlation
    exp(−1 / ℓₖ²), so a short lengthscale makes them independent and a long one makes the column irrelevant.
    A level that is absent from the data is predicted from what all levels share.

    Args:
        lengthscale: A dimensionless scalar, or one value for each column.
        variance: The prior variance of the function.
    """

    lengthscale: Parameter
    variance: Parameter

    def __init__(self, lengthscale: TableLike = 1.0, variance: TableLike = 1.0) -> None:
        self.lengthscale = to_positive_parameter(lengthscale, "lengthscale", max_ndim=1)
        self.variance = to_positive_parameter(variance, "variance")

    @classmethod
    def scaled_to(cls, center: Array, std: Array, variance: Array) -> Self:
        return cls(jnp.full(len(std), math.sqrt(2 * len(std)), jnp.float64), variance)

    def get_index_columns(self, num_features: int) -> Mapping[int, int | None]:
        return dict.fromkeys(range(num_features))

    def _compute_rates(self, num_features: int) -> Array:
        return broadcast_to_columns(self.lengthscale, "lengthscale", num_features) ** -2

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        distances = sum_over_columns(_weight_mismatch, *jax.lax.stop_gradient((A, B)), self._compute_rates(A.shape[1]))
        return jnp.exp(jnp.log(self.variance.value) - distances)

    def variances(self, X: Inputs) -> RowValues:
        self._compute_rates(X.shape[1])  # Validates the number of columns.
        return jnp.broadcast_to(self.variance.value, len(X))

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        # For an integer δ and ω uniform on (−π, π), E[cos(ω δ)] = [δ = 0]. The shared part has ω = 0.
        selector, phase = float64(sample_uniform(key, (2, num_samples, num_features)))
        is_shared = selector < jnp.exp(-self._compute_rates(num_features))[None, :]
        frequency = jnp.where(is_shared, 0, math.pi * (2 * phase - 1))
        return SpectralSample(frequency, jnp.broadcast_to(self.variance.value, num_samples))


def _weight_mismatch(difference: Array, rate: Array) -> Array:
    """Codes are integers, so this is rate · [difference ≠ 0]. Unlike a comparison, it propagates NaN."""
    return rate * jnp.minimum(jnp.abs(difference), 1)
