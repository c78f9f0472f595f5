"""The axes of a figure, and the selection of the outputs that they show."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from .._posterior.base import AbstractPosterior

AxesLike = Any
"""One `Axes`, or a sequence or array with one for each panel."""

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties for labels from the data, which Matplotlib would otherwise parse as TeX."""
_MAX_LEGEND_ENTRIES = 12


class Output(NamedTuple):
    """One target or latent function."""

    selector: Any
    """The index expression that selects it from the last axis of an array."""
    label: str


SINGLE_OUTPUT = Output(..., "")


def find_index(key: Hashable, labels: Sequence[Hashable], name: str) -> int:
    """Return the position of the label `key`, or else `key` itself if it is a valid position."""
    if key in list(labels):
        return list(labels).index(key)
    if isinstance(key, int | np.integer) and -len(labels) <= key < len(labels):
        return int(key) % len(labels)
    raise ValueError(f"{name} must be one of {list(labels)} or an index below {len(labels)}, got {key!r}.")


def select_outputs(posterior: AbstractPosterior, shape: tuple[int, ...], target: Hashable) -> list[Output]:
    """Return the output that `target` names, or all if it is None. `shape` is that of one row's prediction."""
    names = posterior.target_names
    labels = names or range(shape[0] if shape else 1)
    indices = range(len(labels)) if target is None else [find_index(target, labels, "target")]
    if not shape:
        return [SINGLE_OUTPUT]
    prefix = "" if names else "target " if posterior.likelihood.num_latent == 1 else "latent function "
    return [Output((..., index), f"{prefix}{labels[index]}") for index in indices]


def create_axes(ax: AxesLike, count: int, per_row: int = 1, *, size: tuple[float, float]) -> list[Axes]:
    """Return `count` axes: those in `ax`, or a new grid whose panels have this `size` relative to a default figure."""
    if ax is not None:
        if np.size(ax) != count:
            raise ValueError(f"ax must hold {count} axes, one for each panel, got {np.size(ax)}.")
        return list(np.ravel(ax))
    row_count = -(-count // per_row)
    figsize = np.maximum(np.multiply(size, (per_row, row_count)), 1) * plt.rcParams["figure.figsize"]
    grid = plt.subplots(row_count, per_row, squeeze=False, figsize=figsize, layout="constrained")[1]
    for unused in grid.flat[count:]:
        unused.remove()
    return list(grid.flat[:count])


def create_single_axes(ax: AxesLike) -> Axes:
    return create_axes(ax, 1, size=(1, 1))[0]


def pack_axes(axes: list[Axes]) -> AxesLike:
    """Return the only axes, or else an array of them, as `plt.subplots` does."""
    return axes[0] if len(axes) == 1 else np.array(axes)


def draw_legend(ax: Axes, title: str | None = None, location: Any = "upper right") -> None:
    """Draw a legend, unless it would be empty or would cover the plot."""
    if 0 < len(ax.get_legend_handles_labels()[0]) <= _MAX_LEGEND_ENTRIES:
        legend = ax.legend(title=title, fontsize="small", title_fontsize="small", loc=location)
        for text in (legend.get_title(), *legend.get_texts()):
            text.set(**LITERAL_TEXT)
