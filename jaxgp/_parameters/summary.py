"""A table of a model's parameters."""

import html
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from .._data.encoding import TimeEncoding, get_encoding
from .._data.validation import Label, to_numpy_if_concrete
from .._utils.module import replace
from .parameter import Parameter
from .tree_utils import Frozen, is_parameter_or_frozen

_MAX_INLINE_VALUES = 8
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3600, "minutes": 60}
_PER_COLUMN_FIELDS = ("weights", "gradient_variance")
"""The vectors outside kernels that have one value for each input column."""


@runtime_checkable
class _Kernel(Protocol):
    _per_column_ndim: ClassVar[int | None]
    _input_unit_fields: ClassVar[tuple[str, ...]]

    def _select_labels(self, labels: Sequence[Label] | None) -> Sequence[Label] | None: ...


class _TimeLabel(str):
    """The label of a column whose unit is seconds."""


class _Row(NamedTuple):
    parameter: str
    column: str
    value: str
    bounds: str = ""
    prior: str = ""
    trained: str = "yes"


@runtime_checkable
class _Describable(Protocol):
    def _describe(self) -> str: ...


class Table(str):
    """Aligned text whose `repr` has no quotes, and which notebooks render as escaped, preformatted HTML."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self)}</pre>"


def summary(model: PyTree) -> Table:
    """Tabulate the parameters of a model.

    Args:
        model: Any pytree.

    Returns:
        A string with each parameter's path, constrained value, bounds and prior, and whether it is trained. A
        parameter with one value for each input column has one line for each, with the column's label. For a
        jaxgp model, a last line gives its class, kernel and sizes.
    """
    entries = list(_list_entries(model, "", None))
    rows = [entry for entry in entries if isinstance(entry, _Row)]
    columns = list(zip(_Row._fields, *rows, strict=True))
    if not any(row.column for row in rows):
        del columns[1]
    widths = [max(map(len, column)) for column in columns]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
    lines += [entry for entry in entries if isinstance(entry, str)]
    return Table("\n".join([*lines, model._describe()] if isinstance(model, _Describable) else lines))


def _list_entries(node: Any, path: str, labels: Sequence[Label] | None) -> Iterator[_Row | str]:
    """Yield the rows for `node`, and a line of text for each kernel whose `labels` its rows do not show."""
    name = path.lstrip(".")
    if isinstance(node, Parameter):
        yield _make_row(node, name)
    elif isinstance(node, Frozen):
        yield _Row(name, "", type(node.module).__name__, trained="no")
    elif eqx.is_inexact_array(node):
        yield _Row(name, "", f"array{node.shape}")
    if is_parameter_or_frozen(node) or jax.tree_util.all_leaves([node]):
        return
    is_kernel = isinstance(node, _Kernel)
    labels = node._select_labels(labels) if is_kernel else _get_labels(node) or labels
    has_parameters = has_column_rows = False
    for keys, child in jax.tree.leaves_with_path(node, lambda child: child is not node):
        key = jax.tree_util.keystr(keys)
        ndim = node._per_column_ndim if is_kernel else 1 if key[1:] in _PER_COLUMN_FIELDS else None
        has_input_units, rows = is_kernel and key[1:] in node._input_unit_fields, []
        if isinstance(child, Parameter) and (len(child.shape) == ndim or (has_input_units and not child.shape)):
            rows = _make_column_rows(child, (path + key).lstrip("."), labels, has_input_units)
        yield from rows or _list_entries(child, path + key, labels)
        has_parameters, has_column_rows = has_parameters or isinstance(child, Parameter), has_column_rows or bool(rows)
    if is_kernel and labels and has_parameters and not has_column_rows:
        yield f"{name or 'kernel'}: {type(node).__name__} on {', '.join(map(str, labels))}"


def _get_labels(node: Any) -> list[Label]:
    feature_names = getattr(node, "feature_names", None)
    return [
        _TimeLabel(label) if isinstance(get_encoding(feature_names, index), TimeEncoding) else label
        for index, label in enumerate(feature_names or ())
    ]


def _make_row(parameter: Parameter, name: str) -> _Row:
    prior = "" if parameter.prior is None else type(parameter.prior).__name__
    value = repr(replace(parameter, frozen=False))
    return _Row(name, "", value, _format_bounds(parameter), prior, "no" if parameter.frozen else "yes")


def _make_column_rows(
    parameter: Parameter, name: str, labels: Sequence[Label] | None, has_input_units: bool
) -> list[_Row]:
    """Return one row for each entry of the last axis, or none if the entries do not correspond to `labels`."""
    values = to_numpy_if_concrete(parameter.value) if isinstance(parameter.raw, jax.Array) else None
    if values is None:
        return []
    entries = np.atleast_1d(values).T
    if labels is None and len(entries) > _MAX_INLINE_VALUES:
        labels = range(len(entries))
    if labels is None or len(labels) != len(entries):
        return []
    row, rows = _make_row(parameter, name), []
    for index, (label, entry) in enumerate(zip(labels, entries, strict=True)):
        text = ", ".join(map("{:.4g}".format, np.ravel(entry)))
        if entry.ndim:
            text = f"[{text}]"
        elif has_input_units and isinstance(label, _TimeLabel):
            text += _format_time_unit(float(entry))
        subscript = ("", f"[{index}]", f"[:, {index}]")[values.ndim]
        rows.append(row._replace(parameter=name + subscript, column=str(label), value=text))
    return rows


def _format_time_unit(seconds: float) -> str:
    conversions = (f" ({seconds / size:.4g} {unit})" for unit, size in _SECONDS_PER_UNIT.items() if seconds >= 2 * size)
    return " s" + next(conversions, "")


def _format_bounds(parameter: Parameter) -> str:
    lower, upper = parameter.bounds
    limits = -np.inf if lower is None else np.min(lower), np.inf if upper is None else np.max(upper)
    return "" if lower is None and upper is None else "({:.3g}, {:.3g})".format(*limits)
