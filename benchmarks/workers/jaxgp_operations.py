"""jaxgp's single operations. `case.mode` is "direct", "jit" or "vmap"."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from problems import (
    ADAM_STEP_COUNT,
    JITTER,
    JOINT_ROW_COUNT,
    LINEAR_VARIANCE,
    NOISE_VARIANCE,
    SAMPLE_COUNT,
    SPECTRAL_FREQUENCIES,
    make_network_weights,
    make_problem,
    make_problem_batch,
    make_test_inputs,
)
from protocol import Operation

import jaxgp as gp
from jaxgp import kernels

VMAP_BATCH_SIZE = 2
ADAM = optax.adam(0.01)


class Cauchy(kernels.Kernel):
    lengthscale: gp.Parameter

    def evaluate(self, x1, x2):
        return 1 / (1 + jnp.sum(((x1 - x2) / self.lengthscale.value) ** 2))


class StationaryCauchy(kernels.Stationary):
    def covariance(self, r2):
        return self.variance.value / (1 + r2)


class Features(eqx.Module):
    weights: list

    def __call__(self, x):
        return jnp.tanh(x @ self.weights[0]) @ self.weights[1]


def build_kernel(case, lengthscales):
    match case.kernel:
        case "Periodic":
            return kernels.Periodic(lengthscales, period=7.0)
        case "Linear" | "Polynomial":
            return getattr(kernels, case.kernel)(1 / case.d)
        case "SpectralMixture":
            frequencies = np.array(SPECTRAL_FREQUENCIES)[:, None]
            return kernels.SpectralMixture(
                lengthscales + 0 * frequencies, np.ones(len(frequencies)), frequencies / lengthscales
            )
        case "composite":
            seasonal = kernels.RBF(lengthscales) * kernels.Periodic().on(0)
            return seasonal + kernels.Matern32(lengthscales) + kernels.Linear(LINEAR_VARIANCE)
        case "scalar":
            return Cauchy(gp.Parameter(lengthscales, lower=0))
        case "stationary":
            return StationaryCauchy(lengthscales)
        case "deep":
            return kernels.Deep(Features(list(map(gp.asarray, make_network_weights(case)))), kernels.RBF())
    return getattr(kernels, case.kernel)(lengthscales)


def build_model(case, Z, lengthscales):
    kernel, gaussian = build_kernel(case, lengthscales), gp.likelihoods.Gaussian(NOISE_VARIANCE)
    if case.model == "exact":
        return gp.ExactGP(kernel, likelihood=gaussian)
    if case.model in ("SVGP", "probit"):
        likelihood = gaussian if case.model == "SVGP" else gp.likelihoods.Bernoulli()
        return gp.VariationalGP(kernel, Z, likelihood=likelihood, jitter=JITTER)
    variance = {"SpectralMixture": len(SPECTRAL_FREQUENCIES), "composite": 2}.get(case.kernel, 1)
    return gp.SparseGP(
        kernel, Z, likelihood=gaussian, approximation=getattr(gp, case.model)(), jitter=JITTER / variance
    )


def build_training_problem(case):
    X, y, *parameters = make_problem(case)
    return build_model(case, *parameters), X, y > 0 if case.model == "probit" else y


def build_posterior(case):
    model, X, y = build_training_problem(case)
    return model.condition(X, y)


def make_operation(case, function, pytree, *arrays, summarize=lambda result: [], is_constant=False):
    """Wrap `function(pytree, *arrays)` for `case.mode`. If `is_constant`, `jit` closes over `pytree`, as peers do."""
    batch_size, arguments = 1, (pytree, *arrays)
    if case.mode in ("jit", "vmap"):
        arguments = pytree, *map(gp.asarray, arrays)
    if case.mode == "vmap":
        batch_size, function = VMAP_BATCH_SIZE, jax.jit(jax.vmap(function))
        arguments = jax.tree.map(lambda leaf: jnp.stack([leaf] * batch_size), arguments)
    elif case.mode == "jit":
        function = jax.jit(functools.partial(function, pytree) if is_constant else function)
        arguments = arguments[is_constant:]

    def run():
        return jax.block_until_ready(function(*arguments))

    def summarize_first(result):
        return summarize(jax.tree.map(lambda leaf: np.asarray(leaf)[0], result))

    return Operation(run, summarize_first if case.mode == "vmap" else summarize, batch_size)


def prepare_objective(case):
    return make_operation(
        case, lambda model, X, y: model.objective(X, y), *build_training_problem(case), summarize=lambda value: [value]
    )


def prepare_gradient(case):
    """Differentiate with respect to the trainable partition of the model, as the manual's training loop does."""

    def compute_step(trainable, frozen, X, y):
        return jax.value_and_grad(lambda trainable: eqx.combine(trainable, frozen).objective(X, y))(trainable)

    if case.model_count:
        X, y, *parameters = map(gp.asarray, make_problem_batch(case))
        model, compute_step = (
            jax.vmap(lambda *parameters: build_model(case, *parameters))(*parameters),
            jax.vmap(compute_step),
        )
    else:
        model, X, y = build_training_problem(case)
    if case.tile_count > 1:  # Tiling on the device avoids generating and transferring gigabytes.
        with jax.enable_x64(True):
            X, y = jnp.tile(X, (case.tile_count, 1)), jnp.tile(y, case.tile_count)
    trainable, frozen = gp.partition(model)

    def summarize(result):
        value, gradients = result
        if case.model not in ("VFE", "FITC"):
            return [value]
        grad_Z = np.asarray(gradients.inducing.raw) / np.asarray(model.inducing.scale)
        return [np.sum(np.asarray(value)), np.linalg.norm(grad_Z)]

    return make_operation(
        case, lambda trainable, X, y: compute_step(trainable, frozen, X, y), trainable, X, y, summarize=summarize
    )


