"""Linear functionals of the latent function. A posterior predicts each from its covariance with that function."""

import abc
import numbers
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Int

from .._utils.module import Module
from .._utils.typing import Inputs
from ..kernels import AbstractKernel, Sum
from ..kernels._expression import list_nodes, list_terms, select_terms
from ..means import Mean, Zero
from .derivatives import append_operators, differentiate_prior


class AbstractFunctional(Module):
    @abc.abstractmethod
    def __call__(self, kernel: AbstractKernel, mean: Mean, X: Inputs) -> tuple[AbstractKernel, Mean, Array]:
        """Return `(kernel, mean, X)` of the functional g, such that `kernel.cross(Z, X)` is Cov[f(Z), g(X)]."""


class Component(AbstractFunctional):
    """The part of f that some terms of a sum kernel describe."""

    indices: tuple[int, ...] = eqx.field(static=True)

    def __call__(self, kernel: AbstractKernel, mean: Mean, X: Inputs) -> tuple[AbstractKernel, Mean, Array]:
        return select_terms(kernel, self.indices), Zero(), X


def find_terms(kernel: AbstractKernel, where: int | Callable[[Any], Any]) -> tuple[int, ...]:
    """Return the `Component.indices` that `where` selects: an index, or a function of a model or of its kernel."""
    kernel = jax.tree.map(lambda leaf: leaf, kernel)  # In the copy, a term that occurs twice has two identities.
    terms = list_terms(kernel)
    if not terms:
        raise ValueError(f"Components are the terms of a sum, but the kernel is {type(kernel).__name__}.")
    if callable(where):
        selection = where(SimpleNamespace(**{"kernel": kernel} | vars(kernel)))
    else:
        parts = next(node.parts for node in list_nodes(kernel) if isinstance(node, Sum))
        if not isinstance(where, numbers.Integral) or not -len(parts) <= where < len(parts):
            raise ValueError(f"where must be a function, or the index of one of {len(parts)} terms, got {where!r}.")
        selection = parts[where]
    identities = list(map(id, terms))
    selected = selection if isinstance(selection, tuple | list) else [selection]
    if not selected or any(id(term) not in identities for term in selected):
        raise ValueError("where must select terms of a sum, as in `lambda m: m.kernel.parts[0]`.")
    return tuple(identities.index(id(term)) for term in selected)


class PartialDerivative(AbstractFunctional):
    column: Int[Array, ""]

    def __call__(self, kernel: AbstractKernel, mean: Mean, X: Inputs) -> tuple[AbstractKernel, Mean, Array]:
        return *differentiate_prior(kernel, mean, X.shape[1]), append_operators(X, self.column + 1)
