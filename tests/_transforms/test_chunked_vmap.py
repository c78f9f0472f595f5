"""Chunked `vmap` gives the results of a loop, within the policy's memory budget."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose
from helpers.programs import count_dynamic_control_flow, iterate_equations

import jaxgp as gp
from jaxgp._transforms.chunked_vmap import any_in_batch, with_chunked_vmap
from jaxgp._utils.device import CPU_POLICY, override_policy

pytestmark = pytest.mark.platform

BATCH = np.random.default_rng(0).standard_normal((7, 5))
WEIGHTS = np.linspace(1, 2, 5)


@pytest.fixture(params=[1, 3, 7], ids=lambda size: f"chunks of {size}")
def chunk_size(request):
    with override_policy(CPU_POLICY):
        yield request.param


def make_function(chunk_size):
    def compute_sines(x, weights):
        return with_chunked_vmap(lambda: jnp.sin(x * weights), CPU_POLICY.vmap_elements // chunk_size)

    return compute_sines


def test_chunked_vmap_matches_numpy_and_limits_chunk_size(chunk_size):
    function = jax.jit(jax.vmap(make_function(chunk_size), (1, None)))
    arguments = gp.asarray(BATCH.T), gp.asarray(WEIGHTS)
    assert_allclose(function(*arguments), np.sin(BATCH * WEIGHTS))
    equations = iterate_equations(jax.make_jaxpr(function)(*arguments))
    assert [eqn.outvars[0].aval.size for eqn in equations if eqn.primitive.name == "sin"] == [chunk_size * 5]


def test_chunked_vmap_nests(chunk_size):
    function = jax.vmap(jax.vmap(make_function(chunk_size), (0, None)), (None, 0))
    assert_allclose(jax.jit(function)(gp.asarray(BATCH), gp.asarray(BATCH[:4])), np.sin(BATCH * BATCH[:4, None]))


def test_chunked_vmap_differentiates_inside_and_outside_vmap(chunk_size):
    function, batch, weights = make_function(chunk_size), gp.asarray(BATCH), gp.asarray(WEIGHTS)
    expected = BATCH * np.cos(BATCH * WEIGHTS)
    inner = jax.vmap(jax.grad(lambda x, weights: function(x, weights).sum(), 1), (0, None))
    assert_allclose(jax.jit(inner)(batch, weights), expected)
    outer = jax.grad(lambda weights: jax.vmap(function, (1, None))(batch.T, weights).sum())
    assert_allclose(jax.jit(outer)(weights), expected.sum(0))


def test_chunked_vmap_returns_static_and_unbatched_outputs(chunk_size):
    def compute_outputs(x):
        outputs = with_chunked_vmap(lambda: ("label", 2 * x, jnp.ones(2)), CPU_POLICY.vmap_elements // chunk_size)
        assert outputs[0] == "label"
        return outputs[1:]

    doubled, constant = jax.jit(jax.vmap(compute_outputs))(gp.asarray(BATCH))
    assert_allclose(doubled, 2 * BATCH)
    assert_allclose(constant, np.ones((7, 2)))


def test_any_in_batch_keeps_conditional_under_nested_vmap():
    function = jax.vmap(jax.vmap(lambda x: jax.lax.cond(any_in_batch(x > 4), lambda: -x, lambda: x)))
    x = np.arange(6.0).reshape(2, 3)
    assert_allclose(function(x), -x)
    assert_allclose(function(x - 1), x - 1)
    assert count_dynamic_control_flow(jax.make_jaxpr(function)(x)) == (0, 1)
