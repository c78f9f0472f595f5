"""The calling conventions of optax transformations, beyond `update(gradients, state, parameters)`."""

from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from .._utils.typing import Flag, Scalar

Optimizer: TypeAlias = optax.GradientTransformation

_UNSUPPORTED_STATES = {
    optax.LookaheadState: "optax.lookahead, which needs separate fast and slow parameters",
    optax.contrib.SAMState: "optax.contrib.sam, which needs gradients at adversarial parameters",
    optax.contrib.HutchinsonState: "optax.contrib.sophia, which needs Hessian-vector products",
}
_LINE_SEARCH_STATES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)
_X64_STATES = (optax.MultiStepsState, optax.AddNoiseState, optax.contrib.ScheduleFreeState)
"""Transformations that mix float32 into a float64 update, and so fail or warn, unless x64 is on."""


def _find_states(state: PyTree, state_type: type | tuple[type, ...]) -> list[PyTree]:
    """Return the states of the transformations of one type, however they are chained or wrapped."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, state_type))
    return [node for node in nodes if isinstance(node, state_type)]


def init_optimizer(optimizer: Optimizer, parameters: PyTree) -> PyTree:
    """Return the initial optimizer state.

    Raises:
        TypeError: If `optimizer` contains a transformation that the loop cannot run.
    """
    with jax.enable_x64(True):  # Otherwise the state that stores the loss would be float32.
        state = jax.tree.map(jnp.asarray, optimizer.init(parameters))
    for state_type, description in _UNSUPPORTED_STATES.items():
        if _find_states(state, state_type):
            raise TypeError(
                f"`optimizer` contains {description}. gp.fit and gp.minimize do not support it: "
                "use another optimizer, or write a training loop with gp.partition."
            )
    return state


def update_optimizer(
    optimizer: Optimizer,
    gradients: PyTree,
    state: PyTree,
    parameters: PyTree,
    loss: Scalar,
    loss_fn: Callable[[PyTree], Scalar],
) -> tuple[PyTree, PyTree]:
    """Return `(updates, state)`, passing the extra arguments that optax's line searches and schedules take."""
    caller_x64 = jax.config.jax_enable_x64

    def value_fn(parameters: PyTree) -> Scalar:
        with jax.enable_x64(caller_x64):
            return loss_fn(parameters)

    needs_x64 = bool(_find_states(state, _X64_STATES))
    with jax.enable_x64(caller_x64 or needs_x64):
        transformation = optax.with_extra_args_support(optimizer)
        return transformation.update(gradients, state, parameters, value=loss, grad=gradients, value_fn=value_fn)


def is_update_deferred(updates: PyTree, gradients: PyTree, state: PyTree, next_state: PyTree) -> Flag:
    """Return whether a zero update comes from gradient accumulation or a schedule, and so is no sign of convergence.

    It is a sign of convergence if the gradient is zero, if the state is a fixed point, or if a line search chose it.
    """
    if _find_states(state, _LINE_SEARCH_STATES):
        return jnp.zeros((), bool)
    has_state_changed = _any_nonzero(jax.tree.map(lambda old, new: old != new, state, next_state))
    return ~_any_nonzero(updates) & _any_nonzero(gradients) & has_state_changed


def _any_nonzero(tree: PyTree) -> Flag:
    return jax.tree.reduce(jnp.logical_or, jax.tree.map(jnp.any, tree), jnp.zeros((), bool))


def get_evaluation_parameters(state: PyTree, parameters: PyTree) -> PyTree | None:
    """Return the averaged iterate of a schedule-free optimizer, or None for any other optimizer."""
    evaluation_parameters = None
    for inner_state in _find_states(state, optax.contrib.ScheduleFreeState):
        # Under `optax.partition` or `natural_gradient`, the state covers only some of the parameters.
        z = jax.tree.map(
            lambda node: None if isinstance(node, optax.MaskedNode) else node,
            inner_state.z,
            is_leaf=lambda node: isinstance(node, optax.MaskedNode),
        )
        y = jax.tree.map(lambda z, y: None if z is None else y, z, parameters, is_leaf=lambda node: node is None)
        averaged = optax.contrib.schedule_free_eval_params(inner_state._replace(z=z), y)
        evaluation_parameters = eqx.combine(
            averaged, parameters if evaluation_parameters is None else evaluation_parameters
        )
    return evaluation_parameters
