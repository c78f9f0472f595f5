"""A kernel on learned features."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import Array

from .._data.validation import Label
from .._utils.precision import apply_to_rows
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._base import AbstractKernel, validate_kernel


class Deep(AbstractKernel):
    """k(x, x') = kernel(features(x), features(x')).

    Args:
        features: Any function of one row, from (d,) to (p,). The arrays of a module, such as
            `eqx.nn.MLP`, are trained with the rest of the model.
        kernel: The kernel on the features. Inducing inputs stay in the original space.

    Raises:
        TypeError: If `features` is not callable or `kernel` is not a kernel instance.

    References:
        Wilson, Hu, Salakhutdinov and Xing (2016). Deep kernel learning.
    """

    features: Callable[[Array], Any]
    kernel: AbstractKernel

    def __init__(self, features: Callable[[Array], Any], kernel: AbstractKernel) -> None:
        if not callable(features) or isinstance(features, AbstractKernel):
            raise TypeError(f"features must be a function or a network, not {type(features).__name__}.")
        self.features = features
        self.kernel = validate_kernel(kernel)

    def _select_labels(self, labels: Sequence[Label] | None) -> None:
        return None

    def _compute_features(self, X: Inputs) -> Array:
        return apply_to_rows(self.features, X).reshape(len(X), -1)

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        return self.kernel.cross(self._compute_features(A), self._compute_features(B))

    def variances(self, X: Inputs) -> RowValues:
        return self.kernel.variances(self._compute_features(X))
