"""Plots of a fit's progress and of the calibration of its predictions."""

import numpy as np
from matplotlib.axes import Axes

from .._data.validation import TableLike
from .._optimizers.minimize import Minimum
from .._posterior.prediction import Prediction
from ..metrics import coverage
from ._panels import create_single_axes, draw_legend


def history(result: Minimum, *, ax: Axes | None = None) -> Axes:
    """Plot the loss at each step, with one line per member of a batched fit.

    Args:
        result: The result of `fit` or `minimize`.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.
    """
    ax = create_single_axes(ax)
    losses = np.asarray(result.history)
    ax.plot(np.arange(1, losses.shape[-1] + 1), losses.T)
    ax.set(xlabel="step", ylabel="loss")
    return ax


def calibration(prediction: Prediction, y: TableLike, *, ax: Axes | None = None) -> Axes:
    """Plot the empirical coverage of central intervals against their level.

    A curve below the diagonal indicates overconfident predictions. Each of several targets has a curve.

    Args:
        prediction: The result of `predict_y`.
        y: The targets.
        ax: The axes to draw on. Defaults to a new figure.

    Returns:
        The axes.
    """
    ax = create_single_axes(ax)
    levels = np.linspace(0.05, 0.95, 19)
    ax.plot([0, 1], [0, 1], color="gray", linewidth=0.7)
    lines = ax.plot(levels, np.array([coverage(prediction, y, float(level)) for level in levels]), ".-")
    if len(lines) > 1:
        names = getattr(getattr(prediction, "latent", prediction), "target_names", None)
        for line, name in zip(lines, names or range(len(lines)), strict=True):
            line.set_label(str(name))
        draw_legend(ax, location="upper left")
    ax.set(xlabel="interval level", ylabel="empirical coverage")
    return ax
