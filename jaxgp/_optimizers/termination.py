"""Convergence criteria. Their state has a fixed size, so `tolerance` and `patience` are run-time operands."""

import abc
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._utils.precision import float64
from .._utils.typing import Flag, Scalar
from .line_search import SearchState

_BIN_COUNT = 64
_MAX_PLATEAUS = 6
_EARLY_TOLERANCE_RATIO = 1e-3
"""At 1e-2, some fits stop on a plateau that they would otherwise leave."""

State = TypeVar("State")


class AbstractTermination(eqx.Module, Generic[State]):
    """Tests the sequence of losses for convergence."""

    tolerance: Scalar
    window_size: Int[Array, ""]
    """The `patience` of `minimize`."""

    @abc.abstractmethod
    def init(self) -> State:
        """Return the state before the first step."""

    @abc.abstractmethod
    def update(self, state: State, loss: Scalar, search: SearchState) -> tuple[State, Flag]:
        """Record the loss after a step, and return `(state, has_converged)`."""

    def get_plateau_count(self, state: State) -> Int[Array, ""]:
        """Return the number of plateaus detected so far."""
        return jnp.int32(0)


class WindowState(NamedTuple):
    step_count: Int[Array, ""]
    loss: Scalar
    decrease: Scalar
    """Of the loss in the last step."""
    bin_fill: Int[Array, ""]
    """The number of steps in the newest bin."""
    extrema: Float[Array, "bins 2"]
    """The maximum of (loss, -loss) in each bin, newest first. Bins hold enough steps to span `window_size`."""


class WindowTermination(AbstractTermination[WindowState]):
    """Converges when the last `window_size` losses are within `tolerance` of the latest.

    A window of `_BIN_COUNT` steps or more is rounded up to whole bins.
    """

    is_quasi_newton: bool = eqx.field(static=True)
    """Whether the directional derivative estimates the remaining decrease, which allows earlier termination."""

    def init(self) -> WindowState:
        return WindowState(jnp.int32(0), float64(0), float64(0), jnp.int32(0), jnp.zeros((_BIN_COUNT, 2), jnp.float64))

    def update(self, state: WindowState, loss: Scalar, search: SearchState) -> tuple[WindowState, Flag]:
        decrease = jnp.where(state.step_count > 0, state.loss - loss, 0)
        is_accelerating = decrease > jnp.abs(state.decrease)
        starts_bin = (state.step_count == 0) | (state.bin_fill == self._bin_size)
        latest = jnp.stack([loss, -loss])[None]
        extrema = jnp.where(
            starts_bin,
            jnp.concatenate([latest, state.extrema[:-1]]),
            jnp.concatenate([jnp.maximum(latest, state.extrema[:1]), state.extrema[1:]]),
        )
        state = WindowState(state.step_count + 1, loss, decrease, jnp.where(starts_bin, 1, state.bin_fill + 1), extrema)
        has_stalled = self._compute_max_change(state, self.window_size) <= self.tolerance
        if self.is_quasi_newton:
            return state, has_stalled | self._has_converged_early(state, search)
        # During a learning-rate warm-up the decrease per step is small but growing.
        return state, has_stalled & ~is_accelerating

    @property
    def _bin_size(self) -> Int[Array, ""]:
        return jax.lax.div(self.window_size - 1, np.int32(_BIN_COUNT - 1)) + 1

    def _compute_max_change(self, state: WindowState, step_count: Int[Array, ""]) -> Scalar:
        """Return max |loss - latest loss| over the last `step_count` steps, or NaN if there are fewer."""
        newer_step_counts = state.bin_fill + jnp.arange(-1, _BIN_COUNT - 1, dtype=jnp.int32) * self._bin_size
        changes = state.extrema - jnp.stack([state.loss, -state.loss])[None]
        max_change = jnp.where(newer_step_counts[:, None] < step_count, changes, 0).max()
        return jnp.where(state.step_count >= step_count, max_change, jnp.nan)

    def _has_converged_early(self, state: WindowState, search: SearchState) -> Flag:
        """Test the recent and the predicted decrease together against a much smaller tolerance."""
        recent_decrease = self._compute_max_change(state, jnp.maximum(self.window_size // 6, 3))
        tolerance, predicted_decrease = _EARLY_TOLERANCE_RATIO * self.tolerance, jnp.abs(search.directional_derivative)
        # The prediction is unreliable after a step that was too short (step_size > 1) or rejected (step_size < 1),
        # unless the predicted decrease is so small that rounding error may have caused the rejection.
        is_negligible = predicted_decrease < _EARLY_TOLERANCE_RATIO * tolerance
        is_reliable = (search.step_size == 1) | ((search.step_size < 1) & is_negligible)
        return is_reliable & (recent_decrease + predicted_decrease < tolerance)


class PlateauState(NamedTuple):
    step_count: Int[Array, ""]
    window_sum: Scalar
    previous_window_sum: Scalar
    plateau_count: Int[Array, ""]


class PlateauTermination(AbstractTermination[PlateauState]):
    """Converges at the sixth plateau: a window whose mean loss improves on the last by at most `tolerance`."""

    def init(self) -> PlateauState:
        return PlateauState(jnp.int32(0), float64(0), float64(0), jnp.int32(0))

    def update(self, state: PlateauState, loss: Scalar, search: SearchState) -> tuple[PlateauState, Flag]:
        count, window_sum = state.step_count + 1, state.window_sum + loss
        ends_window = count % self.window_size == 0
        mean_decrease = (state.previous_window_sum - window_sum) / self.window_size
        is_plateau = ends_window & (count > self.window_size) & (mean_decrease <= self.tolerance)
        state = PlateauState(
            count,
            jnp.where(ends_window, 0, window_sum),
            jnp.where(ends_window, window_sum, state.previous_window_sum),
            state.plateau_count + is_plateau,
        )
        return state, state.plateau_count >= _MAX_PLATEAUS

    def get_plateau_count(self, state: PlateauState) -> Int[Array, ""]:
        return state.plateau_count
