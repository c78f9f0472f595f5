"""Matching kernel expressions to the labels and the categorical columns of a table."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from .._data.encoding import LevelEncoding, get_encoding
from .._data.validation import FeatureNames, Label
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import get_parameters
from .._utils.module import replace
from ._base import AbstractKernel
from ._categorical import Categorical
from ._combination import OnColumns, Product, Sum
from ._constant import Constant, White
from ._deep import Deep
from ._expression import map_leaves
from ._stationary import Stationary

T = TypeVar("T")


class _InputColumn(NamedTuple):
    label: Label
    encoding: LevelEncoding | None
    """None unless the column is categorical."""


def bind_columns(tree: T, feature_names: FeatureNames) -> T:
    """Resolve the labels in each `.on(...)` in `tree` to indices. Without `feature_names`, return `tree`.

    Raises:
        ValueError: If a label is not in `feature_names`, or a kernel would treat unordered levels as numbers.
    """
    return _bind_tree(tree, _list_columns(feature_names), check_levels=True) if feature_names else tree


def add_categorical_kernels(spec: Any, feature_names: FeatureNames) -> Any:
    """Rewrite each leaf that would treat levels as numbers as `leaf.on(numeric) * Categorical.on(categorical)`.

    Booleans and integer categories stay numbers for a leaf with any given parameter, since that may describe them.

    Args:
        spec: A kernel class, a kernel, or a sequence of kernels.
        feature_names: The labels and encodings of the inputs.

    Returns:
        The specification with bound columns. A class is returned as is if no column is categorical.

    Raises:
        ValueError: If `bind_columns` does, or if a leaf acts on a text column in which no value occurs twice.
    """
    if isinstance(spec, Sequence) and not isinstance(spec, str):
        return tuple(add_categorical_kernels(kernel, feature_names) for kernel in spec)
    columns = _list_columns(feature_names)
    if any(column.encoding for column in columns):
        spec = spec() if isinstance(spec, type) and issubclass(spec, AbstractKernel) else spec
        spec = map_leaves(_split_leaf, _bind_tree(spec, columns, check_levels=False), columns)
    return bind_columns(spec, feature_names)


def _list_columns(feature_names: FeatureNames) -> list[_InputColumn]:
    pairs = ((label, get_encoding(feature_names, index)) for index, label in enumerate(feature_names or ()))
    return [_InputColumn(label, encoding if isinstance(encoding, LevelEncoding) else None) for label, encoding in pairs]


def _bind_tree(tree: Any, columns: Sequence[_InputColumn], check_levels: bool) -> Any:
    def bind_child(child: Any) -> Any:
        return _bind_tree(child, columns, check_levels)

    if isinstance(tree, Deep):  # Its kernel acts on the features.
        return tree
    if isinstance(tree, OnColumns):
        if tree.labels is not None:
            tree = replace(tree, columns=tuple(_find_column(selector, columns) for selector in tree.labels))
        columns = [columns[index] for index in tree.get_indices(len(columns))]
    if check_levels and isinstance(tree, AbstractKernel):
        for index in _find_misread_columns(tree, columns):
            label, encoding = columns[index]
            if encoding is not None and not encoding.is_numeric:
                raise ValueError(
                    f"Column {label!r} has unordered levels, which {type(tree).__name__} would treat as numbers. "
                    f"Select its numeric columns with .on(...), and multiply by gp.kernels.Categorical.on({label!r})."
                )
    return _map_child_kernels(bind_child, tree)


def _flatten_to_kernels(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, lambda node: node is not tree and isinstance(node, AbstractKernel | Parameter))


def _map_child_kernels(fn: Callable[[AbstractKernel], AbstractKernel], tree: Any) -> Any:
    """Apply `fn` to the outermost kernels inside `tree`, which is not copied if none changes."""
    children, structure = _flatten_to_kernels(tree)
    results = [fn(child) if isinstance(child, AbstractKernel) else child for child in children]
    return tree if all(map(operator.is_, children, results)) else jax.tree.unflatten(structure, results)


def _find_column(selector: int | str, columns: Sequence[_InputColumn]) -> int:
    labels = [column.label for column in columns]
    if isinstance(selector, str) and selector not in labels:
        raise ValueError(f"The kernel selects column {selector!r}, but its inputs have columns {labels}.")
    return labels.index(selector) if isinstance(selector, str) else selector


def _find_misread_columns(kernel: Any, columns: Sequence[_InputColumn]) -> list[int]:
    """Return the indices of the categorical `columns` that `kernel` itself would treat as numbers."""
    indices = [index for index, column in enumerate(columns) if column.encoding]
    if not indices or not isinstance(kernel, AbstractKernel) or isinstance(kernel, Constant | White | Sum | Product):
        return []
    if any(isinstance(child, AbstractKernel) for child in _flatten_to_kernels(kernel)[0]):
        return []
    return [index for index in indices if index not in kernel.get_index_columns(len(columns))]


def _split_leaf(leaf: Any, columns: Sequence[_InputColumn]) -> Any:
    parameters = get_parameters(leaf)
    has_given_values = not all(parameter.is_default for parameter in parameters) or not parameters
    categorical = []
    for index in _find_misread_columns(leaf, columns):
        label, encoding = columns[index]
        assert encoding is not None
        if encoding.is_identifier:
            raise ValueError(
                f"Column {label!r} is text in which no value occurs twice, such as {encoding.levels[0]!r}, so it "
                "cannot predict other rows. Drop it, convert it to numbers or dates, or give it a categorical dtype."
            )
        if not (encoding.is_numeric and has_given_values):
            categorical.append(index)
    # A vector with one value for every column cannot be split, so `bind_columns` rejects that leaf.
    if not categorical or any(
        not parameter.is_default
        and len(parameter.shape) == leaf._per_column_ndim
        and parameter.shape[-1] == len(columns)
        for parameter in parameters
    ):
        return leaf
    numeric = [index for index in range(len(columns)) if index not in categorical]
    if not numeric:
        return replace(Categorical(), variance=leaf.variance) if isinstance(leaf, Stationary) else Categorical()
    levels = Categorical(variance=Parameter(1.0, lower=0, frozen=True))  # The product needs only one variance.
    return _select_by_label(leaf, numeric, columns) * _select_by_label(levels, categorical, columns)


def _select_by_label(kernel: AbstractKernel, indices: list[int], columns: Sequence[_InputColumn]) -> OnColumns:
    """Labels keep a fitted kernel valid for a data frame with another column order."""
    return kernel.on([columns[index].label if isinstance(columns[index].label, str) else index for index in indices])
