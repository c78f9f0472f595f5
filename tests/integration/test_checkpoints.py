"""Checkpoints by other libraries: a narrowed model is refused, and the manual's recipes are exact."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import assert_allclose

import jaxgp as gp

TIMES = 1.7e9 + 60.0 * np.arange(16)
Y = np.sin(np.arange(16) / 3)
REFUSAL = r"has dtype float32, but jaxgp stored it as float64.*with jax\.enable_x64\(\):"


@pytest.fixture(scope="module")
def model():
    return gp.SparseGP(gp.kernels.RBF(200.1), TIMES[::3], mean=gp.means.Constant(0.1))


@pytest.fixture(scope="module")
def posterior(model):
    return model.condition(TIMES, Y)


def narrow(tree):
    return jax.tree.map(lambda leaf: np.float32(leaf) if leaf.dtype == np.float64 else leaf, tree)


def test_posterior_restored_by_orbax_defaults_is_refused(posterior, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "posterior", posterior)
        restored = checkpointer.restore(tmp_path / "posterior", posterior)
    for method in (restored.predict, restored.predict_y, restored.mean, restored.covariance):
        with pytest.raises(TypeError, match=REFUSAL):
            method(TIMES)


def test_posterior_with_any_one_narrowed_leaf_is_refused(posterior):
    items, structure = jax.tree.flatten_with_path(posterior)
    indices = [i for i, (path, leaf) in enumerate(items) if leaf.dtype == np.float64 and path[-1].name != "raw"]
    assert len(indices) > 10
    for index in indices:
        leaves = [narrow(leaf) if i == index else leaf for i, (_, leaf) in enumerate(items)]
        with pytest.raises(TypeError, match=REFUSAL):
            structure.unflatten(leaves).mean(TIMES)


@pytest.mark.usefixtures("x64_mode")
def test_narrowed_model_is_refused_but_printable(model):
    narrowed = narrow(model)
    for use in (lambda m: m.objective(TIMES, Y), lambda m: m.kernel(TIMES), lambda m: m.inducing.value):
        with pytest.raises(TypeError, match=f"Parameter.offset {REFUSAL}"):
            use(narrowed)
    assert "float32" in repr(narrowed)


def test_narrowed_sampled_functions_are_refused(posterior):
    functions = eqx.filter_eval_shape(posterior.sample_functions, 0)
    functions = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), functions)
    with pytest.raises(TypeError, match=REFUSAL):
        eqx.tree_at(lambda f: f.groups[0].conditioning_inputs, functions, replace_fn=narrow)(TIMES)


def test_numpy_leaves_are_exact_in_direct_calls_and_refused_through_jit(model, posterior):
    host_model, host_posterior = jax.device_get((model, posterior))
    assert_allclose(host_model.inducing.value, TIMES[::3, None], rtol=0)
    assert_allclose(host_model.condition(TIMES, Y).mean(TIMES), posterior.mean(TIMES), rtol=0)
    assert_allclose(host_posterior.mean(TIMES), posterior.mean(TIMES), rtol=0)
    with pytest.raises(TypeError, match=REFUSAL):
        jax.jit(lambda posterior: posterior.mean(TIMES))(host_posterior)


def test_float32_trainable_leaves_are_accepted():
    model = gp.VariationalGP(gp.kernels.RBF(200.1), TIMES[::3])
    trainable, fixed = gp.partition(model)
    posterior = eqx.combine(narrow(trainable), fixed).posterior()
    assert_allclose(posterior.predict(TIMES).variance, np.ones(16), rtol=1e-12)


def restore_with_orbax(directory, state, like):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state)
        with jax.enable_x64():
            return checkpointer.restore(directory / "state", like)


def restore_with_orbax_manager(directory, state, like):
    with ocp.CheckpointManager(directory) as manager:
        manager.save(0, args=ocp.args.StandardSave(state))
        manager.wait_until_finished()
        with jax.enable_x64():
            return manager.restore(0, args=ocp.args.StandardRestore(like))


def restore_with_equinox(directory, state, like):
    eqx.tree_serialise_leaves(directory / "state.eqx", state)
    with jax.enable_x64():
        return jax.device_put(eqx.tree_deserialise_leaves(directory / "state.eqx", like), jax.devices()[0])


@jax.jit
def take_step(state):
    trainable, fixed = gp.partition(state["modules"])
    updates, adam_state = optax.adam(0.1).update(jax.tree.map(jnp.cos, trainable), state["adam"])
    return state | {"modules": eqx.combine(optax.apply_updates(trainable, updates), fixed), "adam": adam_state}


@pytest.mark.parametrize("restore", [restore_with_orbax, restore_with_orbax_manager, restore_with_equinox])
def test_recipe_restores_training_state_exactly_without_recompiling(restore, model, posterior, tmp_path, compilations):
    modules = eqx.nn.Linear(1, 1, key=jax.random.key(0)), model
    like = {"modules": modules, "adam": optax.adam(0.1).init(gp.partition(modules)[0]), "posterior": posterior}
    like = jax.device_put(like, jax.devices()[0])
    state = take_step(like)
    expected, restored = take_step(state), restore(tmp_path, state, like)
    compilations.clear()
    actual = take_step(restored)
    assert not compilations
    chex.assert_trees_all_equal(actual, expected, strict=True)
