"""The convergence criteria, against their definitions on a stored history."""

import jax
import numpy as np
import pytest

import jaxgp as gp
from jaxgp._optimizers.line_search import SearchState
from jaxgp._optimizers.termination import PlateauTermination, WindowTermination

STEPS = np.arange(3000)
LOSSES = np.exp(-STEPS / 200) * (2 + np.random.default_rng(0).uniform(-0.2, 0.2, len(STEPS)))
TOLERANCE = 0.01


@jax.jit
def run_termination(termination, losses):
    # A step size of 2 disables early termination.
    search = SearchState(*gp.asarray([0.0, -1.0, 2.0]))
    return jax.lax.scan(lambda state, loss: termination.update(state, loss, search), termination.init(), losses)[1]


def is_within_tolerance(window_size):
    windows = [LOSSES[max(step + 1 - window_size, 0) : step + 1] for step in STEPS]
    return np.array(
        [len(window) == window_size and np.abs(window - window[-1]).max() <= TOLERANCE for window in windows]
    )


@pytest.mark.parametrize(("window_size", "max_excess"), [(1, 0), (20, 0), (63, 0), (64, 1), (126, 1), (500, 7)])
def test_window_termination_matches_a_sliding_window(window_size, max_excess):
    termination = WindowTermination(gp.asarray(TOLERANCE), np.int32(window_size), is_quasi_newton=True)
    actual = np.asarray(run_termination(termination, gp.asarray(LOSSES)))
    assert actual.any()
    assert (is_within_tolerance(window_size + max_excess) <= actual).all()
    assert (actual <= is_within_tolerance(window_size)).all()


@pytest.mark.parametrize("window_size", [5, 100])
def test_plateau_termination_converges_at_the_sixth_plateau(window_size):
    actual = run_termination(PlateauTermination(gp.asarray(TOLERANCE), np.int32(window_size)), gp.asarray(LOSSES))
    plateaus = np.flatnonzero(-np.diff(LOSSES.reshape(-1, window_size).mean(1)) <= TOLERANCE)
    assert np.argmax(np.asarray(actual)) + 1 == (plateaus[5] + 2) * window_size