def prepare_fit(case):
    return make_operation(
        case,
        lambda *arguments: gp.fit(*arguments, optimizer=ADAM, max_steps=ADAM_STEP_COUNT),
        *build_training_problem(case),
    )


def prepare_from_data(case):
    return make_operation(
        case, lambda _, X, y: gp.SparseGP.from_data(X, y, num_inducing=case.m), None, *make_problem(case)[:2]
    )


def prepare_inducing(case):
    model, X, _ = build_training_problem(case)
    method, takes_kernel = getattr(gp.inducing, case.method), case.method in ("greedy_variance", "pivoted_cholesky")
    X = X[:, 0] if case.method in ("grid", "quantiles") else X
    return make_operation(case, lambda kernel, X: method(X, case.m, *[kernel] * takes_kernel), model.kernel, X)


def prepare_condition(case):
    return make_operation(case, lambda model, X, y: model.condition(X, y), *build_training_problem(case))


def prepare_update(case):
    return make_operation(
        case, lambda posterior, X, y: posterior.update(X, y), build_posterior(case), *make_problem(case, 1)[:2]
    )


def prepare_leave_one_out(case):
    model, X, y = build_training_problem(case)
    return make_operation(
        case, lambda model, X, y: model.leave_one_out(X, y), model, X, y, summarize=lambda p: [p.log_prob(y).sum()]
    )


def compute_leaf_means(result):
    return [np.asarray(leaf).mean() for leaf in jax.tree.leaves(result)]


def make_posterior_operation(case, function, row_count=None, summarize=compute_leaf_means):
    return make_operation(
        case, function, build_posterior(case), make_test_inputs(case)[:row_count], summarize=summarize, is_constant=True
    )


def prepare_predict(case):
    return make_posterior_operation(case, lambda posterior, X: posterior.predict(X))


def prepare_mean(case):
    return make_posterior_operation(case, lambda posterior, X: posterior.mean(X))


def prepare_covariance(case):
    return make_posterior_operation(case, lambda posterior, X: posterior.covariance(X), JOINT_ROW_COUNT)


def prepare_sample(case):
    key = jax.random.key(0)
    return make_posterior_operation(
        case, lambda posterior, X: posterior.sample(key, X, SAMPLE_COUNT), JOINT_ROW_COUNT, lambda _: []
    )


def prepare_sample_functions(case):
    key = jax.random.key(0)
    return make_posterior_operation(
        case, lambda posterior, X: posterior.sample_functions(key, SAMPLE_COUNT)(X), summarize=lambda _: []
    )


def prepare_estimator(case):
    from jaxgp.sklearn import GPClassifier, GPRegressor

    _, X, y = build_training_problem(case)
    cls = GPClassifier if case.model == "probit" else GPRegressor
    return Operation(lambda: cls().fit(X, y).predict(X)) if case.mode == "direct" else None


def prepare_matmul(case):
    """An m × m matrix product, which measures the machine's FLOP rate."""
    return make_operation(case, lambda _, A: A @ A, None, np.ones((case.m, case.m)))


TASKS = [
    prepare_objective,
    prepare_gradient,
    prepare_fit,
    prepare_condition,
    prepare_predict,
    prepare_mean,
    prepare_covariance,
    prepare_sample,
    prepare_from_data,
    prepare_inducing,
    prepare_update,
    prepare_leave_one_out,
    prepare_sample_functions,
    prepare_estimator,
    prepare_matmul,
]
