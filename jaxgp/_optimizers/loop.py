"""One optimization step, and the compiled loop around it.

A step evaluates the loss and its gradient once, at a trial point, which the line search accepts or rejects.
It uses selects and no `cond`, because on a GPU each data-dependent branch synchronizes with the host.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PyTree

from .._utils.jit import jit_compile
from .._utils.precision import float64
from .._utils.typing import Flag, Scalar
from .lbfgs import LBFGS
from .line_search import MIN_STEP_SIZE, AbstractLineSearch, ArmijoSearch, FiniteSearch, SearchState
from .optax_adapter import Optimizer, get_evaluation_parameters, init_optimizer, is_update_deferred, update_optimizer
from .status import Status
from .termination import AbstractTermination, PlateauTermination, WindowTermination

HISTORY_BUFFER_SIZE = 256
"""The maximum number of steps in one call of `run_steps`."""
_MAX_COUNT = 2**31 - 1 - HISTORY_BUFFER_SIZE

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class PlateauDecay:
    """An optimizer whose step size is multiplied by `factor` at each plateau of a stochastic loss."""

    optimizer: Optimizer
    factor: float


class Solver(NamedTuple):
    """The algorithm: a search direction, a line search and a convergence criterion."""

    optimizer: Optimizer | LBFGS
    line_search: AbstractLineSearch
    termination: AbstractTermination[PyTree]
    max_steps: Int[Array, ""]
    may_defer_updates: bool


def make_solver(
    optimizer: Optimizer | LBFGS | PlateauDecay,
    max_steps: int,
    tolerance: float | Scalar,
    patience: int,
    stochastic: bool,
) -> Solver:
    """Select the line search and the convergence criterion for `optimizer`.

    Raises:
        TypeError: If `optimizer` is not an optax transformation.
    """
    is_lbfgs = isinstance(optimizer, LBFGS)
    line_search = ArmijoSearch() if is_lbfgs else FiniteSearch()
    if isinstance(optimizer, PlateauDecay):
        optimizer, line_search = optimizer.optimizer, FiniteSearch(optimizer.factor)
    if not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer must be an optax transformation such as optax.adam(0.01), got {optimizer!r}.")
    step_limit, window_size = (jax.device_put(np.int32(min(value, _MAX_COUNT))) for value in (max_steps, patience))
    termination = (
        PlateauTermination(float64(tolerance), window_size)
        if stochastic
        else WindowTermination(float64(tolerance), window_size, is_quasi_newton=is_lbfgs)
    )
    return Solver(optimizer, line_search, termination, step_limit, may_defer_updates=not is_lbfgs)


class MinimizationProblem(NamedTuple):
    """The loss as a function of the trainable parameters."""

    loss_fn: Callable[..., Scalar]
    fixed: PyTree
    """The second result of `gp.partition`."""
    arguments: tuple[PyTree, ...]
    stochastic: bool
    matmul_precision: str | None
    """The `jax.default_matmul_precision` for `loss_fn`. The optimizer runs under `numerical_defaults`."""

    def combine_parameters(self, parameters: PyTree) -> PyTree:
        """Return the whole pytree for these trainable parameters."""
        return eqx.combine(parameters, self.fixed)

    def compute_loss(self, parameters: PyTree, step: Int[Array, ""]) -> Scalar:
        keywords = {"step": step + 1} if self.stochastic else {}
        with jax.default_matmul_precision(self.matmul_precision):
            return float64(self.loss_fn(self.combine_parameters(parameters), *self.arguments, **keywords))


class Iterate(NamedTuple):
    """The last accepted point, and the direction that the optimizer chose there."""

    parameters: PyTree
    optimizer_state: PyTree
    direction: PyTree
    is_deferred: Flag
    """Whether `direction` is zero because the optimizer defers its update."""
    search: SearchState
    reported_loss: Scalar
    """The loss at the evaluation parameters, which differ from `parameters` only for schedule-free optimizers."""


class LoopState(NamedTuple):
    step: Int[Array, ""]
    """The number of completed steps. It starts at -1, because the loop also evaluates the initial point."""
    status: Int[Array, ""]
    iterate: Iterate
    termination_state: PyTree
    best_parameters: PyTree
    best_loss: Scalar
    history_buffer: Float[Array, " buffer"]
    """A ring buffer: the loss after step i + 1 is at index `i % HISTORY_BUFFER_SIZE`."""


@jit_compile
def init_state(problem: MinimizationProblem, solver: Solver, parameters: PyTree) -> LoopState:
    """Return the state before the initial evaluation, on the devices that hold `problem`."""
    iterate = Iterate(
        parameters=parameters,
        optimizer_state=init_optimizer(solver.optimizer, parameters),
        direction=optax.tree.zeros_like(parameters),
        is_deferred=jnp.ones((), bool),
        search=SearchState(loss=float64(jnp.inf), directional_derivative=float64(0), step_size=float64(1)),
        reported_loss=float64(jnp.inf),
    )
    state = LoopState(
        step=jnp.int32(-1),
        status=jnp.int32(Status.RUNNING),
        iterate=iterate,
        termination_state=solver.termination.init(),
        best_parameters=parameters,
        best_loss=float64(jnp.inf),
        history_buffer=jnp.zeros(HISTORY_BUFFER_SIZE, jnp.float64),
    )
    # A weak type would make the second segment compile again.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state)


@jit_compile
def run_steps(
    problem: MinimizationProblem, solver: Solver, state: LoopState, stop_step: np.int32 | Int[Array, ""]
) -> LoopState:
    """Step until the solver terminates or `state.step == stop_step`."""
    return jax.lax.while_loop(
        lambda state: (state.status == Status.RUNNING) & (state.step < stop_step),
        lambda state: _take_step(problem, solver, state),
        state,
    )


def _take_step(problem: MinimizationProblem, solver: Solver, state: LoopState) -> LoopState:
    def loss_fn(parameters: PyTree) -> Scalar:
        return problem.compute_loss(parameters, state.step)

    current = state.iterate
    trial = optax.apply_updates(current.parameters, optax.tree.scale(current.search.step_size, current.direction))
    loss, gradients = jax.value_and_grad(loss_fn)(trial)
    evaluation_parameters = get_evaluation_parameters(current.optimizer_state, trial)
    reported_parameters, reported_loss = (
        (trial, loss) if evaluation_parameters is None else (evaluation_parameters, loss_fn(evaluation_parameters))
    )
    is_finite = jnp.isfinite(loss + reported_loss + _compute_inner_product(gradients, gradients))
    is_accepted = is_finite & solver.line_search.is_acceptable(current.search, loss)

    # The update is discarded after a rejection. It then runs at the last accepted point with a zero gradient,
    # so that loops inside the optimizer see no NaN and exit at once.
    parameters, gradients, finite_loss = _select(
        is_accepted,
        (trial, gradients, loss),
        (current.parameters, optax.tree.zeros_like(gradients), current.search.loss),
    )
    direction, optimizer_state = update_optimizer(
        solver.optimizer, gradients, current.optimizer_state, parameters, finite_loss, loss_fn
    )
    step_size = solver.line_search.get_initial_step_size(
        current.search,
        _compute_inner_product(gradients, current.direction),
        solver.termination.get_plateau_count(state.termination_state),
    )
    is_deferred = jnp.zeros((), bool)
    if solver.may_defer_updates:
        is_deferred = is_update_deferred(direction, gradients, current.optimizer_state, optimizer_state)
    accepted = Iterate(
        parameters=parameters,
        optimizer_state=optimizer_state,
        direction=direction,
        is_deferred=is_deferred,
        search=SearchState(loss, _compute_inner_product(gradients, direction), step_size),
        reported_loss=reported_loss,
    )
    rejected = current._replace(search=solver.line_search.backtrack(current.search, loss))
    iterate = _select(is_accepted, accepted, rejected)

    # Losses on different minibatches are not comparable, so there the latest iterate is kept.
    is_best = is_accepted & (problem.stochastic | (reported_loss < state.best_loss))
    best_parameters, best_loss = _select(
        is_best, (reported_parameters, reported_loss), (state.best_parameters, state.best_loss)
    )
    is_current_slot = jnp.arange(HISTORY_BUFFER_SIZE) == jnp.maximum(state.step, 0) % HISTORY_BUFFER_SIZE
    history_buffer = jnp.where(is_current_slot, iterate.reported_loss, state.history_buffer)
    termination_state, status = _check_termination(solver, state, iterate, is_finite)
    return LoopState(state.step + 1, status, iterate, termination_state, best_parameters, best_loss, history_buffer)


def _check_termination(
    solver: Solver, state: LoopState, iterate: Iterate, is_finite: Flag
) -> tuple[PyTree, Int[Array, ""]]:
    """Return the termination state and the status after the step from `state` to `iterate`."""
    # The initial evaluation and deferred updates leave the loss unchanged, so they do not count toward `patience`.
    termination_state, has_converged = _select(
        state.iterate.is_deferred,
        (state.termination_state, jnp.zeros((), bool)),
        solver.termination.update(state.termination_state, iterate.reported_loss, iterate.search),
    )
    has_failed = ~is_finite & (has_converged | (state.step < 0) | (iterate.search.step_size < MIN_STEP_SIZE))
    status = jnp.where(state.step + 1 >= solver.max_steps, Status.MAX_STEPS.value, Status.RUNNING.value)
    status = jnp.where(has_failed, Status.FAILED.value, jnp.where(has_converged, Status.CONVERGED.value, status))
    return termination_state, status.astype(jnp.int32)


def _select(predicate: Flag, on_true: T, on_false: T) -> T:
    """Select between two pytrees, keeping the dtypes of `on_false`."""
    return jax.tree.map(lambda x, y: jax.lax.select(predicate, jnp.asarray(x, y.dtype), y), on_true, on_false)


def _compute_inner_product(left: PyTree, right: PyTree) -> Scalar:
    # In float64, because the squared norm of a finite float32 gradient can overflow.
    left_vector, right_vector = (ravel_pytree(jax.tree.map(float64, tree))[0] for tree in (left, right))
    return left_vector @ right_vector
