"""A posterior of one or two input columns, with its data: curves, or a map."""

from collections.abc import Callable, Hashable
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from .._data.validation import TableLike, check_row_labels, validate_matrix, validate_vector
from .._models.base import AbstractModel
from .._posterior.base import AbstractPosterior
from .._posterior.prediction import Prediction
from ._columns import Column, describe_columns, encode_inputs
from ._curves import Estimate, compute_curves, split_columns
from ._panels import LITERAL_TEXT, AxesLike, Output, create_axes, draw_legend, pack_axes, select_outputs

PredictFn = Callable[[np.ndarray], Prediction]

_MAP_GRID_SIZE = 100
_MAX_COLORED_POINTS = 400
_MAP_MARKER_AREA = 1500
"""The total area, in points², of the markers of a large scatter plot on a map: about 2% of the default axes."""


def posterior(
    posterior: AbstractPosterior,
    X: TableLike = None,
    y: TableLike = None,
    *,
    start: AbstractModel | None = None,
    observed: bool = True,
    statistic: Literal["mean", "std"] = "mean",
    target: Hashable = None,
    limits: TableLike = None,
    ax: AxesLike = None,
) -> AxesLike:
    """Plot a posterior of one or two input columns, with its data and inducing inputs.

    With one column, this draws the mean and the 95% interval. A second, categorical column gives one curve for each
    level. Two numeric columns give a map, on which the markers shrink as their number grows.

    Args:
        posterior: The posterior to plot.
        X: Inputs to draw as a scatter plot.
        y: The targets of `X`. Missing values are not drawn.
        start: The model before fitting, whose inducing inputs are also drawn.
        observed: Whether to plot `predict_y` instead of `predict`.
        statistic: Whether a map shows the "mean" or the standard deviation, "std".
        target: The name or index of one of several targets. By default each has a panel.
        limits: A (low, high) pair for each column that is not categorical, in that column's type, such as dates.
            Defaults to the range of the data.
        ax: The axes to draw on, one for each panel. Defaults to a new figure.

    Returns:
        The axes, or an array of them if several targets are drawn.

    Raises:
        ValueError: If the posterior has more than two input columns, `target` is unknown, or `statistic` is invalid.
    """
    if posterior.num_features > 2:
        raise ValueError(
            f"posterior must have 1 or 2 input columns, got {posterior.num_features}. Use plot.partial_effects."
        )
    check_row_labels(X=X, y=y)
    columns = describe_columns(posterior, X, limits)
    curve_columns = split_columns(columns)
    if statistic not in (("mean",) if curve_columns else ("mean", "std")):
        raise ValueError(f"statistic must be 'mean', or 'std' for two numeric columns, got {statistic!r}.")
    X = None if X is None else encode_inputs(posterior, X)
    predict = posterior.predict_y if observed else posterior.predict
    if curve_columns is None:
        panel: _Map | _CurvePanel = _Map(predict, columns, statistic, posterior.likelihood.num_latent > 1)
    else:
        panel = _CurvePanel(predict, *curve_columns, posterior.likelihood.num_latent > 1)

    y = None if X is None or y is None else _validate_targets(posterior, y, (len(X), *panel.target_shape))
    outputs = select_outputs(posterior, panel.target_shape, target)
    axes = create_axes(ax, len(outputs), size=(1, 0.6))
    initial = None if start is None else start.get_inducing_parameter()
    for panel_ax, output in zip(axes, outputs, strict=True):
        panel.draw(panel_ax, output, X, None if y is None else y[output.selector])
        if initial is not None:
            panel.draw_inducing(
                panel_ax, np.asarray(initial.value), 0.07, color="gray", label="initial inducing inputs"
            )
        if posterior.inducing_inputs is not None:
            Z = np.asarray(posterior.inducing_inputs)
            panel.draw_inducing(panel_ax, Z, 0.025, color="C3", label="inducing inputs")
    group = curve_columns and curve_columns[1]
    draw_legend(axes[0], group.label if group else None)
    return pack_axes(axes)


