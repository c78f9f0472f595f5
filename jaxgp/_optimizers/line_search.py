"""Backtracking line searches that evaluate one trial point per step of the loop.

A rejected trial reduces the step size, and the next step retries the same direction. The loss is therefore
compiled once, and under `vmap` no batch element waits for the line search of another.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._utils.precision import float64
from .._utils.typing import Flag, Scalar

MIN_STEP_SIZE = 1e-12
_SUFFICIENT_DECREASE = 1e-4
_CURVATURE_RATIO = 0.9


class SearchState(NamedTuple):
    """The one-dimensional problem along the current direction."""

    loss: Scalar
    """At the last accepted iterate."""
    directional_derivative: Scalar
    """At the last accepted iterate."""
    step_size: Scalar
    """Of the next trial, as a multiple of the direction."""


class AbstractLineSearch(eqx.Module):
    """Decides whether to accept a trial point, and chooses the next step size."""

    @abc.abstractmethod
    def is_acceptable(self, state: SearchState, trial_loss: Scalar) -> Flag:
        """Return whether to accept a trial whose loss and gradient are finite."""

    @abc.abstractmethod
    def get_initial_step_size(
        self, state: SearchState, trial_derivative: Scalar, plateau_count: Int[Array, ""]
    ) -> Scalar:
        """Return the first step size along the next direction, after accepting a trial.

        `trial_derivative` is the derivative at that trial along the previous direction.
        """

    def backtrack(self, state: SearchState, trial_loss: Scalar) -> SearchState:
        """Move to the minimum of the interpolating quadratic, clipped to [0.1, 0.5] times the step size."""
        predicted_change = state.step_size * state.directional_derivative
        factor = -predicted_change / (2 * (trial_loss - state.loss - predicted_change))
        # `fmax` maps the NaN from a non-finite trial to the lower limit.
        return state._replace(step_size=state.step_size * jnp.fmin(jnp.fmax(factor, float64(0.1)), 0.5))


class ArmijoSearch(AbstractLineSearch):
    """Accepts a trial that satisfies the Armijo condition."""

    def is_acceptable(self, state: SearchState, trial_loss: Scalar) -> Flag:
        return trial_loss <= state.loss + _SUFFICIENT_DECREASE * state.step_size * state.directional_derivative

    def get_initial_step_size(
        self, state: SearchState, trial_derivative: Scalar, plateau_count: Int[Array, ""]
    ) -> Scalar:
        # A step that fails the Wolfe curvature condition was too short, and its pair does not lengthen the next one.
        is_too_short = trial_derivative < _CURVATURE_RATIO * state.directional_derivative
        return jnp.where(is_too_short, jnp.minimum(2 * state.step_size, 2), 1)


class FiniteSearch(AbstractLineSearch):
    """Accepts every finite trial, for optimizers that choose their own step size."""

    plateau_decay: float = eqx.field(static=True, default=1.0)
    """The factor applied to the step size at each plateau of a stochastic loss."""

    def is_acceptable(self, state: SearchState, trial_loss: Scalar) -> Flag:
        return jnp.ones((), bool)

    def get_initial_step_size(
        self, state: SearchState, trial_derivative: Scalar, plateau_count: Int[Array, ""]
    ) -> Scalar:
        return float64(self.plateau_decay) ** float64(plateau_count)
