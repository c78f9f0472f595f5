"""The choice of a Matérn smoothness, from a short Vecchia fit with each."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._data.dataset import Dataset
from .._inference.vecchia.conditionals import ConditionedRows
from .._inference.vecchia.rows import select_rows
from .._optimizers.minimize import Minimum, minimize
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import partition
from .._utils.module import replace
from .._utils.typing import Scalar
from ..kernels import RBF, Matern12, Matern32, Matern52, Stationary
from ..kernels._stationary import _compute_safe_sqrt
from .vecchia import VecchiaGP

Stage = tuple[ConditionedRows, Dataset]

_COEFFICIENTS: dict[type[Stationary], tuple[float, float, float, float]] = {
    Matern12: (0, 0, 1, 0),
    Matern32: (math.sqrt(3), 0, math.sqrt(3), 0),
    Matern52: (math.sqrt(5), 5 / 3, math.sqrt(5), 0),
    RBF: (0, 0, 0, 0.5),
}
_NUM_NEIGHBORS = 20
_NUM_ROWS = 2048
_MAX_STEPS = 20
_PENALTY_STD = 2.0
"""Of the unconstrained parameters. Without a penalty, a subset would switch off weakly relevant columns for good."""
_ORDER_EXPONENT = 3
_DEFAULT_PREFERENCE = 3.0
"""The number of nats by which another smoothness must beat Matérn-5/2."""
_MIN_SHORT_SCALE_GAIN = 8.0
"""In nats."""


class _AnyMatern(Stationary):
    """k = variance · (1 + a r + b r²) exp(−c r − e r²). The coefficients are data, so one program fits every class."""

    coefficients: Parameter
    _is_smooth = True

    def __init__(self, kernel: Stationary, kernel_class: type[Stationary]) -> None:
        super().__init__(kernel.lengthscale, kernel.variance)
        self.coefficients = Parameter(np.array(_COEFFICIENTS[kernel_class], np.float64), frozen=True)

    def covariance(self, r2: Float[Array, "..."]) -> Float[Array, "..."]:
        (a, b, c, e), r = self.coefficients.value, _compute_safe_sqrt(r2)
        return (1 + a * r + b * r2) * jnp.exp(jnp.log(self.variance.value) - c * r - e * r2)


def fit_pilot_model(model: VecchiaGP, data: Dataset) -> VecchiaGP:
    """Return `model` after a short fit with few neighbors and rows."""
    for _ in range(2):
        model = _fit_stage(model, _prepare_stage(model, data)).model
    return model


def select_smoothness(model: VecchiaGP, data: Dataset) -> tuple[VecchiaGP, type[Stationary]]:
    """Return `model` after a short fit, with the best Matérn or RBF kernel as its stationary factor, and that class."""
    model = fit_pilot_model(_set_smoothness(model, Matern32), data)
    stage = _prepare_stage(model, data)
    results: dict[type[Stationary], Minimum] = {Matern32: _fit_stage(model, stage)}
    for kernel_class, start_class in ((Matern12, Matern32), (Matern52, Matern32), (RBF, Matern52)):
        if kernel_class is not RBF or float(results[Matern52].loss) < float(results[Matern32].loss):
            results[kernel_class] = _fit_stage(_set_smoothness(results[start_class].model, kernel_class), stage)
    best_class = min(results, key=lambda cls: float(results[cls].loss) - _DEFAULT_PREFERENCE * (cls is Matern52))
    model = _map_stationary(lambda kernel: best_class(kernel.lengthscale, kernel.variance), results[best_class].model)
    return model, best_class


def add_short_scale(model: VecchiaGP, data: Dataset) -> VecchiaGP:
    """Return a briefly fitted sum of a long and a short scale if that is clearly better than `model`, for one column.

    A long series often has slow variation plus correlated disturbances, between which one lengthscale must compromise.
    """
    assert isinstance(model.kernel, Stationary)
    kernel, noise, stage = model.kernel, model.likelihood.variance, _prepare_stage(model, data)
    if len(distinct_inputs := np.unique(np.asarray(data.X))) < 2:
        return model
    spacing = np.median(np.diff(distinct_inputs))
    variance, noise_variance = float(kernel.variance.value), float(noise.value)
    long_kernel = Matern32(np.asarray(kernel.lengthscale.value), variance)
    short_kernel = Matern12(np.array([3 * spacing]), noise_variance + 0.01 * variance)
    two_scales = _fit_stage(_fit_stage(replace(model, kernel=long_kernel + short_kernel), stage).model, stage)
    one_scale = _fit_stage(_set_smoothness(model, type(kernel)), stage)
    losses = [
        float(result.loss) - _compute_penalty(jax.tree.map(np.asarray, partition(result.model)[0]))
        for result in (one_scale, two_scales)
    ]
    improved: VecchiaGP = two_scales.model
    return improved if losses[0] - losses[1] > _MIN_SHORT_SCALE_GAIN else model


def _prepare_stage(model: VecchiaGP, data: Dataset) -> Stage:
    """Favor rows with distant neighbors. At the spacing of the data alone, a kernel that fails across gaps can win."""
    return select_rows(model.kernel, data, _NUM_NEIGHBORS, _NUM_ROWS, _ORDER_EXPONENT)


def _set_smoothness(model: VecchiaGP, kernel_class: type[Stationary]) -> VecchiaGP:
    return _map_stationary(lambda kernel: _AnyMatern(kernel, kernel_class), model)


def _map_stationary(fn: Callable[[Stationary], Stationary], model: VecchiaGP) -> VecchiaGP:
    def is_stationary(node: Any) -> bool:
        return isinstance(node, Stationary)

    return jax.tree.map(lambda node: fn(node) if is_stationary(node) else node, model, is_leaf=is_stationary)


def _fit_stage(model: VecchiaGP, stage: Stage) -> Minimum:
    return minimize(_compute_loss, model, stage, max_steps=_MAX_STEPS, tolerance=2.0, patience=4, progress=False)


def _compute_penalty(trainable: VecchiaGP) -> Any:
    return 0.5 * sum((raw**2).sum() for raw in jax.tree.leaves(trainable)) / _PENALTY_STD**2


def _compute_loss(model: VecchiaGP, stage: Stage) -> Scalar:
    """The loss of the stage's own rows, without the scaling to all rows."""
    rows, data = stage
    penalty: Scalar = _compute_penalty(partition(model)[0])
    return penalty - model.compute_stage_objective(stage) * rows.valid_row_count / data.valid_row_count
