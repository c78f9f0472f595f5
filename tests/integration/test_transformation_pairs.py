"""Every public operation under every ordered pair of JAX transformations, against plain calls.

Each operation is a scalar function of one scalar `t`, which moves the hyperparameters, the data and the test inputs.
One operation evaluates a group of related methods, so that they share a compilation.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, finite_difference
from helpers.problems import make_model, make_regression

import jaxgp as gp

X, Y = make_regression(n=12, d=1)
Z, X_NEW = np.linspace(-2.5, 2.5, 4), gp.asarray([[-1.1], [0.4], [2.0]])
KEY = jax.random.key(0)
POINT, OFFSET = 0.1, 0.3


def build_problem(name, t):
    return make_model(name, gp.kernels.RBF(0.8 + t), Z), gp.asarray(X) + 0.1 * t, gp.asarray(Y) * (1 + t)


def sum_leaves(tree):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(tree))


def evaluate_objectives(t):
    sparse, X, y = build_problem("VFE", t)
    variational = gp.VariationalGP(sparse.kernel, Z, likelihood=gp.likelihoods.Bernoulli())
    exact = gp.objectives.exact(sparse.kernel, X, y, 0.1)
    return sparse.objective(X, y) + exact + variational.objective(X, Y > 0)


def evaluate_conditioning(name, t):
    model, X, y = build_problem(name, t)
    posterior = model.condition(X, y).update(X_NEW + t, t * X_NEW[:, 0])
    return sum_leaves((posterior.mean(X_NEW), model.leave_one_out(X, y)))


POSTERIOR = make_model("FITC", gp.kernels.RBF(), Z).condition(X, Y)
FUNCTIONS = POSTERIOR.sample_functions(KEY, 2, num_waves=4)


def evaluate_predictions(t):
    inputs = X_NEW * (1 + t)
    prediction = POSTERIOR.predict_y(inputs)
    joint = POSTERIOR.covariance(inputs), POSTERIOR.sample(KEY, inputs), FUNCTIONS(inputs)
    return sum_leaves((joint, prediction.interval(), gp.metrics.nlpd(prediction, Y[:3])))


OPERATIONS = {
    "objectives": evaluate_objectives,
    "sparse conditioning": functools.partial(evaluate_conditioning, "FITC"),
    "exact conditioning": functools.partial(evaluate_conditioning, "exact"),
    "predictions": evaluate_predictions,
}
OPERATIONS = {name: jax.jit(operation) for name, operation in OPERATIONS.items()}  # Pairs share the traces.


def stack_points(t):
    return jnp.stack([t, t + OFFSET])


def combine_points(values):
    return values[0] + 2 * values[1]


def loop_over_points(fn):
    return lambda t: fn(t) + 2 * fn(t + OFFSET)


def differentiate_numerically(fn):
    return lambda t: finite_difference(lambda step: fn(t + step), 1e-3)


# Each transformation, and its equivalent on a plain Python function.
TRANSFORMATIONS = {
    "jit": (jax.jit, lambda fn: fn),
    "vmap": (lambda fn: lambda t: combine_points(jax.vmap(fn)(stack_points(t))), loop_over_points),
    "scan": (lambda fn: lambda t: combine_points(jax.lax.map(fn, stack_points(t))), loop_over_points),
    "grad": (jax.grad, differentiate_numerically),
    "jvp": (lambda fn: lambda t: jax.jvp(fn, (t,), (jnp.ones_like(t),))[1], differentiate_numerically),
}


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(TRANSFORMATIONS, repeat=2)))
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_under_transformation_pair_equals_plain_calls(name, outer, inner):
    actual, expected = OPERATIONS[name], lambda t: float(OPERATIONS[name](gp.asarray(t)))
    for transform, emulate in (TRANSFORMATIONS[inner], TRANSFORMATIONS[outer]):
        actual, expected = transform(actual), emulate(expected)
    assert_allclose(jax.jit(actual)(gp.asarray(POINT)), expected(POINT), rtol=1e-5)


@pytest.mark.parametrize("name", ["VFE", "exact"])
def test_grad_of_vmap_with_unbatched_outputs_equals_grad_of_map(name):
    posterior, targets = make_model(name, gp.kernels.RBF(), Z).condition(X, Y), gp.asarray([[0.0], [1.0], [-2.0]])

    def compute_lookahead(map_fn, x):
        return map_fn(lambda y: posterior.update(x, y).mean(X_NEW).min(), targets).mean()

    actual = jax.grad(functools.partial(compute_lookahead, lambda fn, ys: jax.vmap(fn)(ys)))(X_NEW[:1])
    assert_allclose(actual, jax.grad(functools.partial(compute_lookahead, jax.lax.map))(X_NEW[:1]))
