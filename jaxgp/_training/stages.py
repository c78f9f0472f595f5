"""Training in stages, between which a model rebuilds what it holds fixed, such as its neighbors."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._models.base import AbstractModel
from .._optimizers.loop import Solver
from .._optimizers.minimize import Minimum
from .._optimizers.status import Status
from .._utils.module import replace
from .._utils.precision import float64, is_traced

_PRELIMINARY_TOLERANCE_RATIO = 100
_PRELIMINARY_WINDOW_DIVISOR = 5


def run_stages(run: Callable[[AbstractModel, Solver, int], Minimum], model: AbstractModel, solver: Solver) -> Minimum:
    """Chain `run(model, solver, stage_index)` over the model's stages, which share one budget of steps.

    The stages before the last converge loosely, in at most half of the budget. Only run-time operands of the solver
    differ, so in a direct call all stages share one compiled loop.
    """
    result = None
    for index in range(model.stage_count):
        stage_solver = solver
        if index < model.stage_count - 1:
            stage_solver = _relax_solver(solver, 2 * (model.stage_count - 1))
        elif result is not None:
            stage_solver = solver._replace(max_steps=_apply(lambda a, b: a - b, solver.max_steps, result.steps))
        latest = run(model, stage_solver, index)
        model, result = latest.model, latest if result is None else _concatenate_results(result, latest)
        if not is_traced(result) and result.status == Status.INTERRUPTED:
            break
    assert result is not None
    return result


def _apply(fn: Callable[..., Any], *arrays: jax.Array) -> jax.Array:
    """Evaluate `fn` with NumPy unless an argument is traced, because each operation on the device would compile."""
    if is_traced(arrays):
        return fn(*arrays)
    value = fn(*map(np.asarray, arrays))
    return float64(value) if arrays[0].dtype == np.float64 else jax.device_put(np.asarray(value, arrays[0].dtype))


def _relax_solver(solver: Solver, budget_divisor: int) -> Solver:
    termination = replace(
        solver.termination,
        tolerance=_apply(lambda tolerance: _PRELIMINARY_TOLERANCE_RATIO * tolerance, solver.termination.tolerance),
        window_size=_apply(lambda size: -(-size // _PRELIMINARY_WINDOW_DIVISOR), solver.termination.window_size),
    )
    max_steps = _apply(lambda steps: steps // budget_divisor, solver.max_steps)
    return solver._replace(termination=termination, max_steps=max_steps)


def _concatenate_results(first: Minimum, second: Minimum) -> Minimum:
    if is_traced(second):  # Both histories are padded to `max_steps`.
        is_first = jnp.arange(len(first.history)) < first.steps
        history = jnp.where(is_first, first.history, jnp.roll(second.history, first.steps))
    else:
        history = float64(np.concatenate([first.history, second.history]))
    return replace(second, history=history, steps=_apply(lambda a, b: a + b, first.steps, second.steps))
