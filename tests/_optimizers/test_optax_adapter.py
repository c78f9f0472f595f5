"""Optax transformations whose calling convention differs from Adam's."""

import jax
import numpy as np
import optax
import pytest
from helpers import assert_allclose

import jaxgp as gp

START, OPTIMUM = np.array([-1.2, 1.0]), np.full(2, 3.0)
SGD = optax.sgd(0.02)
SCHEDULE_FREE = optax.contrib.schedule_free_sgd(0.02)


def quadratic(x, step=None):
    return (np.array([1, 10]) * (x - 3) ** 2).sum()


DEFERRING_OPTIMIZERS = {
    "apply_every": optax.chain(optax.sgd(0.001), optax.apply_every(32)),
    "MultiSteps": optax.MultiSteps(SGD, 32),
    "wrapped MultiSteps": optax.chain(optax.clip(100.0), optax.MultiSteps(SGD, 32).gradient_transformation()),
    "zero schedule": optax.sgd(optax.linear_schedule(0.0, 0.02, 1, transition_begin=200)),
    "slow warm-up": optax.sgd(lambda step: 0.02 * (step / 5000) ** 4),
}


@pytest.mark.parametrize("name", DEFERRING_OPTIMIZERS)
def test_minimize_continues_through_zero_updates(name):
    result = gp.minimize(quadratic, START, optimizer=DEFERRING_OPTIMIZERS[name], max_steps=50_000, tolerance=1e-4)
    assert result.status is gp.Status.CONVERGED
    assert_allclose(result.model, OPTIMUM, rtol=0.02)


def test_minimize_continues_through_zero_updates_of_a_stochastic_loss():
    optimizer = DEFERRING_OPTIMIZERS["apply_every"]
    result = gp.minimize(
        quadratic, START, optimizer=optimizer, stochastic=True, max_steps=50_000, patience=2, tolerance=1e-4
    )
    assert result.status is gp.Status.CONVERGED
    assert_allclose(result.model, OPTIMUM, rtol=0.01)


def test_minimize_converges_at_a_zero_gradient():
    result = gp.minimize(quadratic, OPTIMUM, optimizer=optax.adam(0.1), patience=7)
    assert result.status is gp.Status.CONVERGED and result.steps == 7


@pytest.mark.parametrize(
    "optimizer",
    [
        SCHEDULE_FREE,
        gp.natural_gradient(rest=SCHEDULE_FREE),
        optax.partition({"x": SCHEDULE_FREE, "unused": SGD}, ("x", "unused")),
    ],
    ids=["alone", "natural_gradient", "partition"],
)
def test_minimize_returns_the_evaluation_iterate_of_a_schedule_free_optimizer(optimizer):
    # Defazio et al. (2024): x is the running mean of the SGD iterates z, whose gradients are taken at y.
    x = z = START
    for step in range(1, 11):
        z = z - 0.02 * np.array([2, 20]) * (0.9 * x + 0.1 * z - 3)
        x = x + (z - x) / step
    result = gp.minimize(lambda pair: quadratic(pair[0]), (START, START), optimizer=optimizer, max_steps=10)
    assert_allclose(result.model[0], x, rtol=1e-6)
    assert_allclose(result.loss, quadratic(x), rtol=1e-6)


EXTRA_ARGUMENT_OPTIMIZERS = {
    "backtracking": optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20)),
    "zoom": optax.lbfgs(),
    "polyak": optax.polyak_sgd(),
    "reduce_on_plateau": optax.chain(SGD, optax.contrib.reduce_on_plateau()),
}


@pytest.mark.parametrize("name", EXTRA_ARGUMENT_OPTIMIZERS)
def test_minimize_passes_extra_arguments_through_natural_gradient(name):
    optimizer = gp.natural_gradient(rest=EXTRA_ARGUMENT_OPTIMIZERS[name])
    result = gp.minimize(quadratic, START, optimizer=optimizer, stochastic=True, max_steps=400)
    assert_allclose(result.model, OPTIMUM, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("optax.lookahead", optax.lookahead(SGD, 5, 0.5)),
        ("optax.contrib.sophia", optax.contrib.sophia(0.01)),
        ("optax.contrib.sam", optax.contrib.sam(SGD, SGD)),
        ("optax.contrib.sam", optax.chain(optax.clip(1.0), optax.contrib.sam(SGD, SGD, opaque_mode=True))),
    ],
)
def test_minimize_refuses_unsupported_optimizers_before_compiling(name, optimizer, compilations):
    initial = jax.device_put(START)
    gp.minimize(quadratic, initial, optimizer=optax.sgd(0.1), max_steps=0)
    assert compilations
    compilations.clear()
    with pytest.raises(TypeError, match=name):
        gp.minimize(quadratic, initial, optimizer=optimizer)
    assert not compilations
