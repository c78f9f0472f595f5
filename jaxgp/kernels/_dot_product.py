"""Kernels on the inner product Σₖ varianceₖ (xₖ − cₖ)(x'ₖ − cₖ), with center c."""

import abc
from typing import Any, Self

import equinox as eqx
from jaxtyping import Array

from .._data.validation import TableLike, validate_integer
from .._parameters.parameter import Parameter, to_positive_parameter
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._base import AbstractKernel, broadcast_to_columns


class _AbstractDotProduct(AbstractKernel):
    variance: Parameter
    centre: Parameter

    def __init__(self, variance: TableLike = 1.0, *, centre: TableLike = 0.0) -> None:
        self.variance = to_positive_parameter(variance, "variance", max_ndim=1)
        self.centre = centre if isinstance(centre, Parameter) else Parameter(centre, frozen=True, name="centre")

    @abc.abstractmethod
    def _transform_product(self, product: Array) -> Array: ...

    def _compute_factors(self, A: Array, B: Array) -> tuple[Array, Array]:
        center = broadcast_to_columns(self.centre, "centre", A.shape[1])[None, :]
        return (A - center) * broadcast_to_columns(self.variance, "variance", A.shape[1])[None, :], B - center

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        left, right = self._compute_factors(A, B)
        return self._transform_product(left @ right.T)

    def variances(self, X: Inputs) -> RowValues:
        left, right = self._compute_factors(X, X)
        return self._transform_product((left * right).sum(1))


class Linear(_AbstractDotProduct, init=False):
    """k = Σₖ varianceₖ (xₖ − cₖ)(x'ₖ − cₖ), with center c. Equivalent to Bayesian linear regression.

    Args:
        variance: The prior variance of the weights: a scalar, or one value for each column.
        centre: The center, which is subtracted from the inputs. It is frozen unless it is a `Parameter`.
    """

    @classmethod
    def scaled_to(cls, center: Array, std: Array, variance: Array) -> Self:
        return cls(variance / (len(std) * std**2), centre=center)

    def _transform_product(self, product: Array) -> Array:
        return product


class Polynomial(_AbstractDotProduct):
    """k = (offset + Σₖ varianceₖ (xₖ − cₖ)(x'ₖ − cₖ))^degree, with center c.

    Args:
        variance: The prior variance of the weights: a scalar, or one value for each column.
        offset: A positive constant, which weights the terms of lower degree.
        degree: A positive integer.
        centre: The center, which is subtracted from the inputs. It is frozen unless it is a `Parameter`.
    """

    offset: Parameter
    degree: int = eqx.field(static=True)

    def __init__(
        self, variance: TableLike = 1.0, offset: TableLike = 1.0, *, degree: int = 2, centre: TableLike = 0.0
    ) -> None:
        super().__init__(variance, centre=centre)
        self.offset = to_positive_parameter(offset, "offset")
        self.degree = validate_integer(degree, "degree")

    @classmethod
    def scaled_to(cls, center: Array, std: Array, variance: Array) -> Self:
        return cls(**_scale_polynomial(center, std, variance, degree=2))

    def get_initial_values(self, center: Array, std: Array, variance: Array) -> dict[str, Any]:
        return _scale_polynomial(center, std, variance, self.degree)

    def _transform_product(self, product: Array) -> Array:
        return (self.offset.value + product) ** self.degree


def _scale_polynomial(center: Array, std: Array, variance: Array, degree: int) -> dict[str, Any]:
    offset = variance ** (1 / degree) / 2
    return {"variance": offset / (len(std) * std**2), "offset": offset, "centre": Parameter(center, frozen=True)}
