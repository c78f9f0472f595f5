"""The kernel on a categorical output index."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._data.validation import TableLike, validate_integer
from .._linalg import eye
from .._parameters.parameter import Parameter, to_positive_parameter, to_real_parameter
from .._utils.precision import float64
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._base import AbstractKernel


class Coregion(AbstractKernel):
    """Correlated outputs: k(i, j) = (W Wᵀ + diag(variance))ᵢⱼ, on one column that holds the output's index.

    `RBF().on(0, 1) * Coregion(3).on(2)` is the intrinsic coregionalization model (ICM), and a sum of
    such products is the linear model of coregionalization (LMC).

    Args:
        num_outputs: The index runs from 0 to `num_outputs - 1`.
        rank: The number of columns of W.
        weights: W, as (num_outputs, rank). The default gives weak initial correlations.
        variance: The independent variance of each output: a scalar or (num_outputs,).

    Raises:
        ValueError: If the shape of `weights` or `variance` does not match `num_outputs`.

    References:
        Álvarez, Rosasco and Lawrence (2012). Kernels for vector-valued functions: a review.
    """

    weights: Parameter
    variance: Parameter

    _per_column_ndim: ClassVar[int | None] = None

    def __init__(
        self, num_outputs: int, rank: int = 1, *, weights: TableLike = None, variance: TableLike = 1.0
    ) -> None:
        shape = validate_integer(num_outputs, "num_outputs"), validate_integer(rank, "rank")
        self.variance = to_positive_parameter(variance, "variance", max_ndim=1)
        if self.variance.shape not in ((), shape[:1]):
            raise ValueError(f"variance has shape {self.variance.shape}, but num_outputs is {num_outputs}.")
        if not isinstance(variance, Parameter):
            self.variance = to_positive_parameter(
                jnp.broadcast_to(self.variance.value, num_outputs), "variance", max_ndim=1
            )
        if weights is None:
            # A cosine basis breaks the symmetry: equal columns would receive equal gradients at every step.
            basis = np.cos(np.pi * np.outer(np.arange(num_outputs) + 0.5, np.arange(rank)) / num_outputs)
            scale = jnp.sqrt(self.variance.value).reshape(-1, 1)
            weights = Parameter(0.5 * scale * float64(basis), scale=scale)
        self.weights = to_real_parameter(weights, "weights", max_ndim=2)
        if len(self.weights.shape) != 2 or self.weights.shape[0] != num_outputs:
            raise ValueError(f"weights has shape {self.weights.shape}, but ({num_outputs}, rank) is expected.")

    @property
    def covariance(self) -> Float[Array, "outputs outputs"]:
        """The (num_outputs, num_outputs) covariance between the outputs, W Wᵀ + diag(variance)."""
        W = self.weights.value
        return W @ W.T + eye(len(W)) * self.variance.value.reshape(1, -1)

    def get_initial_values(self, center: Array, std: Array, variance: Array) -> dict[str, Any]:
        return vars(Coregion(*self.weights.shape, variance=variance))

    def get_index_columns(self, num_features: int) -> dict[int, int]:
        if num_features != 1:
            raise ValueError(f"Coregion takes one index column, got {num_features}. Select it with `.on(column)`.")
        return {0: self.weights.shape[-2]}

    def _encode_one_hot(self, X: Inputs) -> Float[Array, "n outputs"]:
        matches = jnp.arange(self.get_index_columns(X.shape[1])[0])[None, :] == X
        # Traced indices cannot be validated, so an invalid index gives NaN.
        return jnp.where(matches.any(1, keepdims=True), float64(matches), jnp.nan)

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        return self._encode_one_hot(A) @ self.covariance @ self._encode_one_hot(B).T

    def variances(self, X: Inputs) -> RowValues:
        return self._encode_one_hot(X) @ jnp.diagonal(self.covariance)
