import os
import time

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import gpflow
import numpy as np
import tensorflow as tf
from gpflow import kernels
from problems import (
    ADAM_STEP_COUNT,
    JOINT_ROW_COUNT,
    LINEAR_VARIANCE,
    NOISE_VARIANCE,
    SAMPLE_COUNT,
    SPECTRAL_FREQUENCIES,
    compute_metrics,
    initialize_peer_parameters,
    load_dataset,
    make_network_weights,
    make_problem,
    make_test_inputs,
    measure_fit_predict,
    standardize_dataset,
)
from protocol import Operation, run_worker


class Cauchy(kernels.AnisotropicStationary):
    def K_d(self, differences):
        return 1 / (1 + tf.reduce_sum(differences**2, -1))


class StationaryCauchy(kernels.IsotropicStationary):
    def K_r2(self, r2):
        return 1 / (1 + r2)


class Deep(kernels.Kernel):
    def __init__(self, weights):
        super().__init__()
        self.weights, self.kernel = list(map(tf.Variable, weights)), kernels.RBF()

    def compute_features(self, X):
        return tf.tanh(X @ self.weights[0]) @ self.weights[1]

    def K(self, X, X2=None):
        return self.kernel.K(self.compute_features(X), None if X2 is None else self.compute_features(X2))

    def K_diag(self, X):
        return self.kernel.K_diag(X)


def build_kernel(case, lengthscales):
    match case.kernel:
        case "Periodic":
            return kernels.Periodic(kernels.RBF(lengthscales=lengthscales / 2), 7.0)
        case "Linear":
            return kernels.Linear(1 / case.d)
        case "Polynomial":
            return kernels.Polynomial(2.0, 1 / case.d)
        case "SpectralMixture":
            return kernels.Sum(
                [
                    kernels.RBF(lengthscales=lengthscales) * kernels.Cosine(lengthscales=lengthscales / c)
                    for c in SPECTRAL_FREQUENCIES
                ]
            )
        case "composite":
            periodic = kernels.Periodic(kernels.RBF(lengthscales=0.5, active_dims=[0]))
            seasonal = kernels.RBF(lengthscales=lengthscales) * periodic
            return seasonal + kernels.Matern32(lengthscales=lengthscales) + kernels.Linear(LINEAR_VARIANCE)
        case "scalar":  # GPflow has no pairwise kernel interface. The closest takes pairwise differences.
            return Cauchy(lengthscales=lengthscales)
        case "stationary":
            return StationaryCauchy(lengthscales=lengthscales)
        case "deep":
            return Deep(make_network_weights(case))
    return getattr(kernels, case.kernel)(lengthscales=lengthscales)


def build_model(case, X, y, Z, lengthscales):
    kernel = build_kernel(case, lengthscales)
    if case.model == "exact":
        return gpflow.models.GPR((X, y[:, None]), kernel, noise_variance=NOISE_VARIANCE)
    if case.model in ("SVGP", "probit"):
        likelihood = (
            gpflow.likelihoods.Gaussian(NOISE_VARIANCE) if case.model == "SVGP" else gpflow.likelihoods.Bernoulli()
        )
        return gpflow.models.SVGP(kernel, likelihood, Z, num_data=len(X))
    cls = {"VFE": gpflow.models.SGPR, "FITC": gpflow.models.GPRFITC}[case.model]
    return cls((X, y[:, None]), kernel, Z, noise_variance=NOISE_VARIANCE)


def compile_function(case, function):
    return function if case.mode == "direct" else tf.function(function, jit_compile=case.mode == "xla")


def prepare_objective(case):
    return Operation(compile_function(case, build_model(case, *make_problem(case)).training_loss), lambda loss: [-loss])


def prepare_gradient(case):
    X, y, *parameters = make_problem(case)
    model, y = build_model(case, X, y, *parameters), 1.0 * (y > 0) if case.model == "probit" else y
    data = [(tf.constant(X), tf.constant(y[:, None]))] if case.model in ("SVGP", "probit") else []

    def step(*data):
        with tf.GradientTape() as tape:
            loss = model.training_loss(*data)
        return loss, tape.gradient(loss, model.trainable_variables)

    def summarize(result):
        return [-result[0]] + ([tf.norm(result[1][0])] if case.model in ("VFE", "FITC") else [])

    step = compile_function(case, step)
    return Operation(lambda: step(*data), summarize)


