import functools
import time

import jax

jax.config.update("jax_enable_x64", True)

import equinox as eqx  # noqa: E402
import gpjax as gpx  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402
from problems import (  # noqa: E402
    ADAM_STEP_COUNT,
    JOINT_ROW_COUNT,
    LINEAR_VARIANCE,
    NOISE_VARIANCE,
    SAMPLE_COUNT,
    initialize_peer_parameters,
    make_network_weights,
    make_problem,
    make_problem_batch,
    make_test_inputs,
    measure_fit_predict,
)
from protocol import Operation, run_worker  # noqa: E402

kernels = gpx.kernels
OBJECTIVES = {"exact": gpx.objectives.conjugate_mll, "VFE": gpx.objectives.collapsed_elbo}


class Cauchy(kernels.RBF):
    def __call__(self, x1, x2):
        return 1 / (1 + jnp.sum(((x1 - x2) / kernels.base.val(self.lengthscale)) ** 2))


class Deep(kernels.AbstractKernel):
    weights: list
    kernel: kernels.RBF

    def __init__(self, weights):
        self.weights, self.kernel = list(map(jnp.asarray, weights)), kernels.RBF()
        super().__init__()

    def __call__(self, x1, x2):
        return self.kernel(*(jnp.tanh(x @ self.weights[0]) @ self.weights[1] for x in (x1, x2)))


def build_kernel(case, lengthscales):
    match case.kernel:
        case "Periodic":
            return kernels.Periodic(lengthscale=lengthscales / 2, period=7.0)
        case "Linear" | "Polynomial":
            return getattr(kernels, case.kernel)(variance=1 / case.d)
        case "composite":
            seasonal = kernels.RBF(lengthscale=lengthscales) * kernels.Periodic([0], 0.5)
            return seasonal + kernels.Matern32(lengthscale=lengthscales) + kernels.Linear(variance=LINEAR_VARIANCE)
        case "scalar" | "stationary":
            return Cauchy(lengthscale=lengthscales)
        case "deep":
            return Deep(make_network_weights(case))
    return getattr(kernels, case.kernel)(lengthscale=lengthscales)


def build_model(case, X, y, Z, lengthscales):
    jitter = 0.0 if case.model == "exact" else 1e-6
    prior = gpx.gps.Prior(build_kernel(case, jnp.asarray(lengthscales)), gpx.mean_functions.Zero(), jitter=jitter)
    model = prior * (
        gpx.likelihoods.Bernoulli() if case.model == "probit" else gpx.likelihoods.Gaussian(NOISE_VARIANCE**0.5)
    )
    families = gpx.variational_families
    family = families.CollapsedVariationalGaussian if case.model == "VFE" else families.WhitenedVariationalGaussian
    return model if case.model == "exact" else family(model, jnp.asarray(Z))


def build_training_problem(case):
    X, y, *parameters = make_problem(case)
    return build_model(case, X, y, *parameters), X, 1.0 * (y > 0) if case.model == "probit" else y


def make_objective(case):
    return lambda model, X, y: OBJECTIVES.get(case.model, gpx.objectives.elbo)(model, gpx.Dataset(X, y[:, None]))


def make_operation(case, function, *arguments, summarize=lambda result: []):
    arguments = jax.tree.map(jnp.asarray, arguments)
    function = function if case.mode == "direct" else jax.jit(function)
    return Operation(lambda: jax.block_until_ready(function(*arguments)), summarize)


def is_supported(case):
    return case.kernel not in ("Cosine", "SpectralMixture") and case.model != "FITC"


def prepare_objective(case):
    if not is_supported(case):
        return None
    return make_operation(case, make_objective(case), *build_training_problem(case), summarize=lambda value: [value])


def prepare_gradient(case):
    if not is_supported(case):
        return None
    step = jax.value_and_grad(make_objective(case))
    if case.model_count:
        X, y, Z, lengthscales = make_problem_batch(case)
        models = [build_model(case, None, None, *parameters) for parameters in zip(Z, lengthscales, strict=True)]
        model, step = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models), jax.vmap(step)
    else:
        model, X, y = build_training_problem(case)

    def summarize(result):
        value, gradients = result
        grad_Z = [np.linalg.norm(jax.tree.leaves(gradients.inducing_inputs)[0])] if case.model == "VFE" else []
        return [np.sum(np.asarray(value)), *grad_Z]

    return make_operation(case, step, model, X, y, summarize=summarize)