def _validate_targets(posterior: AbstractPosterior, y: TableLike, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 1:
        return np.asarray(validate_vector(y, "y", shape[0]))
    target_names = posterior.target_names
    y = np.asarray(validate_matrix(y, "y", num_features=shape[1], feature_names=target_names, infer_encoding=False))
    if len(y) != shape[0]:
        raise ValueError(f"y has {len(y)} rows, but X has {shape[0]}.")
    return y


class _CurvePanel:
    def __init__(self, predict: PredictFn, column: Column, group: Column | None, has_latents: bool) -> None:
        def estimate(X: np.ndarray) -> Estimate:
            prediction = predict(X)
            mean = np.asarray(prediction.mean)
            if has_latents and mean.ndim > 1:  # Class probabilities have no intervals.
                return Estimate(mean, *np.full((2, *mean.shape), np.nan))
            return Estimate.from_prediction(prediction)

        self.curves = compute_curves(estimate, column, group, np.zeros(1 if group is None else 2))
        self.target_shape = () if has_latents else self.curves.estimate.mean.shape[2:]

    def draw(self, ax: Axes, output: Output, X: np.ndarray | None, y: np.ndarray | None) -> None:
        column, group = self.curves.column, self.curves.group
        if X is not None and y is not None:
            colors = "0.25" if group is None else [f"C{i}" for i in group.to_positions(X[:, group.index])]
            alpha = min(0.7, 15 / max(len(y), 1) ** 0.5)
            ax.scatter(
                column.to_positions(X[:, column.index]),
                y,
                s=6,
                color=colors,
                alpha=alpha,
                linewidths=0,
                rasterized=True,
            )
        self.curves.draw(ax, output)
        ax.margins(y=0.15)

    def draw_inducing(self, ax: Axes, Z: np.ndarray, height: float, **style: Any) -> None:
        column = self.curves.column
        positions = column.to_positions(Z[:, column.index])
        ax.plot(positions, np.full(len(Z), height), "|", transform=ax.get_xaxis_transform(), **style)


class _Map:
    def __init__(self, predict: PredictFn, columns: list[Column], statistic: str, has_latents: bool) -> None:
        self.columns, self.label = columns, "mean" if statistic == "mean" else "standard deviation"
        self.grid = np.stack(np.meshgrid(*(column.make_grid(_MAP_GRID_SIZE) for column in columns)), -1).reshape(-1, 2)
        prediction = predict(self.grid)
        self.values = np.asarray(getattr(prediction, statistic))
        if has_latents and self.values.ndim > 1:
            classes = np.asarray(prediction.mean).argmax(1)
            self.values = classes if statistic == "mean" else self.values[np.arange(len(classes)), classes]
            self.label = "most probable class" if statistic == "mean" else f"{self.label} of the most probable class"
        self.target_shape, self.shows_mean = self.values.shape[1:], statistic == "mean"

    def draw(self, ax: Axes, output: Output, X: np.ndarray | None, y: np.ndarray | None) -> None:
        arrays = *self._to_positions(self.grid), self.values[output.selector]
        grids = (array.reshape(_MAP_GRID_SIZE, _MAP_GRID_SIZE) for array in arrays)
        contours = ax.contourf(*grids, levels=12, alpha=0.85, cmap=None if self.shows_mean else "Blues")
        ax.figure.colorbar(contours, ax=ax).set_label(f"{output.label} {self.label}".strip(), **LITERAL_TEXT)
        if X is not None:
            style: dict[str, Any] = {"color": "black", "linewidths": 0, "alpha": 0.7}
            if y is not None and self.shows_mean and len(X) <= _MAX_COLORED_POINTS:
                style = {"c": y, "norm": contours.norm, "edgecolors": "white", "linewidths": 0.3}
            points = X if y is None else np.where(np.isfinite(y)[:, None], X, np.nan)
            size = 10 if len(X) <= _MAX_COLORED_POINTS else _MAP_MARKER_AREA / len(X)
            horizontal, vertical = self._to_positions(points)
            ax.scatter(horizontal, vertical, s=size, rasterized=True, **style)
        for column, axis in zip(self.columns, (ax.xaxis, ax.yaxis), strict=True):
            column.format_axis(axis)

    def draw_inducing(self, ax: Axes, Z: np.ndarray, height: float, **style: Any) -> None:
        size = min(5, (_MAP_MARKER_AREA / len(Z)) ** 0.5)
        ax.plot(*self._to_positions(Z), "x", markersize=size, markeredgewidth=size / 5, **style)

    def _to_positions(self, X: np.ndarray) -> list[np.ndarray]:
        return [column.to_positions(X[:, column.index]) for column in self.columns]
