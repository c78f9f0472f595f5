"""Values in the data's units for the parameters of a kernel expression that were left at their defaults."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._data.dataset import compute_masked_mean_std
from .._data.validation import to_numpy_if_concrete
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import get_parameters, is_parameter, map_parameters
from .._utils.module import replace
from .._utils.precision import apply_to_rows, float64
from .._utils.typing import Inputs, RowValues, Scalar
from ..kernels import AbstractKernel, Deep, OnColumns, Product, Stationary, Sum
from ..kernels._expression import list_leaves
from .periods import PERIODIC_KERNELS

_TERM_RATIO = 0.1
"""Between the lengthscales, and between the variances, of successive terms on the same columns."""
_TREND_FACTOR = 3.0
"""On the lengthscale and the amplitude of the first of several such terms, so that it can extrapolate a trend."""


class InputStatistics(NamedTuple):
    """A sample of the inputs, and the moments of all of them."""

    X: Inputs
    weights: RowValues
    center: Float[Array, " d"]
    std: Float[Array, " d"]

    def select_columns(self, indices: list[int]) -> "InputStatistics":
        columns = np.array(indices)
        return InputStatistics(self.X[:, columns], self.weights, self.center[columns], self.std[columns])

    def compute_mean_variance(self, kernel: AbstractKernel) -> Scalar:
        """Return the mean of k(x, x), or 1 if it is zero, as for a `Linear` kernel on a constant column."""
        variance = self.weights @ kernel.variances(self.X) / self.weights.sum()
        return jnp.where(variance > 0, variance, 1)


def scale_kernel(kernel: Any, inputs: InputStatistics, variance: Scalar) -> AbstractKernel:
    """Return an instance with about this `variance`. The parameters that were scaled keep `is_default`."""
    if isinstance(kernel, type):
        scaled = kernel.scaled_to(inputs.center, inputs.std, variance)  # type: ignore[attr-defined]
        return map_parameters(lambda parameter: replace(parameter, is_default=True), scaled)
    if not has_defaults(kernel):
        return kernel
    if isinstance(kernel, Sum):
        return _scale_sum(kernel, inputs, variance)
    if isinstance(kernel, Product):
        return _scale_product(kernel, inputs, variance)
    if isinstance(kernel, OnColumns):
        selected = inputs.select_columns(kernel.get_indices(len(inputs.std)))
        return replace(kernel, kernel=scale_kernel(kernel.kernel, selected, variance))
    if isinstance(kernel, Deep):
        features = apply_to_rows(kernel.features, inputs.X).reshape(len(inputs.X), -1)
        statistics = InputStatistics(features, inputs.weights, *compute_masked_mean_std(features, inputs.weights))
        return replace(kernel, kernel=scale_kernel(kernel.kernel, statistics, variance))
    values = kernel.get_initial_values(inputs.center, inputs.std, variance)
    defaults = _get_default_fields(kernel)
    # Under `jit`, `clear_trained_defaults` cannot see the values.
    is_trained = functools.reduce(operator.or_, ((field.raw != 0).any() for field in defaults.values()), False)
    return replace(
        kernel, **{name: _set_default(defaults[name], values[name], is_trained) for name in defaults if name in values}
    )


def has_defaults(kernel: Any) -> bool:
    """Return whether `kernel` is a class, or has a parameter that `scale_kernel` sets."""
    return isinstance(kernel, type) or any(parameter.is_default for parameter in get_parameters(kernel))


def clear_trained_defaults(tree: Any) -> Any:
    """Treat all parameters of a kernel in `tree` as given if training has moved one of them from its default."""

    def clear_flags(node: Any) -> Any:
        defaults = _get_default_fields(node)
        raws = (to_numpy_if_concrete(parameter.raw) for parameter in defaults.values())
        if not any(raw is not None and raw.any() for raw in raws):
            return node
        return replace(node, **{name: replace(parameter, is_default=False) for name, parameter in defaults.items()})

    return jax.tree.map(clear_flags, tree, is_leaf=lambda node: bool(_get_default_fields(node)))


def _get_default_fields(node: Any) -> dict[str, Parameter]:
    fields = vars(node) if isinstance(node, AbstractKernel) else {}
    return {name: field for name, field in fields.items() if is_parameter(field) and field.is_default}


def _set_default(parameter: Parameter, initial: Parameter | Array, is_trained: Array | bool) -> Parameter:
    """Return `initial` with the prior of `parameter`, and also with its value if it `is_trained`."""
    if not isinstance(initial, Parameter):
        if parameter.bound_kind != "lower":
            return parameter
        zeros = jnp.zeros_like(initial)
        initial = replace(parameter, raw=zeros, offset=zeros + parameter.offset, scale=initial)
    if initial.bound_kind == "lower":
        initial = replace(initial, scale=jnp.where(is_trained, parameter.value - initial.offset, initial.scale))
    elif initial.bound_kind == "none":
        initial = replace(initial, offset=jnp.where(is_trained, parameter.value, initial.offset))
    return replace(initial, prior=parameter.prior, is_default=True)


def _scale_sum(kernel: Sum, inputs: InputStatistics, variance: Scalar) -> Sum:
    """Equal terms would get equal gradients, so each starts shorter and smaller than those before it on its columns."""
    column_sets = [_get_aperiodic_columns(part, len(inputs.std)) for part in kernel.parts]
    ranks = [column_sets[:index].count(columns) if columns else 0 for index, columns in enumerate(column_sets)]
    total = sum(_TERM_RATIO**rank for rank in ranks)

    def scale_term(part: AbstractKernel, rank: int, columns: set[int]) -> AbstractKernel:
        trend_factor = _TREND_FACTOR if rank == 0 and columns and column_sets.count(columns) > 1 else 1
        factor = get_lengthscale_factor(trend_factor * _TERM_RATIO**rank, len(columns))
        share = trend_factor**2 * _TERM_RATIO**rank / total
        return scale_kernel(part, inputs._replace(std=factor * inputs.std), share * variance)

    return Sum(*map(scale_term, kernel.parts, ranks, column_sets))


def get_lengthscale_factor(factor: float, num_features: int) -> float:
    """Shortening many lengthscales by the full `factor` would leave no two distinct rows correlated."""
    return float(factor ** (2 / max(num_features, 2)))


def _get_aperiodic_columns(term: AbstractKernel, num_features: int) -> set[int]:
    """Return the columns of the stationary factors of `term`, or none if they are the envelope of a periodic one."""
    leaves = list_leaves(term, range(num_features))
    if any(isinstance(leaf, PERIODIC_KERNELS) for leaf, _ in leaves):
        return set()
    return {column for leaf, columns in leaves if isinstance(leaf, Stationary) for column in columns}


def _scale_product(kernel: Product, inputs: InputStatistics, variance: Scalar) -> Product:
    """The first factor with a default variance carries the product's, and the others start at 1."""
    parts = [scale_kernel(part, inputs, float64(1)) for part in kernel.parts]
    index = next((index for index, part in enumerate(kernel.parts) if has_default_variance(part)), None)
    if index is not None:
        others = (inputs.compute_mean_variance(part) for part in parts[:index] + parts[index + 1 :])
        parts[index] = scale_kernel(kernel.parts[index], inputs, functools.reduce(operator.truediv, others, variance))
    return Product(*parts)


def has_default_variance(kernel: Any) -> bool:
    """Return whether `kernel` contains a default parameter named `variance`."""
    return any(
        is_parameter(node) and node.is_default and jax.tree_util.keystr(path).endswith(".variance")
        for path, node in jax.tree.leaves_with_path(kernel, is_parameter)
    )
