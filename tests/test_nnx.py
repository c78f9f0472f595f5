"""A GP head inside an NNX network."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from helpers import assert_allclose
from helpers.problems import make_regression

import jaxgp as gp
from jaxgp.nnx import Fixed, GPModule

X, Y = (jnp.asarray(array, jnp.float32) for array in make_regression(n=256, d=1, noise=0.2))
ADAMW = optax.adamw(0.03, weight_decay=0.01)


def make_head():
    model = gp.VariationalGP(gp.kernels.RBF(0.7), np.linspace(-3, 3, 8))
    model = gp.with_prior(model, lambda m: m.kernel.variance, gp.priors.Gamma(2.0))
    return gp.freeze(gp.with_bounds(model, lambda m: m.kernel.lengthscale, upper=5), lambda m: m.kernel.lengthscale)


class Regressor(nnx.Module):
    def __init__(self):
        self.features = nnx.Linear(1, 1, kernel_init=nnx.initializers.constant(0.5), rngs=nnx.Rngs(0))
        self.head = GPModule(make_head())


def make_training_state():
    network = Regressor()
    state = network, nnx.Optimizer(network, ADAMW, wrt=nnx.Param)
    nnx.update(state, jax.device_put(nnx.state(state), jax.devices()[0]))  # Committed, as orbax's arrays are.
    return state


@nnx.jit
def train_step(network, optimizer):
    optimizer.update(network, nnx.grad(lambda network: -network.head.model.objective(network.features(X), Y))(network))


def train(state, step_count):
    for _ in range(step_count):
        train_step(*state)
    return state


def test_gp_module_marks_only_trainable_leaves_as_params():
    module = GPModule(make_head())
    expected = {"kernel.variance.raw", "inducing.raw", "likelihood.variance.raw", "q.mean", "q.covariance_factor"}
    assert set(nnx.state(module, nnx.Param)["leaves"]) == expected
    assert set(nnx.state(module, Fixed)["leaves"]) == set(module.leaves) - expected
    chex.assert_trees_all_equal(module.model, make_head(), strict=True)


def test_gp_module_rejects_a_class():
    with pytest.raises(TypeError, match="model must be an instance"):
        GPModule(gp.VariationalGP)


def test_network_with_gp_head_learns_the_noise():
    network, _ = train(make_training_state(), 500)
    assert_allclose(network.head.model.likelihood.variance.value, 0.2**2, rtol=0.25)
    assert network.features.kernel[0, 0] != 0.5
    chex.assert_trees_all_equal(nnx.state(network, Fixed), nnx.state(Regressor(), Fixed))
    assert not jax.config.jax_enable_x64


def test_training_resumes_from_orbax_bit_for_bit(tmp_path, compilations):
    state, resumed = train(make_training_state(), 3), make_training_state()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(state))
        with jax.enable_x64():
            nnx.update(resumed, checkpointer.restore(tmp_path / "state", nnx.state(resumed)))
    compilations.clear()
    train(resumed, 3)
    assert not compilations
    chex.assert_trees_all_equal(nnx.state(resumed), nnx.state(train(state, 3)), strict=True)
