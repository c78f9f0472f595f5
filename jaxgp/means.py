"""Mean functions. Each maps inputs (n, d) to (n,), or to (n, p) for p targets."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._data.validation import TableLike, validate_matrix
from ._parameters.parameter import Parameter, to_real_parameter
from ._utils.module import Module
from ._utils.precision import apply_to_rows, float64, numerical_defaults

__all__ = ["Constant", "Function", "Linear", "Mean", "Sum", "Zero"]

MeanFunction: TypeAlias = Callable[[Array], ArrayLike]
"""A `Mean`, or any function of one row."""
MeanValues: TypeAlias = Float[Array, "n *p"]


class Mean(Module):
    """The base class of mean functions. Subclasses define `values`, and `+` adds means or functions of one row."""

    @abc.abstractmethod
    def values(self, X: Float[Array, "n d"]) -> MeanValues:
        """Evaluate the mean function.

        Args:
            X: Validated float64 inputs.

        Returns:
            The mean at each row: (n,), which all targets share, or (n, p).
        """

    def __call__(self, X: TableLike) -> MeanValues:
        """Convert `X` to a float64 matrix and evaluate the mean function.

        Args:
            X: Inputs with shape (n, d) or (n,).

        Returns:
            The mean at each row.
        """
        return self.values(float64(validate_matrix(X)))

    def __add__(self, other: MeanFunction) -> "Sum":
        return Sum(self, other)

    def __radd__(self, other: MeanFunction) -> "Sum":
        return Sum(other, self)


class Zero(Mean):
    """m(x) = 0, with no parameters."""

    def values(self, X: Float[Array, "n d"]) -> Float[Array, " n"]:
        """Return 0 for each row."""
        return jnp.zeros_like(X[:, 0])


class Constant(Mean):
    """m(x) = value.

    Args:
        value: A scalar, one value per target, or a `Parameter`.
    """

    value: Parameter

    def __init__(self, value: TableLike = 0.0) -> None:
        self.value = to_real_parameter(value, "value", max_ndim=1)

    def values(self, X: Float[Array, "n d"]) -> MeanValues:
        """Return `value` for each row."""
        return _add_columns(jnp.zeros_like(X[:, 0]), self.value.value[None])


class Linear(Mean):
    """m(x) = x · weights + bias.

    Args:
        weights: One weight per input column, such as `np.zeros(d)`, or shape (d, p) for p targets, or a `Parameter`.
        bias: A scalar, one value per target, or a `Parameter`.
    """

    weights: Parameter
    bias: Parameter

    def __init__(self, weights: TableLike = 1.0, bias: TableLike = 0.0) -> None:
        self.weights = to_real_parameter(weights, "weights", max_ndim=2)
        self.bias = to_real_parameter(bias, "bias", max_ndim=1)

    def values(self, X: Float[Array, "n d"]) -> MeanValues:
        """Compute X @ weights + bias. Raises a ValueError unless there is one weight per column."""
        weights = jnp.atleast_1d(self.weights.value)
        if len(weights) != X.shape[1]:
            raise ValueError(f"The mean has {len(weights)} weights, but X has {X.shape[1]} columns.")
        with numerical_defaults():
            return _add_columns(X @ weights, self.bias.value[None])


class Function(Mean):
    """m(x) = function(x).

    Args:
        function: Maps one row of shape (d,) to a scalar, or to one value per target. If it is a module, its arrays
            are trained.
    """

    function: Callable[[Array], Any]

    def values(self, X: Float[Array, "n d"]) -> MeanValues:
        """Apply `function` to each row. Raises a ValueError unless it returns a scalar or a vector."""
        values = apply_to_rows(self.function, X)
        if math.prod(values.shape[1:]) == 1:
            return values.reshape(len(X))
        if values.ndim > 2:
            raise ValueError(
                f"The mean function must return a scalar for each row, or one value per target, got shape "
                f"{values.shape[1:]}."
            )
        return values


class Sum(Mean):
    """m(x) = Σᵢ partsᵢ(x), which `+` builds. A part with one value per row is added to every target.

    Args:
        *parts: Means, or functions of one row. Nested sums are flattened.

    Raises:
        TypeError: If a part is not callable.
        ValueError: If there are no parts.
    """

    parts: tuple[Mean, ...]

    def __init__(self, *parts: MeanFunction) -> None:
        if not parts:
            raise ValueError("Sum needs at least one mean.")
        means = map(to_mean, parts)
        self.parts = tuple(part for mean in means for part in (mean.parts if isinstance(mean, Sum) else [mean]))

    def values(self, X: Float[Array, "n d"]) -> MeanValues:
        """Add the values of the parts. Raises a ValueError if their numbers of targets differ."""
        return _add_columns(*(part.values(X) for part in self.parts))


def _add_columns(*terms: Array) -> Array:
    """Add arrays of shape (n,) or (n, p), where n may be 1. A single column is returned as a vector."""
    columns = [term[:, None] if term.ndim == 1 else term for term in terms]
    if len(target_counts := {column.shape[1] for column in columns} - {1}) > 1:
        raise ValueError(f"The terms of the mean have different numbers of targets: {sorted(target_counts)}.")
    total = functools.reduce(jnp.add, columns)
    return total if target_counts else total[:, 0]


def to_mean(mean: Any) -> Mean:
    """Convert a model's `mean` argument: None becomes `Zero`, and any other callable becomes a `Function`."""
    if mean is None:
        return Zero()
    if isinstance(mean, type) or not callable(mean):
        raise TypeError(f"mean must be an instance such as gp.means.Constant(1.0), or a function, not {mean!r}.")
    return mean if isinstance(mean, Mean) else Function(mean)
