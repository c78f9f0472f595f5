"""The posterior of each term of a sum of kernels."""

import functools
from collections.abc import Hashable, Sequence

import numpy as np
from matplotlib.axes import Axes

from .._data.validation import TableLike
from .._posterior.base import AbstractPosterior
from ..kernels import AbstractKernel, Constant, OnColumns, Product, Sum, White
from ..kernels._expression import list_nodes, select_terms
from ._columns import Column, describe_columns, get_complete_rows, sample_rows, select_columns
from ._curves import Estimate, compute_curves, split_columns
from ._panels import LITERAL_TEXT, AxesLike, create_axes, draw_legend, pack_axes, select_outputs

_MAX_SCATTER_ROWS = 2000


def components(
    posterior: AbstractPosterior,
    X: TableLike = None,
    *,
    column: Hashable = None,
    labels: Sequence[str] | None = None,
    target: Hashable = None,
    limits: TableLike = None,
    ax: AxesLike = None,
) -> AxesLike:
    """Plot the posterior of each term of a sum of kernels, with its 95% interval. See `predict_component`.

    A term of one column, or of one column and a categorical one, is drawn as curves against that column. Any other
    term is drawn at up to 2,000 rows of `X`, against its first numeric column.

    Args:
        posterior: A posterior whose kernel is a sum, or contains one.
        X: The inputs that set the ranges. Defaults to the posterior's training or inducing inputs.
        column: The name or index of a column, such as a date, against which every term is drawn.
        labels: A title for each term. Defaults to the names of its kernels and columns.
        target: The name or index of one of several targets. By default each has its own panels.
        limits: A (low, high) pair for each column that is not categorical, in that column's type, such as dates.
        ax: The axes to draw on, one for each panel. Defaults to a new figure.

    Returns:
        An array of axes, ordered by term and then by target.

    Raises:
        ValueError: If the kernel has no sum, `column` or `target` is unknown, or `labels` has the wrong length.
    """
    kernel = posterior.kernel
    if (outer_sum := next((node for node in list_nodes(kernel) if isinstance(node, Sum)), None)) is None:
        raise ValueError(f"posterior.kernel must contain a sum such as RBF() + Linear(), got {type(kernel).__name__}.")
    terms = [select_terms(kernel, [index]) for index in range(len(outer_sum.parts))]
    columns = describe_columns(posterior, X, limits, margin=0)
    labels = [_format_kernel(part, columns) for part in terms] if labels is None else labels
    if len(labels) != len(terms):
        raise ValueError(f"labels must have one entry for each of the {len(terms)} terms, got {labels!r}.")
    requested = [] if column is None else select_columns(columns, [column], "column")
    rows = sample_rows(get_complete_rows(posterior, X), _MAX_SCATTER_ROWS)
    outputs = select_outputs(posterior, posterior.mean(rows[:1]).shape[1:], target)
    axes = create_axes(ax, len(labels) * len(outputs), len(outputs), size=(1 if len(outputs) == 1 else 0.7, 0.45))

    for index, (part, label) in enumerate(zip(terms, labels, strict=True)):
        predict = functools.partial(_predict_component, posterior, index)
        used = list(dict.fromkeys(requested + _find_used_columns(part, columns))) or columns[:1]
        curve_columns = split_columns(used)
        panels = list(zip(axes[index * len(outputs) : (index + 1) * len(outputs)], outputs, strict=True))
        if curve_columns and requested in ([], [curve_columns[0]]):
            curves = compute_curves(predict, *curve_columns, rows[0])
            for panel_ax, output in panels:
                curves.draw(panel_ax, output)
                if curves.group is not None:
                    draw_legend(panel_ax, curves.group.label)
        else:
            x_column, estimate = (requested or [min(used, key=lambda c: c.codes is not None)])[0], predict(rows)
            for panel_ax, output in panels:
                _draw_rows(panel_ax, x_column, rows, estimate.select(output.selector))
                panel_ax.set_ylabel(output.label, **LITERAL_TEXT)
        for panel_ax, _ in panels:
            panel_ax.set_title(label, loc="left", fontsize="medium", **LITERAL_TEXT)
    return pack_axes(axes)


def _predict_component(posterior: AbstractPosterior, index: int, X: np.ndarray) -> Estimate:
    return Estimate.from_prediction(posterior.predict_component(X, index))


def _draw_rows(ax: Axes, column: Column, rows: np.ndarray, estimate: Estimate) -> None:
    positions = column.to_positions(rows[:, column.index])
    ax.vlines(positions, estimate.lower, estimate.upper, color="C0", alpha=0.15, linewidth=0.7, rasterized=True)
    ax.plot(positions, estimate.mean, ".", color="C0", markersize=2, rasterized=True)
    column.format_axis(ax.xaxis)


def _get_inner_columns(kernel: OnColumns, columns: list[Column]) -> list[Column]:
    return [columns[index] for index in kernel.get_indices(len(columns))]


def _find_used_columns(kernel: AbstractKernel, columns: list[Column]) -> list[Column]:
    if isinstance(kernel, OnColumns):
        return _find_used_columns(kernel.kernel, _get_inner_columns(kernel, columns))
    if isinstance(kernel, Sum | Product):
        return [column for part in kernel.parts for column in _find_used_columns(part, columns)]
    return [] if isinstance(kernel, Constant | White) else columns


def _format_kernel(kernel: AbstractKernel, columns: list[Column]) -> str:
    """Return an expression such as "RBF(date) × Periodic(date)"."""
    if isinstance(kernel, OnColumns):
        return _format_kernel(kernel.kernel, _get_inner_columns(kernel, columns))
    if isinstance(kernel, Sum | Product):
        parts = [_format_kernel(part, columns) for part in kernel.parts]
        return f"({' + '.join(parts)})" if isinstance(kernel, Sum) and len(parts) > 1 else " × ".join(parts)
    labels = [column.label for column in _find_used_columns(kernel, columns)]
    return type(kernel).__name__ + (f"({', '.join(labels)})" if labels else "")
