"""Kernels that do not depend on the values of their inputs."""

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._data.validation import TableLike
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._base import AbstractKernel
from ._spectral import SpectralSample


class Constant(AbstractKernel):
    """k(x, x') = variance. A number in a sum or a product of kernels is converted to this kernel.

    Args:
        variance: The prior variance of the constant function.
    """

    variance: Parameter

    def __init__(self, variance: TableLike = 1.0) -> None:
        self.variance = to_positive_parameter(variance, "variance")

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        return jnp.broadcast_to(self.variance.value, (len(A), len(B)))

    def variances(self, X: Inputs) -> RowValues:
        return jnp.broadcast_to(self.variance.value, len(X))

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        frequency = jnp.zeros((num_samples, num_features), jnp.float64)
        return SpectralSample(frequency, jnp.broadcast_to(self.variance.value, num_samples))


class White(AbstractKernel):
    """White noise in the latent function: k(X) = variance · I, and k(X1, X2) = 0 even for equal rows.

    Args:
        variance: The variance of the noise.
    """

    variance: Parameter

    def __init__(self, variance: TableLike = 1.0) -> None:
        self.variance = to_positive_parameter(variance, "variance")

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        return jnp.zeros((len(A), len(B)), jnp.float64)

    def variances(self, X: Inputs) -> RowValues:
        return jnp.broadcast_to(self.variance.value, len(X))