def prepare_fit(case):
    model, adam = build_model(case, *make_problem(case)), gpflow.keras.tf_keras.optimizers.Adam(0.01)
    adam.build(model.trainable_variables)
    step = compile_function(case, lambda: adam.minimize(model.training_loss, model.trainable_variables))
    posterior = compile_function(case, lambda: model.posterior().cache)
    return Operation(lambda: ([step() for _ in range(ADAM_STEP_COUNT)], posterior()))


def prepare_condition(case):
    model = build_model(case, *make_problem(case))
    return Operation(compile_function(case, lambda: model.posterior().cache))


def make_posterior_operation(
    case, function, row_count=None, summarize=lambda arrays: [np.mean(array) for array in arrays]
):
    posterior, X = build_model(case, *make_problem(case)).posterior(), tf.constant(make_test_inputs(case)[:row_count])
    run = compile_function(case, lambda X: function(posterior, X))
    return Operation(lambda: run(X), summarize)


def prepare_predict(case):
    return make_posterior_operation(case, lambda posterior, X: posterior.predict_f(X))


def prepare_mean(case):
    return make_posterior_operation(case, lambda posterior, X: posterior.predict_f(X)[:1])


def prepare_covariance(case):
    return make_posterior_operation(
        case, lambda posterior, X: posterior.predict_f(X, full_cov=True)[1:], JOINT_ROW_COUNT
    )


def prepare_sample(case):
    def sample_posterior(posterior, X):
        mean, covariance = posterior.predict_f(X, full_cov=True)
        return gpflow.conditionals.util.sample_mvn(tf.transpose(mean), covariance, True, SAMPLE_COUNT)

    return make_posterior_operation(case, sample_posterior, JOINT_ROW_COUNT, lambda _: [])


def minimize_with_lbfgs(model, iteration_count, **options):
    optimizer = gpflow.optimizers.Scipy()
    optimizer.minimize(model.training_loss, model.trainable_variables, options={"maxiter": iteration_count}, **options)


def run_fit_predict(case):
    """Fit SGPR with a Matérn-5/2 kernel on standardized data, for at most `case.peer_iteration_count` L-BFGS steps."""
    case.model, case.kernel = "VFE", "Matern52"

    def fit_model(X, y):
        model = build_model(case, X, y, *initialize_peer_parameters(X, case.m))
        minimize_with_lbfgs(model, case.peer_iteration_count)
        return model.predict_y

    return measure_fit_predict(case, fit_model, standardize=True)


def run_learning_curve(case):
    """Train on standardized data and report (seconds, test NLPD) pairs. Evaluating the NLPD is not timed."""
    X, y, X_test, y_test = standardize_dataset(*load_dataset(case))
    case.model = "VFE" if case.batch_size is None else "SVGP"
    start_time, curve = time.perf_counter(), []
    model = build_model(case, X, y, *initialize_peer_parameters(X, case.m))

    def record_nlpd():
        nonlocal start_time
        pause_time = time.perf_counter()
        curve.append([pause_time - start_time, compute_metrics(*model.predict_y(X_test), y_test, y)["nlpd"]])
        start_time += time.perf_counter() - pause_time

    if case.model == "VFE":
        minimize_with_lbfgs(
            model, case.peer_iteration_count, step_callback=lambda step, *_: step % 20 == 4 and record_nlpd()
        )
    else:
        batches = tf.data.Dataset.from_tensor_slices((X, y[:, None])).shuffle(len(X), seed=0).repeat()
        loss = model.training_loss_closure(iter(batches.batch(case.batch_size, drop_remainder=True).prefetch(2)))
        adam = gpflow.keras.tf_keras.optimizers.Adam(0.01)
        step = tf.function(lambda: adam.minimize(loss, model.trainable_variables))
        for step_index in range(case.epoch_count * len(X) // case.batch_size):
            step()
            if step_index % 100 == 20:
                record_nlpd()
    record_nlpd()
    return {"curve": curve}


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
        run_fit_predict,
        run_learning_curve,
    ],
    f"GPflow {gpflow.__version__}",
)
