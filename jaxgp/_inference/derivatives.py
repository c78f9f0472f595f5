"""Values and first derivatives of a GP, which are jointly Gaussian (Rasmussen and Williams, 2006, section 9.4).

An input row with one additional column stands for an operator: 0 there is f(x), and j is ∂f/∂xⱼ, counted from 1.
"""

from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._utils.precision import float64
from .._utils.typing import RowValues
from ..kernels import AbstractKernel, Matern12
from ..means import Mean


def append_operators(X: Float[Array, "n d"], operators: Array | int) -> Float[Array, "n d+1"]:
    return jnp.column_stack([X, jnp.zeros_like(X[:, 0]) + operators])


def apply_row_operators(fn: Callable[[Array], Array], X: Array, num_features: int) -> Array:
    """Apply each row's operator to `fn`, whose outputs have the rows on their last axis and treat each separately."""
    if X.shape[1] == num_features:
        return fn(X)
    return _apply_operators(fn, X[:, :-1], float64(X[:, -1:] == jnp.arange(num_features + 1)))


def _apply_operators(fn: Callable[[Array], Array], X: Array, coefficients: Array) -> Array:
    value, derivative = jax.jvp(fn, (X,), (jnp.broadcast_to(coefficients[:, 1:], X.shape),))
    return coefficients[:, 0] * value + derivative


class DifferentiatedKernel(AbstractKernel):
    """The covariance of the operators in either argument, by forward-mode differentiation of `kernel`."""

    kernel: AbstractKernel
    num_features: int = eqx.field(static=True)

    def cross(self, A: Array, B: Array) -> Array:
        def differentiate_right(A: Array) -> Array:
            return apply_row_operators(lambda B: self.kernel.cross(A, B), B, self.num_features).T

        return apply_row_operators(differentiate_right, A, self.num_features).T

    def variances(self, X: Array) -> RowValues:
        variances = self.kernel.variances(X[:, : self.num_features])
        if X.shape[1] == self.num_features:
            return variances
        return jnp.where(X[:, -1] == 0, variances, jax.vmap(lambda x: self.cross(x[None], x[None])[0, 0])(X))

    def get_index_columns(self, num_features: int) -> Mapping[int, int | None]:
        return self.kernel.get_index_columns(self.num_features)

    def compute_stacked_gram(self, X: Float[Array, "n d"]) -> Float[Array, "size size"]:
        """Return `gram` of all 1 + d operators at each row in turn, from one n × n evaluation of the kernel."""

        def compute_block(left: Array, right: Array) -> Array:
            return _apply_operators(lambda A: _apply_operators(lambda B: self.kernel.cross(A, B), X, right).T, X, left)

        operators = jnp.eye(self.num_features + 1, dtype=jnp.float64)[:, None]
        blocks = jax.vmap(jax.vmap(compute_block, (None, 0), 1), (0, None), 3)(operators, operators)
        size = len(X) * len(operators)
        white_noise = self.kernel.variances(X) - jax.vmap(lambda x: self.kernel.cross(x[None], x[None])[0, 0])(X)
        diagonal = jnp.outer(white_noise, operators[0]).ravel()
        return blocks.reshape(size, size) + jnp.where(jnp.eye(size, dtype=bool), diagonal, 0)


class DifferentiatedMean(Mean):
    mean: Mean
    num_features: int = eqx.field(static=True)

    def values(self, X: Array) -> Array:
        return apply_row_operators(lambda X: self.mean.values(X).T, X, self.num_features).T


def unwrap_kernel(kernel: AbstractKernel, inputs: Array) -> tuple[AbstractKernel, int]:
    """Return the kernel of function values, and the number of columns of `inputs` without that of the operators."""
    if isinstance(kernel, DifferentiatedKernel):
        return kernel.kernel, kernel.num_features
    return kernel, inputs.shape[-1]


def differentiate_prior(kernel: AbstractKernel, mean: Mean, num_features: int) -> tuple[AbstractKernel, Mean]:
    """Return a kernel and a mean that take operators, or raise a ValueError if samples have no derivative."""
    if isinstance(kernel, DifferentiatedKernel):
        return kernel, mean
    if any(isinstance(node, Matern12) for node in jax.tree.leaves(kernel, lambda node: isinstance(node, Matern12))):
        raise ValueError(
            "Derivatives need a twice-differentiable kernel, which Matern12 is not. Use Matern32 or above."
        )
    return DifferentiatedKernel(kernel, num_features), DifferentiatedMean(mean, num_features)
