"""Pytree nodes that implement `natural_gradient_step`, which L-BFGS uses as their preconditioner."""

import abc
from typing import Self

import equinox as eqx
import jax
from jaxtyping import PyTree

from .._utils.module import Module
from .._utils.precision import numerical_defaults
from .._utils.typing import Scalar


class NaturalGradientParameters(Module):
    """The parameters of a distribution whose natural gradient has a closed form."""

    @abc.abstractmethod
    def natural_gradient_step(self, gradient: Self, step_size: Scalar, /) -> Self:
        """Return the natural-gradient descent update for the Euclidean `gradient` of the loss.

        A `step_size` of 1 reaches the optimum of a conjugate model.
        """


def _has_natural_gradient(node: object) -> bool:
    return isinstance(node, NaturalGradientParameters) and bool(jax.tree.leaves(node))


def partition_natural(tree: PyTree) -> tuple[PyTree, PyTree]:
    """Split `tree` into `(euclidean, natural)`, where `natural` holds the `NaturalGradientParameters` nodes."""
    return eqx.partition(tree, lambda node: not _has_natural_gradient(node), is_leaf=_has_natural_gradient)


def combine_natural(euclidean: PyTree, natural: PyTree) -> PyTree:
    """Invert `partition_natural`."""
    return eqx.combine(euclidean, natural, is_leaf=_has_natural_gradient)


def compute_natural_updates(natural: PyTree, gradients: PyTree, step_size: Scalar) -> PyTree:
    """Call `natural_gradient_step` on every node of `natural`."""
    with numerical_defaults():
        return jax.tree.map(
            lambda node, gradient: node.natural_gradient_step(gradient, step_size),
            natural,
            gradients,
            is_leaf=_has_natural_gradient,
        )
