"""`minimize`, on losses that are unrelated to GPs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_allclose

import jaxgp as gp
from jaxgp._optimizers import loop
from jaxgp._optimizers.lbfgs import LBFGS
from jaxgp._optimizers.minimize import make_problem

START = np.array([-1.2, 1.0])
ADAM = optax.adam(0.01)


def rosenbrock(x, a=1.0):
    return (a - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def quadratic(x):
    return (np.array([1, 10]) * (x - 3) ** 2).sum()


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "optax.lbfgs"])
def test_minimize_converges_with_lbfgs(optimizer, x64_mode):
    result = gp.minimize(rosenbrock, START, optimizer=optimizer, tolerance=1e-20)
    assert result.status is gp.Status.CONVERGED
    assert_allclose(result.model, np.ones(2), rtol=1e-7)
    assert len(result.history) == result.steps < 150


def test_minimize_terminates_early_at_a_minimum():
    result = gp.minimize(quadratic, START, tolerance=1e-3)
    assert result.status is gp.Status.CONVERGED and result.steps < 20
    assert_allclose(result.model, np.full(2, 3), rtol=1e-3)


def test_minimize_continues_on_a_plateau():
    # At the initial point, a unit step decreases the loss by 1e-8 times the tolerance.
    result = gp.minimize(lambda x: -jax.nn.sigmoid(x), np.array(-26.0), tolerance=1e-3)
    assert_allclose(result.loss, -1, rtol=1e-3)


def test_minimize_terminates_early_when_rounding_error_rejects_steps():
    def noisy_loss(x):
        return rosenbrock(x) + 1e-10 * jax.lax.stop_gradient(jnp.sin(1e15 * x[0]))

    result = gp.minimize(noisy_loss, START, tolerance=1e-2, patience=120)
    assert result.status is gp.Status.CONVERGED and result.steps < 120
    assert_allclose(result.model, np.ones(2), rtol=1e-4)


def test_minimize_backtracks_from_nan_with_a_small_gradient():
    with jax.debug_nans(True):
        result = gp.minimize(lambda x: 1e-7 * (-x - 1e-4 * jnp.log(1e-3 - x)), np.array(0.0), tolerance=1e-3)
    assert result.status is gp.Status.CONVERGED and 0 < result.model < 1e-3


def test_minimize_matches_a_python_loop():
    @jax.jit
    def take_step(x, state):
        updates, state = ADAM.update(jax.grad(rosenbrock)(x), state)
        return x + updates, state, rosenbrock(x + updates)

    step_count = 2 * loop.HISTORY_BUFFER_SIZE + 5
    x, expected = gp.asarray(START), []
    state = ADAM.init(x)
    for _ in range(step_count):
        x, state, loss = take_step(x, state)
        expected.append(loss)
    result = gp.minimize(rosenbrock, START, optimizer=ADAM, max_steps=step_count)
    assert result.status is gp.Status.MAX_STEPS
    assert_allclose(result.history, expected, rtol=1e-5)
    assert_allclose(result.model, x, rtol=1e-6)


def test_minimize_pads_the_history_under_vmap():
    def run(a):
        return gp.minimize(lambda x: rosenbrock(x, a), START, optimizer=ADAM, max_steps=700, tolerance=0.01)

    values = gp.asarray([-1.0, 2.0])
    batch = jax.vmap(run)(values)
    assert batch.history.shape == (2, 700) and batch.steps[0] < loop.HISTORY_BUFFER_SIZE < batch.steps[1]
    for index, a in enumerate(values):
        expected = run(a)
        assert batch.status[index] == expected.status
        assert_allclose(np.asarray(batch.history)[index, : expected.steps], expected.history, rtol=1e-8)
        assert np.isnan(np.asarray(batch.history)[index, expected.steps :]).all()


def test_minimize_under_jit_matches_a_direct_call():
    expected = gp.minimize(rosenbrock, START, gp.asarray(2.0), max_steps=30)
    actual = jax.jit(lambda a: gp.minimize(lambda x: rosenbrock(x, a), START, max_steps=30))(gp.asarray(2.0))
    assert_allclose(actual.history, expected.history, rtol=1e-8)
    assert actual.status is expected.status


@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(100.0), optax.chain(optax.lbfgs(), optax.scale(100.0))],
    ids=["sgd", "inner line search"],
)
def test_minimize_rejects_non_finite_steps(optimizer):
    result = gp.minimize(lambda x: x - jnp.log(x), np.array(5.0), optimizer=optimizer, max_steps=50)
    assert np.isfinite(result.history).all() and result.loss < 5 - np.log(5)


def test_minimize_returns_the_best_iterate():
    result = gp.minimize(lambda x: x**2, np.array(1.0), optimizer=optax.sgd(1.1), max_steps=30)
    assert result.model == 1 and result.history[-1] > 1 and result.status is gp.Status.MAX_STEPS


def test_minimize_fails_at_a_non_finite_initial_point():
    result = gp.minimize(jnp.log, np.array(-1.0))
    assert result.status is gp.Status.FAILED and result.model == -1 and result.steps == 0


def test_minimize_keeps_mixed_dtypes():
    initial = {"single": jnp.zeros(2, jnp.float32), "double": START}
    result = gp.minimize(lambda x: quadratic(x["single"]) + quadratic(x["double"]), initial, tolerance=1e-6)
    assert (result.model["single"].dtype, result.model["double"].dtype) == (np.float32, np.float64)
    assert_allclose(result.model["double"], np.full(2, 3), rtol=1e-4)


def test_minimize_shows_progress_on_request(capsys):
    gp.minimize(rosenbrock, START, progress=True)
    assert "/1000" in capsys.readouterr().err
    gp.minimize(rosenbrock, START)
    assert capsys.readouterr().err == ""


def test_minimize_does_not_recompile_for_new_settings(compilations):
    def loss(x):
        return rosenbrock(x)

    gp.minimize(loss, START, max_steps=5)
    assert compilations
    compilations.clear()
    result = gp.minimize(loss, START, max_steps=10**12, tolerance=1e-9, patience=7)
    assert result.status is gp.Status.CONVERGED and not compilations


def test_minimize_applies_the_matmul_precision_only_to_the_loss():
    precisions = []

    def loss(x):
        precisions.append(jax.config.jax_default_matmul_precision)
        return rosenbrock(x)

    expected = gp.minimize(rosenbrock, START)
    with jax.default_matmul_precision("BF16_BF16_F32"), jax.numpy_rank_promotion("raise"):
        actual = gp.minimize(loss, START)
        gp.minimize(loss, START, optimizer=optax.lbfgs(), max_steps=1)
    assert len(precisions) > 2 and set(precisions) == {"BF16_BF16_F32"}
    assert_allclose(actual.history, expected.history, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "has_inner_loop"),
    [(LBFGS(), False), (ADAM, False), (optax.lbfgs(), True)],
    ids=["default", "adam", "optax.lbfgs"],
)
def test_run_steps_has_no_control_flow_in_a_step(optimizer, has_inner_loop):
    problem, parameters = make_problem(rosenbrock, START, (), stochastic=False)
    solver = loop.make_solver(optimizer, max_steps=5, tolerance=0.0, patience=3, stochastic=False)
    state = loop.init_state(problem, solver, parameters)
    text = str(jax.make_jaxpr(lambda state: loop.run_steps(problem, solver, state, np.int32(5)))(state))
    assert (text.count("while[") + text.count("cond[") > 1) == has_inner_loop
