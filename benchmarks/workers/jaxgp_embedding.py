"""jaxgp inside a network's training step, and with derivative observations."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from embedding_problems import LEARNING_RATE, TOTAL_ROW_COUNT, make_derivative_problem, make_network_problem
from problems import JITTER, NOISE_VARIANCE
from protocol import Operation

import jaxgp as gp


def compute_loss(weights, head, X, y):
    for weight in weights[:-1]:
        X = jnp.tanh(X @ weight)
    return -head.objective(X @ weights[-1], y, num_data=TOTAL_ROW_COUNT)


def make_equinox_step(weights, head):
    """Return a function of `(X, y)` that takes a step, and returns the loss and the first layer's gradient."""
    trainable, fixed = gp.partition((weights, head))
    adam = optax.adam(LEARNING_RATE)
    state = trainable, adam.init(trainable)

    @eqx.filter_jit
    def update(trainable, adam_state, X, y):
        loss, gradient = jax.value_and_grad(lambda trainable: compute_loss(*eqx.combine(trainable, fixed), X, y))(
            trainable
        )
        updates, adam_state = adam.update(gradient, adam_state)
        return (eqx.apply_updates(trainable, updates), adam_state), (loss, gradient[0][0])

    def step(X, y):
        nonlocal state
        state, outputs = update(*state, X, y)
        return outputs

    return step


def make_nnx_step(weights, head):
    """Return the function of `make_equinox_step`, for an NNX module."""
    from flax import nnx  # Optional, and slow to import.

    from jaxgp.nnx import GPModule

    network = nnx.Dict(weights=nnx.List(map(nnx.Param, weights)), head=GPModule(head))
    optimizer = nnx.Optimizer(network, optax.adam(LEARNING_RATE), wrt=nnx.Param)

    @nnx.jit
    def update(network, optimizer, X, y):
        loss, gradient = nnx.value_and_grad(
            lambda network: compute_loss([weight[...] for weight in network.weights], network.head.model, X, y)
        )(network)
        optimizer.update(network, gradient)
        return loss, gradient["weights"][0][...]

    return lambda X, y: update(network, optimizer, X, y)


def prepare_network_step(case):
    X, y, weights, Z, q_mean = make_network_problem(case)
    X, y, weights = jax.device_put((X, y, weights))
    likelihood = gp.likelihoods.Gaussian(NOISE_VARIANCE)
    head = gp.VariationalGP(gp.kernels.RBF([1.0] * Z.shape[1]), Z, likelihood=likelihood, jitter=JITTER)
    head = eqx.tree_at(lambda model: model.q.mean, head, gp.asarray(q_mean[None]))
    step = {"equinox": make_equinox_step, "nnx": make_nnx_step}[case.framework](weights, head)
    first_outputs = []  # The libraries parameterize the GP differently, so only their first steps agree.

    def run():
        outputs = jax.block_until_ready(step(X, y))
        first_outputs[:] = first_outputs or outputs

    return Operation(run, lambda _: [first_outputs[0], jnp.linalg.norm(first_outputs[1])])


def prepare_derivative_gradient(case):
    """The exact log marginal likelihood of values and derivatives, and its gradient."""
    X, y, gradients, lengthscales = map(gp.asarray, make_derivative_problem(case))
    likelihood = gp.likelihoods.Gaussian(NOISE_VARIANCE, gradient_variance=[NOISE_VARIANCE] * case.d)
    model = gp.ExactGP(gp.kernels.RBF(lengthscales), likelihood=likelihood)
    compute = jax.jit(jax.value_and_grad(lambda model, X, y, gradients: model.objective(X, y, gradients=gradients)))
    return Operation(
        lambda: jax.block_until_ready(compute(model, X, y, gradients)),
        lambda outputs: [outputs[0], jnp.linalg.norm(outputs[1].kernel.lengthscale.raw)],
    )


TASKS = [prepare_network_step, prepare_derivative_gradient]