def prepare_fit(case):
    def compute_loss(*arguments):
        return -gpx.objectives.collapsed_elbo(*arguments)

    def run(model, X, y):
        data, options = gpx.Dataset(X, y[:, None]), {"num_iters": ADAM_STEP_COUNT, "verbose": False, "safe": False}
        model, _ = gpx.fit(model=model, objective=compute_loss, train_data=data, optim=optax.adam(0.01), **options)
        return condition_model(model, X, y)

    return make_operation(case, run, *build_training_problem(case))


def condition_model(model, X, y):
    return model.condition(gpx.Dataset(jnp.asarray(X), jnp.asarray(y)[:, None]))


def prepare_condition(case):
    return make_operation(case, condition_model, *build_training_problem(case))


def prepare_leave_one_out(case):
    if case.model != "exact":
        return None
    return make_operation(
        case,
        lambda *arguments: condition_model(*arguments).loo(),
        *build_training_problem(case),
        summarize=lambda p: [p.sum()],
    )


def make_posterior_operation(
    case, function, covariance="diagonal", summarize=lambda arrays: [np.mean(array) for array in arrays]
):
    posterior, X = (
        condition_model(*build_training_problem(case)),
        make_test_inputs(case)[: JOINT_ROW_COUNT if covariance == "dense" else None],
    )
    return make_operation(case, lambda X: function(posterior(X, covariance=covariance)), X, summarize=summarize)


def prepare_predict(case):
    return make_posterior_operation(case, lambda prediction: (prediction.mean, prediction.variance))


def prepare_mean(case):
    return make_posterior_operation(case, lambda prediction: [prediction.mean])


def prepare_covariance(case):
    return make_posterior_operation(case, lambda prediction: [prediction.covariance()], "dense")


def prepare_sample(case):
    return make_posterior_operation(
        case, lambda prediction: prediction.sample(jax.random.key(0), (SAMPLE_COUNT,)), "dense", lambda _: []
    )


def prepare_sample_functions(case):
    """Independent samples with 1,024 random Fourier features each. Only the variational posterior supports them."""
    case.model = "SVGP"
    posterior = condition_model(*build_training_problem(case))

    def sample_functions(keys, X):
        return jax.lax.map(lambda key: posterior.sample_approx(1, key, 512)(X), keys)

    return make_operation(
        case, sample_functions, jax.random.split(jax.random.key(0), SAMPLE_COUNT), make_test_inputs(case)
    )


def run_vmapped_fits(case):
    X, y, Z, lengthscales = make_problem_batch(case)
    start_time = time.perf_counter()
    models = [build_model(case, None, None, *parameters) for parameters in zip(Z, lengthscales, strict=True)]
    models = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)

    @eqx.filter_jit
    @eqx.filter_vmap
    def fit_models(model, X, y):
        return gpx.fit_lbfgs(
            model=model,
            objective=lambda *arguments: -gpx.objectives.collapsed_elbo(*arguments),
            train_data=gpx.Dataset(X, y[:, None]),
            safe=False,
        )[1]

    loss, first_seconds = float(np.mean(np.asarray(fit_models(models, X, y)))), time.perf_counter() - start_time
    start_time = time.perf_counter()
    fit_models(models, X, y).block_until_ready()
    return {"first_seconds": first_seconds, "seconds": time.perf_counter() - start_time, "loss": loss}


def run_fit_predict(case):
    """Fit VFE with a Matérn-5/2 kernel on standardized data, for at most `case.peer_iteration_count` L-BFGS steps."""
    case.model, case.kernel = "VFE", "Matern52"

    def fit_model(X, y):
        model, _ = gpx.fit_lbfgs(
            model=build_model(case, X, y, *initialize_peer_parameters(X, case.m)),
            objective=lambda *arguments: -gpx.objectives.collapsed_elbo(*arguments),
            train_data=gpx.Dataset(jnp.asarray(X), jnp.asarray(y)[:, None]),
            max_iters=case.peer_iteration_count,
            safe=False,
        )

        @jax.jit
        def predict(model, X, y, X_test):
            latent = condition_model(model, X, y)(X_test, covariance="diagonal")
            return latent.mean, latent.variance + kernels.base.val(model.model.likelihood.obs_stddev) ** 2

        return functools.partial(predict, jax.block_until_ready(model), X, y)

    return measure_fit_predict(case, fit_model, standardize=True)


run_worker(
    [
        prepare_objective,
        prepare_gradient,
        prepare_fit,
        prepare_condition,
        prepare_predict,
        prepare_mean,
        prepare_covariance,
        prepare_sample,
        prepare_leave_one_out,
        prepare_sample_functions,
        run_vmapped_fits,
        run_fit_predict,
    ],
    f"GPJax {gpx.__version__} on JAX {jax.__version__} ({jax.devices()[0].device_kind})",
    lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
)
