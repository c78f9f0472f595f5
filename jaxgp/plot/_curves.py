"""Means and intervals along one column, with one series for each level of another."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from .._posterior.prediction import Prediction
from ._columns import Column
from ._panels import LITERAL_TEXT, Output

_GRID_SIZE = 1024
_DODGE_WIDTH = 0.5


class Estimate(NamedTuple):
    """Means and the limits of their 95% intervals."""

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_prediction(cls, prediction: Prediction) -> "Estimate":
        return cls(np.asarray(prediction.mean), *map(np.asarray, prediction.interval()))

    def select(self, selector: Any) -> "Estimate":
        return Estimate(*(values[selector] for values in self))


@dataclasses.dataclass(frozen=True)
class Curves:
    """Estimates on a `grid` of `column`, for each level of `group`. Their shape is (levels, grid, *outputs)."""

    column: Column
    group: Column | None
    grid: np.ndarray
    estimate: Estimate

    def draw(self, ax: Axes, output: Output) -> None:
        """Draw a series for each level, and for each class if `output` leaves an axis of classes."""
        estimate = self.estimate.select(output.selector)
        levels = [] if self.group is None else [self.group.get_level_labels()]
        classes = [list(map(str, range(count))) for count in estimate.mean.shape[2:]]
        labels = [", ".join(parts) for parts in itertools.product(*levels, *classes)]
        series = Estimate(*(np.moveaxis(values, 1, -1).reshape(len(labels), -1) for values in estimate))
        for index, label in enumerate(labels):
            # Offset the series on a categorical axis, so that their error bars do not overlap.
            offset = _DODGE_WIDTH * ((index + 0.5) / len(labels) - 0.5)
            labeling = label or "mean", "" if label else "95%"
            draw_estimate(ax, self.column, self.grid, series.select(index), f"C{index}", *labeling, offset)
        self.column.format_axis(ax.xaxis)
        if output.label:
            ax.set_ylabel(output.label, **LITERAL_TEXT)


def split_columns(columns: list[Column]) -> tuple[Column, Column | None] | None:
    """Return the column for the x axis and the categorical one for the series, or None if curves need more axes."""
    column, *others = sorted(columns, key=lambda column: column.codes is not None)
    if len(others) > 1 or (others and others[0].codes is None):
        return None
    return column, others[0] if others else None


def compute_curves(
    predict: Callable[[np.ndarray], Estimate], column: Column, group: Column | None, row: np.ndarray
) -> Curves:
    """Predict at copies of `row` in which `column` and `group` vary."""
    grid = column.make_grid(_GRID_SIZE)
    inputs = np.tile(row, (1 if group is None else len(group.get_codes()), len(grid), 1))
    inputs[..., column.index] = grid
    if group is not None:
        inputs[..., group.index] = group.get_codes()[:, None]
    estimate = predict(inputs.reshape(-1, len(row)))
    return Curves(column, group, grid, Estimate(*(v.reshape(*inputs.shape[:2], *v.shape[1:]) for v in estimate)))


def draw_estimate(
    ax: Axes,
    column: Column,
    grid: np.ndarray,
    estimate: Estimate,
    color: str = "C0",
    label: str = "",
    interval_label: str = "",
    offset: float = 0.0,
) -> None:
    """Draw a line with a band, or points with error bars, shifted by `offset`, if `column` is categorical."""
    positions = column.to_positions(grid)
    if column.codes is None:
        ax.plot(positions, estimate.mean, color=color, label=label)
        ax.fill_between(positions, *estimate[1:], color=color, alpha=0.2, linewidth=0, label=interval_label)
    else:
        ax.plot(positions + offset, estimate.mean, "o", color=color, label=label)
        ax.vlines(positions + offset, *estimate[1:], color=color, label=interval_label)
