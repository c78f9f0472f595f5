"""Traversal of kernel expressions: sums, products and column selections."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from .._utils.module import replace
from ._base import AbstractKernel
from ._combination import OnColumns, Product, Sum

T = TypeVar("T")


def map_leaves(fn: Callable[[Any, Sequence[T]], Any], kernel: Any, columns: Sequence[T]) -> Any:
    """Replace each leaf by `fn(leaf, leaf_columns)`, where `leaf_columns` are those of `columns` that it acts on."""
    if isinstance(kernel, Sum | Product):
        return type(kernel)(*(map_leaves(fn, part, columns) for part in kernel.parts))
    if isinstance(kernel, OnColumns):
        selected = [columns[index] for index in kernel.get_indices(len(columns))]
        return replace(kernel, kernel=map_leaves(fn, kernel.kernel, selected))
    return fn(kernel, columns)


def list_leaves(kernel: Any, columns: Sequence[T]) -> list[tuple[Any, Sequence[T]]]:
    """Return the `(leaf, leaf_columns)` that `map_leaves` visits."""
    leaves = []

    def record_leaf(leaf: Any, leaf_columns: Sequence[T]) -> Any:
        leaves.append((leaf, leaf_columns))
        return leaf

    map_leaves(record_leaf, kernel, columns)
    return leaves


def list_terms(kernel: AbstractKernel) -> list[AbstractKernel]:
    """Return the terms of every sum in `kernel`, outermost first."""
    return [term for node in list_nodes(kernel) if isinstance(node, Sum) for term in node.parts]


def select_terms(kernel: AbstractKernel, indices: Sequence[int]) -> AbstractKernel:
    """Return `kernel` without the alternatives to the terms at `indices` in `list_terms`."""
    kernel = jax.tree.map(lambda leaf: leaf, kernel)  # In the copy, a term that occurs twice has two identities.
    terms = list_terms(kernel)
    selected = {id(terms[index]) for index in indices}

    def is_selected(node: AbstractKernel) -> bool:
        return not selected.isdisjoint(map(id, list_nodes(node)))

    def prune(node: Any) -> Any:
        if not isinstance(node, AbstractKernel) or id(node) in selected or not is_selected(node):
            return node
        if isinstance(node, Sum):
            return Sum(*map(prune, filter(is_selected, node.parts)))
        return jax.tree.map(prune, node, is_leaf=lambda child: _is_child(child, node))

    return prune(kernel)


def list_nodes(kernel: AbstractKernel) -> list[AbstractKernel]:
    """Return `kernel` and the kernels inside it, breadth first."""
    nodes = [kernel]
    for node in nodes:
        children = jax.tree.leaves(node, lambda child, node=node: _is_child(child, node))  # type: ignore[misc]
        nodes += [child for child in children if isinstance(child, AbstractKernel)]
    return nodes


def _is_child(candidate: Any, parent: AbstractKernel) -> bool:
    return candidate is not parent and isinstance(candidate, AbstractKernel)
