"""The driver: one compiled loop when traced, and otherwise segments with progress, checkpoints and interrupts."""

import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree
from tqdm import tqdm

from .._data.validation import to_numpy_if_concrete, validate_integer
from .._parameters.tree_utils import partition
from .._utils.jit import jit_compile
from .._utils.module import Module, replace
from .._utils.precision import float64, is_traced, preserve_float64
from .checkpoint import Checkpoint, CheckpointSpec, PathLike
from .hosts import all_gather
from .interrupts import Interrupt, defer_interrupts
from .lbfgs import LBFGS
from .loop import HISTORY_BUFFER_SIZE, LoopState, MinimizationProblem, Solver, init_state, make_solver, run_steps
from .status import Status

_SECONDS_PER_SEGMENT = 0.25
_SECONDS_PER_CHECKPOINT = 10.0


class Minimum(Module):
    """The result of `minimize`."""

    model: PyTree
    """The best iterate, or the last if the loss is stochastic."""
    loss: Float[Array, "*batch"]
    """The loss at `model`."""
    history: Float[Array, "*batch steps"]
    """The loss after each step. Under `jit` or `vmap` it is padded with NaN to `max_steps`."""
    steps: Int[Array, "*batch"]
    """The number of steps taken, including rejected ones."""
    status_code: Int[Array, "*batch"]
    """The integer value of `status`."""

    @property
    def status(self) -> Any:
        """A `gp.Status`, or an array of their values under `jit` or `vmap`."""
        code = to_numpy_if_concrete(self.status_code)
        return self.status_code if code is None or code.ndim else Status(int(code))


def minimize(
    loss: Callable[..., Float[Array, ""]],
    pytree: PyTree,
    *arguments: Any,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 1000,
    tolerance: Any = 0.0,
    patience: int = 20,
    stochastic: bool = False,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
) -> Minimum:
    """Minimize `loss(pytree, *arguments)` over the trainable part of `pytree`.

    A step with a non-finite loss or gradient is rejected and retried with a smaller step size. In a direct
    call, Ctrl-C returns the best iterate so far, and a second Ctrl-C raises `KeyboardInterrupt`.

    Args:
        loss: A function that returns a scalar.
        pytree: The initial point. `gp.partition` selects its trainable leaves.
        arguments: Data for `loss`. Unlike data in a closure, new values cause no recompilation.
        optimizer: An optax transformation, except `lookahead`, `sam` and `sophia`. The default is L-BFGS with a
            diagonal preconditioner and an Armijo line search (Nocedal and Wright, Numerical Optimization, 2006).
        max_steps: The maximum number of steps, including rejected ones.
        tolerance: Converge once the loss has changed by at most this over `patience` steps. The default
            optimizer needs only `patience / 6` steps if the change is below `tolerance / 1000`.
        patience: The number of steps in the convergence window. Steps in which the optimizer defers its
            update, as in gradient accumulation, do not count.
        stochastic: Whether `loss` is a noisy estimate. It then also receives `step=`, to select a minibatch, and
            the loop converges the sixth time that the mean over `patience` steps improves by at most `tolerance`.
        progress: Whether to show a progress bar. By default, long runs in a terminal or a notebook show one.
        checkpoint: A file to save the state to every ten seconds, and to resume from if it exists.

    Returns:
        The best iterate, its loss, the loss history and the termination status.

    Raises:
        TypeError: If `optimizer` is not a supported optax transformation.
        ValueError: If `pytree` has no trainable leaves, if `stochastic` is set without an `optimizer`, or if
            `checkpoint` belongs to another run or is passed under `jit` or `vmap`.
    """
    if stochastic and optimizer is None:
        raise ValueError(
            "stochastic=True needs an `optimizer` such as optax.adam(0.01), because L-BFGS needs a deterministic loss."
        )
    max_steps, patience = validate_integer(max_steps, "max_steps", minimum=0), validate_integer(patience, "patience")
    solver = make_solver(LBFGS() if optimizer is None else optimizer, max_steps, tolerance, patience, stochastic)
    problem, parameters = make_problem(loss, pytree, arguments, stochastic, jax.config.jax_default_matmul_precision)
    settings = {"max_steps": max_steps, "tolerance": tolerance, "patience": patience, "stochastic": stochastic}
    spec = None if checkpoint is None else CheckpointSpec(checkpoint, problem.arguments, settings)
    return solve(problem, solver, parameters, max_steps, progress, spec)


def make_problem(
    loss_fn: Callable[..., Float[Array, ""]],
    pytree: PyTree,
    arguments: tuple[PyTree, ...],
    stochastic: bool,
    matmul_precision: str | None = "default",
) -> tuple[MinimizationProblem, PyTree]:
    """Return the problem and its initial parameters."""
    parameters, fixed, arguments = jax.tree.map(preserve_float64, (*partition(pytree), arguments))
    if not jax.tree.leaves(parameters):
        raise ValueError(
            "Every parameter is frozen, or there are no floating-point arrays, so there is nothing to train. "
            "model.condition(X, y) computes the posterior without training."
        )
    return MinimizationProblem(loss_fn, fixed, arguments, bool(stochastic), matmul_precision), parameters


