"""The default search direction: L-BFGS with a diagonal preconditioner estimated from its (s, y) pairs.

Inducing inputs and hyperparameters differ in curvature by orders of magnitude, whereas `optax.scale_by_lbfgs`
uses a multiple of the identity as its initial inverse Hessian. The step size comes from `line_search.py`.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PyTree

from .._linalg import get_diagonal
from .._utils.precision import float64
from .._utils.typing import Flag
from .natural_parameters import combine_natural, compute_natural_updates, partition_natural

_MEMORY_SIZE = 15
_NATURAL_MEMORY_SIZE = 6
"""Variational parameters are large, and with the natural gradient as preconditioner more pairs save no steps."""
_NATURAL_STEP_SIZE = 0.6
_MAX_NATURAL_DECREMENT = 1.0
"""In nats. The other parameters are held constant until a natural-gradient step predicts a smaller decrease."""
_MAX_COORDINATE_STEP = 2.0
"""A factor of e² in a positive parameter."""


class LBFGSState(NamedTuple):
    position: Float[Array, " p"]
    gradient: Float[Array, " p"]
    is_natural_only: Flag
    """Whether the last update changed only the natural-gradient parameters, so that its pair is discarded."""
    param_diffs: Float[Array, "memory p"]
    """The vectors s, oldest first. Unused rows are zero."""
    grad_diffs: Float[Array, "memory p"]
    """The corresponding vectors y."""


@dataclasses.dataclass(frozen=True)
class LBFGS:
    """Preconditioned L-BFGS, with the interface of an optax transformation."""

    natural: bool = False
    """Whether to precondition by natural gradients where they exist. The loss must be in nats, summed over rows."""

    def _partition(self, tree: PyTree) -> tuple[PyTree, PyTree]:
        euclidean, natural = partition_natural(tree) if self.natural else eqx.partition(tree, True)
        return jax.tree.map(float64, (euclidean, natural))

    def init(self, parameters: PyTree) -> LBFGSState:
        euclidean, natural = self._partition(parameters)
        position, _ = ravel_pytree((euclidean, natural))
        memory_size = _NATURAL_MEMORY_SIZE if jax.tree.leaves(natural) else _MEMORY_SIZE
        zeros = jnp.zeros((memory_size, len(position)), jnp.float64)
        return LBFGSState(position, jnp.zeros_like(position), jnp.zeros((), bool), zeros, zeros)

    def update(self, gradients: PyTree, state: LBFGSState, parameters: PyTree = None) -> tuple[PyTree, LBFGSState]:
        euclidean, natural = self._partition(parameters)
        position, unravel = ravel_pytree((euclidean, natural))
        gradient, _ = ravel_pytree(self._partition(gradients))
        state = _update_memory(state, position, gradient)
        direction, is_natural_only = _compute_direction(state, euclidean, natural)
        return combine_natural(*unravel(direction)), state._replace(is_natural_only=is_natural_only)


def _update_memory(state: LBFGSState, position: Float[Array, " p"], gradient: Float[Array, " p"]) -> LBFGSState:
    s, y = position - state.position, gradient - state.gradient
    # A pair that fails the curvature condition s @ y > 0 would make the inverse Hessian indefinite.
    is_valid = ~state.is_natural_only & (s @ y > 1e-10 * jnp.sqrt((s @ s) * (y @ y)))
    param_diffs, grad_diffs = (
        jnp.where(is_valid, jnp.concatenate([memory[1:], latest[None]]), memory)
        for memory, latest in ((state.param_diffs, s), (state.grad_diffs, y))
    )
    return LBFGSState(position, gradient, state.is_natural_only, param_diffs, grad_diffs)


def _compute_direction(state: LBFGSState, euclidean: PyTree, natural: PyTree) -> tuple[Float[Array, " p"], Flag]:
    """Return the descent direction, with the Euclidean coordinates first, and the next `is_natural_only`."""
    gradient = state.gradient
    products = state.param_diffs @ state.grad_diffs.T
    leaf_sizes = [leaf.size for leaf in jax.tree.leaves(euclidean)]
    split = sum(leaf_sizes)
    diagonal_preconditioner = _estimate_inverse_hessian_diagonal(
        state.param_diffs[:, :split], state.grad_diffs[:, :split], get_diagonal(products), leaf_sizes
    )
    _, unravel_natural = ravel_pytree(natural)

    def precondition(vector: Float[Array, " p"]) -> Float[Array, " p"]:
        updates = compute_natural_updates(natural, unravel_natural(vector[split:]), float64(_NATURAL_STEP_SIZE))
        return ravel_pytree((diagonal_preconditioner * vector[:split], jax.tree.map(jnp.negative, updates)))[0]

    direction = -_apply_inverse_hessian(state, products, precondition)
    max_norm = jnp.abs(direction[:split]).max(initial=0) + 1e-300
    has_pairs = products[-1, -1] > 0
    # While q is far from its optimum, the hyperparameter gradient points toward the noise-only solution.
    is_natural_only = ~has_pairs & (gradient[split:] @ direction[split:] < -_MAX_NATURAL_DECREMENT)
    # Without a pair there is no curvature estimate, so the Euclidean step is normalized.
    initial_scale = jnp.where(jnp.arange(len(direction)) < split, jnp.where(is_natural_only, 0, 0.5 / max_norm), 1)
    direction *= jnp.where(has_pairs, jnp.minimum(1, _MAX_COORDINATE_STEP / max_norm), initial_scale)
    # The natural-gradient update is nonlinear in the gradient, so the result can be an ascent direction.
    return jnp.where(gradient @ direction > 0, -direction, direction), is_natural_only


def _apply_inverse_hessian(
    state: LBFGSState, products: Float[Array, "memory memory"], precondition: Callable[[Array], Array]
) -> Float[Array, " p"]:
    """Apply the two-loop recursion to the gradient, as two triangular solves (Byrd, Nocedal and Schnabel, 1994)."""
    is_unused = jnp.eye(len(products), dtype=bool) & (products == 0)
    upper = jnp.where(is_unused, 1, jnp.triu(products))
    alpha = solve_triangular(upper, state.param_diffs @ state.gradient)
    preconditioned = precondition(state.gradient - alpha @ state.grad_diffs)
    coefficients = solve_triangular(upper, get_diagonal(products) * alpha - state.grad_diffs @ preconditioned, trans=1)
    return preconditioned + coefficients @ state.param_diffs


def _estimate_inverse_hessian_diagonal(
    param_diffs: Float[Array, "memory p"],
    grad_diffs: Float[Array, "memory p"],
    curvatures: Float[Array, " memory"],
    leaf_sizes: list[int],
) -> Float[Array, " p"]:
    """Return D ∝ sqrt(Σ s² / Σ y²) for each coordinate, scaled so that yᵀ D y = sᵀ y for the latest pair."""
    weights = jnp.where(curvatures > 0, 1 / curvatures, 0)
    squares = jnp.stack([weights @ param_diffs**2, weights @ grad_diffs**2])
    # A few pairs give a noisy estimate for one coordinate, so it is shrunk toward the mean of its leaf.
    leaf_indices = np.repeat(np.arange(len(leaf_sizes)), leaf_sizes)
    one_hot = float64(jnp.arange(len(leaf_sizes))[:, None] == leaf_indices[None, :])
    leaf_means = squares @ one_hot.T / float64(np.maximum(leaf_sizes, 1)[None, :])
    param_squares, grad_squares = squares + 0.1 * leaf_means @ one_hot + 1e-100
    unscaled = jnp.sqrt(param_squares / grad_squares)
    return unscaled * (curvatures[-1] + 1e-100) / ((unscaled * grad_diffs[-1] ** 2).sum() + 1e-100)
