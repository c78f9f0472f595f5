"""The effect of each input column on the latent function, for any number of columns."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np
from scipy.special import ndtri

from .._data.validation import TableLike, asarray, validate_integer
from .._posterior.base import AbstractPosterior
from ._columns import Column, describe_columns, get_complete_rows, sample_rows, select_columns
from ._curves import Estimate, draw_estimate
from ._panels import LITERAL_TEXT, AxesLike, create_axes, pack_axes, select_outputs

_MAX_RELEVANCE_ROWS = 2000
_MAX_AVERAGED_ROWS = 64
_PANELS_PER_ROW = 3
_RUG_QUANTILES = np.linspace(0.05, 0.95, 19)


def partial_effects(
    posterior: AbstractPosterior,
    X: TableLike,
    *,
    columns: Sequence[Hashable] | None = None,
    target: Hashable = None,
    grid_size: int = 100,
    ax: AxesLike = None,
) -> AxesLike:
    """Plot the partial dependence of the latent function on each input column, with its 95% interval.

    The effect of column j at the value t is the average of f(x) over up to 64 random rows of `X`, with xⱼ set to t.
    That average is normal under the posterior, and the interval follows from the joint covariance of its terms. Ticks
    mark the column's quantiles in steps of 5%.

    Args:
        posterior: The posterior to plot.
        X: The rows to average over, which also set the range of each column.
        columns: The names or indices of the columns to plot. Defaults to all.
        target: The name or index of one of several targets or latent functions. By default each has its own panels.
        grid_size: The number of values of each numeric column.
        ax: The axes to draw on, one for each panel. Defaults to a new figure.

    Returns:
        The axes, or an array of them, ordered by column and then by target.

    Raises:
        ValueError: If a column or `target` is unknown.

    References:
        Friedman (2001). Greedy function approximation: a gradient boosting machine, section 8.2.
    """
    inputs, grid_size = get_complete_rows(posterior, X), validate_integer(grid_size, "grid_size")
    selected = select_columns(describe_columns(posterior, X, margin=0), columns, "columns")
    rows = sample_rows(inputs, _MAX_AVERAGED_ROWS)
    estimates = [_compute_partial_dependence(posterior, rows, column, grid_size) for column in selected]
    outputs = select_outputs(posterior, estimates[0].mean.shape[1:], target)
    per_row = len(outputs) if len(outputs) > 1 else min(len(selected), _PANELS_PER_ROW)
    axes = create_axes(ax, len(outputs) * len(selected), per_row, size=(0.45, 0.5))
    for output, output_axes in zip(outputs, np.reshape(np.array(axes), (-1, len(outputs))).T, strict=True):
        for panel_ax, column, estimate in zip(output_axes, selected, estimates, strict=True):
            if ax is None and panel_ax is not output_axes[0]:
                panel_ax.sharey(output_axes[0])
            draw_estimate(panel_ax, column, column.make_grid(grid_size), estimate.select(output.selector))
            if column.codes is None:
                positions = column.to_positions(np.quantile(inputs[:, column.index], _RUG_QUANTILES))
                heights = np.full(len(positions), 0.02)
                panel_ax.plot(positions, heights, "|", color="0.25", transform=panel_ax.get_xaxis_transform())
            column.format_axis(panel_ax.xaxis)
            panel_ax.set_ylabel(output.label or "latent function", **LITERAL_TEXT)
    return pack_axes(axes)


def _compute_partial_dependence(
    posterior: AbstractPosterior, rows: np.ndarray, column: Column, grid_size: int
) -> Estimate:
    blocks = _replace_column(rows, column, column.make_grid(grid_size))
    mean = _compute_block_means(posterior, blocks).mean(1)
    try:
        variance = np.array([np.asarray(posterior.covariance(block)).mean((0, 1)) for block in blocks])
    except NotImplementedError:  # A custom posterior may define only marginals. Its effects have no band.
        variance = np.full_like(mean, np.nan)
    half_width = ndtri(0.975) * np.sqrt(np.maximum(variance, 0))
    return Estimate(mean, mean - half_width, mean + half_width)


def relevance(posterior: AbstractPosterior, X: TableLike, *, target: Hashable = None, ax: AxesLike = None) -> AxesLike:
    """Plot the sensitivity of the latent mean to each input column, for any kernel.

    The sensitivity to column j is std(xⱼ) times the root mean square of ∂mean / ∂xⱼ over up to 2,000 rows. For a
    categorical column it is the root of the average variance of the mean across levels, weighted by their frequencies.
    The two agree for a linear effect.

    Args:
        posterior: The posterior to differentiate.
        X: The inputs at which to evaluate the gradient.
        target: The name or index of one of several targets. By default each has a panel.
        ax: The axes to draw on, one for each panel. Defaults to a new figure.

    Returns:
        The axes, or an array of them if several targets are drawn.

    Raises:
        ValueError: If `target` is unknown.
    """
    inputs, columns = get_complete_rows(posterior, X), describe_columns(posterior, X)
    rows = sample_rows(inputs, _MAX_RELEVANCE_ROWS)
    gradients = np.asarray(jax.jacrev(lambda X: posterior.mean(X).sum(0))(asarray(rows)))
    variances = np.moveaxis((gradients**2).mean(-2) * inputs.var(0), -1, 0)
    for column in columns:
        if column.codes is not None:
            codes, counts = np.unique(inputs[:, column.index], return_counts=True)
            means = _compute_block_means(posterior, _replace_column(rows[:_MAX_AVERAGED_ROWS], column, codes))
            variances[column.index] = np.average((means - np.average(means, 0, counts)) ** 2, 0, counts).mean(0)
    if posterior.likelihood.num_latent > 1:
        variances = variances.mean(1)
    outputs = select_outputs(posterior, variances.shape[1:], target)
    axes = create_axes(ax, len(outputs), size=(1, max(0.5, len(columns) / 24)))
    for panel_ax, output in zip(axes, outputs, strict=True):
        panel_ax.barh(range(len(columns)), np.sqrt(variances[output.selector]))
        panel_ax.set_yticks(range(len(columns)), [column.label for column in columns], **LITERAL_TEXT)
        panel_ax.invert_yaxis()
        panel_ax.set(xlabel="change in the mean per standard deviation", ylabel="column")
        panel_ax.set_title(output.label, **LITERAL_TEXT)
    return pack_axes(axes)


def _replace_column(rows: np.ndarray, column: Column, values: np.ndarray) -> np.ndarray:
    """Return a copy of `rows` for each of `values`, with shape (values, rows, d)."""
    return np.where(np.arange(rows.shape[1]) == column.index, values[:, None, None], rows)


def _compute_block_means(posterior: AbstractPosterior, blocks: np.ndarray) -> np.ndarray:
    means = np.asarray(posterior.mean(blocks.reshape(-1, blocks.shape[2])))
    return means.reshape(*blocks.shape[:2], *means.shape[1:])
