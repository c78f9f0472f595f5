"""The operations of the `features` suite."""

import equinox as eqx
import jax
import numpy as np
from jaxgp_operations import make_operation
from problems import NOISE_VARIANCE, SAMPLE_COUNT, make_problem
from protocol import Operation

import jaxgp as gp
from jaxgp import kernels, likelihoods

TARGET_COUNT = 8
TRIAL_COUNT = 40
CONDITIONING_ROW_COUNT = 20_011


def prepare_feature(case):
    operation, _, variant = case.operation.partition(", ")
    X, y, Z, lengthscales = make_problem(case)
    kernel = kernels.Matern52(lengthscales)
    if operation == "predict_component" or variant == "linear":
        kernel += kernels.Linear(0.1)
    if variant == "8 targets":
        y = np.outer(y, np.arange(1, TARGET_COUNT + 1))
    rows = {"weights": {"weights": 1 + np.abs(y)}, "derivatives": {"gradients": np.cos(X)}}.get(variant, {})
    likelihood = likelihoods.Gaussian(NOISE_VARIANCE, gradient_variance=NOISE_VARIANCE if "gradients" in rows else None)
    if case.model == "Vecchia":
        model = gp.VecchiaGP(kernel, likelihood=likelihood)
    else:
        model = gp.SparseGP(kernel, Z, likelihood=likelihood)

    match operation:
        case "gradient":
            trainable, fixed = gp.partition(model)

            def compute_objective(trainable, X, y, *columns):
                return eqx.combine(trainable, fixed).objective(X, y, **dict(zip(rows, columns, strict=True)))

            return make_operation(case, jax.value_and_grad(compute_objective), trainable, X, y, *rows.values())
        case "condition":
            return make_operation(case, lambda model, X, y: model.condition(X, y), model, X, y)
        case "from_data":
            expression = kernels.RBF + kernels.Periodic.on(0)
            return make_operation(
                case, lambda _, X, y: gp.SparseGP.from_data(X, y, num_inducing=case.m, kernel=expression), None, X, y
            )
        case "average_hyperparameters":
            result = gp.fit(model, X, y, max_steps=20)
            return make_operation(case, lambda result, X, y: result.average_hyperparameters(X, y), result, X, y)
        case "GPRegressor":
            from jaxgp.sklearn import GPRegressor

            return Operation(lambda: GPRegressor().fit(X, y).predict(X[:1000]))
        case "interval":
            posterior = gp.VariationalGP(kernel, Z, likelihood=getattr(likelihoods, variant)()).posterior()
            options = {"trials": TRIAL_COUNT} if variant == "Binomial" else {}
            return make_operation(case, lambda posterior, X: posterior.predict_y(X, **options).interval(), posterior, X)
    predict = {
        "predict_component": lambda posterior, X: posterior.predict_component(X, 0),
        "sample_functions": lambda posterior, X: posterior.sample_functions(0, SAMPLE_COUNT)(X),
    }.get(operation, lambda posterior, X: getattr(posterior, operation)(X))
    return make_operation(
        case, predict, model.condition(X[:CONDITIONING_ROW_COUNT], y[:CONDITIONING_ROW_COUNT]), X + 0.01
    )


TASKS = [prepare_feature]