def solve(
    problem: MinimizationProblem,
    solver: Solver,
    parameters: PyTree,
    max_steps: int,
    progress: bool | None,
    checkpoint: CheckpointSpec | None,
) -> Minimum:
    """Run `solver` from `parameters`. `max_steps` is `solver.max_steps` as a static value."""
    with defer_interrupts() as interrupt:
        initial_state = state = init_state(problem, solver, parameters)
        if not is_traced((problem, solver, state)):
            # Only a result shows whether the loss or the optimizer closes over tracers.
            state = run_segment(problem, solver, state, 0)
        if is_traced((problem, solver, state)):
            if checkpoint is not None:
                raise ValueError(f"checkpoint={checkpoint.path!r} cannot be written under jit or vmap.")
            return _make_result(problem, *_run_traced(problem, solver, initial_state, max_steps))
        file = None if checkpoint is None else Checkpoint(checkpoint, problem, solver, initial_state)
        with _make_progress_bar(progress, max_steps) as progress_bar:
            state, history = _run_interactively(problem, solver, state, file, progress_bar, interrupt)
        result = _make_result(problem, state, float64(history))
        return mark_interrupted(result) if interrupt.poll(state.step) else result


def run_segment(problem: MinimizationProblem, solver: Solver, state: LoopState, stop_step: int) -> LoopState:
    """Run a direct call up to `stop_step` at most, and wait for the result.

    Benchmarks wrap this function. The best model so far is `problem.combine_parameters(state.best_parameters)`.
    """
    state = run_steps(problem, solver, state, np.int32(stop_step))
    jax.block_until_ready(state.step)
    return state


def mark_interrupted(result: Minimum) -> Any:
    """Return a copy of `result` whose status is `INTERRUPTED`."""
    return replace(result, status_code=jax.device_put(np.int32(Status.INTERRUPTED)))


def _make_result(problem: MinimizationProblem, state: LoopState, history: Float[Array, " steps"]) -> Minimum:
    model = problem.combine_parameters(state.best_parameters)
    return Minimum(model, state.best_loss, history, state.step, state.status)


def _make_progress_bar(progress: bool | None, max_steps: int) -> tqdm:
    is_visible = sys.stderr.isatty() or "ipykernel" in sys.modules if progress is None else progress
    return tqdm(total=max_steps, disable=not is_visible, delay=0 if progress else 2, leave=False)


@jit_compile
def _run_traced(
    problem: MinimizationProblem, solver: Solver, state: LoopState, max_steps: int
) -> tuple[LoopState, Float[Array, " max_steps"]]:
    """Keep the full history out of the inner loop, whose whole carry `vmap` copies at every step."""

    def run_next_segment(carry: tuple[LoopState, Array, Array]) -> tuple[LoopState, Array, Array]:
        state, history, offset = carry
        state = run_steps(problem, solver, state, offset + HISTORY_BUFFER_SIZE)
        history = jax.lax.dynamic_update_slice_in_dim(history, state.history_buffer, offset, 0)
        return state, history, offset + HISTORY_BUFFER_SIZE

    carry = state, jnp.zeros(max_steps + HISTORY_BUFFER_SIZE, jnp.float64), jnp.int32(0)
    state, history, _ = jax.lax.while_loop(lambda carry: carry[0].status == Status.RUNNING, run_next_segment, carry)
    return state, jnp.where(jnp.arange(max_steps) < state.step, history[:max_steps], jnp.nan)


def _run_interactively(
    problem: MinimizationProblem,
    solver: Solver,
    state: LoopState,
    checkpoint: Checkpoint | None,
    progress_bar: tqdm,
    interrupt: Interrupt,
) -> tuple[LoopState, list[float]]:
    """Run segments until the solver terminates or the user interrupts. Return the state and the loss history."""
    state, history = (checkpoint and checkpoint.restore()) or (state, [])
    segment_length, last_save_time = 1, -np.inf
    try:
        while int(state.status) == Status.RUNNING and not interrupt.poll(state.step):
            start_time = time.perf_counter()
            state = run_segment(problem, solver, state, len(history) + segment_length)
            segment_length = _choose_segment_length(segment_length, time.perf_counter() - start_time, state)
            history += _read_new_losses(state, len(history))
            progress_bar.set_postfix_str(f"loss={history[-1]:.6g}", refresh=False)
            progress_bar.update(len(history) - progress_bar.n)
            if checkpoint is not None and time.perf_counter() - last_save_time > _SECONDS_PER_CHECKPOINT:
                checkpoint.save(state, history)
                last_save_time = time.perf_counter()
    except KeyboardInterrupt:
        if interrupt.is_requested:
            raise
        interrupt.is_requested = True  # The application's own SIGINT handler raised.
    finally:
        history += _read_new_losses(state, len(history))
        if checkpoint is not None:
            checkpoint.save(state, history)
    return state, history


def _choose_segment_length(last_length: int, seconds: float, state: LoopState) -> int:
    """Return the number of steps that take about `_SECONDS_PER_SEGMENT` on the slowest host."""
    length = np.clip(last_length * _SECONDS_PER_SEGMENT / (seconds + 1e-6), 1, HISTORY_BUFFER_SIZE)
    return int(all_gather(np.array(length, np.int32), state.step).min())


def _read_new_losses(state: LoopState, start_step: int) -> list[float]:
    return np.asarray(state.history_buffer)[np.arange(start_step, int(state.step)) % HISTORY_BUFFER_SIZE].tolist()
