"""jaxgp's end-to-end tasks. Their times include compilation."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import psutil
from jaxgp_operations import build_model
from problems import (
    compute_metrics,
    load_dataset,
    make_problem,
    make_problem_batch,
    measure_bayesian_optimization,
    measure_fit_predict,
)
from protocol import time_call

import jaxgp as gp

DISK_BLOCK_ROW_COUNT = 10**6


def run_vmapped_fits(case):
    """Fit `case.model_count` models under `vmap`, twice."""
    arrays = list(map(gp.asarray, make_problem_batch(case)))
    fit_models = jax.jit(jax.vmap(lambda X, y, *parameters: gp.fit(build_model(case, *parameters), X, y).loss))
    (first_seconds, losses), (seconds, _) = (time_call(lambda: np.asarray(fit_models(*arrays))) for _ in range(2))
    return {"first_seconds": first_seconds, "seconds": seconds, "loss": float(losses.mean())}


def run_gradient_and_predict(case):
    """Evaluate a gradient, condition, and predict every training row."""
    X, y, *parameters = make_problem(case)
    model = build_model(case, *parameters)

    def run():
        jax.block_until_ready(jax.grad(lambda model: model.objective(X, y))(model))
        jax.block_until_ready(model.condition(X, y).predict_y(X))

    return {"seconds": time_call(run)[0]}


def run_gradient_on_disk(case):
    """Evaluate a value and gradient over memory-mapped rows. The peak memory excludes the page cache."""
    process, stop_event = psutil.Process(), threading.Event()

    def poll_peak_bytes():
        peak_bytes = 0
        while not stop_event.wait(0.05):
            memory = process.memory_info()
            peak_bytes = max(peak_bytes, memory.rss - getattr(memory, "shared", 0))
        return peak_bytes

    block_count, case.n = max(case.n // DISK_BLOCK_ROW_COUNT, 1), min(case.n, DISK_BLOCK_ROW_COUNT)
    with ThreadPoolExecutor(1) as executor, tempfile.TemporaryDirectory() as directory:
        peak_bytes = executor.submit(poll_peak_bytes)
        try:
            X, y = gp.spool((make_problem(case, seed)[:2] for seed in range(block_count)), directory)
            model = build_model(case, *make_problem(case)[2:])
            compute_step = jax.value_and_grad(lambda model: model.objective(X, y))
            seconds, _ = time_call(lambda: jax.block_until_ready(compute_step(model)))
        finally:
            stop_event.set()
    return {"seconds": seconds, "peak_gib": peak_bytes.result() / 2**30, "peak_is_upper_bound": False}


def initialize_model(case, X, y):
    """Call `gp.<case.model>`, through `from_data` if it is a class. Settings that are None keep their defaults."""
    factory = getattr(gp, case.model)
    options = {"num_inducing": case.m, "kernel": case.kernel and getattr(gp.kernels, case.kernel), "key": case.seed}
    options = {name: value for name, value in options.items() if value is not None}
    return getattr(factory, "from_data", factory)(X, y, **options)


def predict_moments(posterior, X):
    prediction = posterior.predict_y(X)
    return prediction.mean, prediction.variance


def run_fit_predict(case):
    """Initialize, fit and predict, on raw data unless `case.standardize`."""
    details = {}

    def fit_model(X, y):
        model = initialize_model(case, X, y)
        result = jax.block_until_ready(gp.fit(model, X, y, max_steps=case.max_steps, batch_size=case.batch_size))
        details.update(step_count=int(result.steps), model_class=type(model).__name__)
        return lambda X_test: predict_moments(result.posterior, X_test)

    return measure_fit_predict(case, fit_model, case.standardize) | details


def run_step_search(case):
    """Find a `max_steps` whose fit reaches `case.target_nlpd`, by doubling and then bisection to within 10%.

    If no fit reaches the target, report the `max_steps` at which the fit converged, or else `case.max_steps`.
    """
    X, y, X_test, y_test = load_dataset(case)
    model = initialize_model(case, X, y)

    def is_sufficient(max_steps):
        result = gp.fit(model, X, y, max_steps=max_steps, batch_size=case.batch_size)
        nlpd = compute_metrics(*predict_moments(result.posterior, X_test), y_test, y)["nlpd"]
        return nlpd <= case.target_nlpd or int(result.steps) < max_steps

    lower, upper = 0, min(4, case.max_steps)
    while not is_sufficient(upper):
        if upper == case.max_steps:
            return {"max_steps": upper}
        lower, upper = upper, min(2 * upper, case.max_steps)
    while upper - lower > max(1, upper // 10):
        middle = (lower + upper) // 2
        lower, upper = (lower, middle) if is_sufficient(middle) else (middle, upper)
    return {"max_steps": upper}


def run_bayesian_optimization(case):
    """Refit a default `ExactGP` at each iteration, and count the iterations in which XLA compiled a program."""
    row_counts, compiled_row_counts = [], set()

    def record_compilation(event, duration, **_):
        if "backend_compile" in event:
            compiled_row_counts.update(row_counts[-1:])

    def fit_predict(X, y, candidates):
        row_counts.append(len(X))
        prediction = gp.fit(gp.ExactGP.from_data(X, y), X, y).posterior.predict(candidates)
        return prediction.mean, prediction.variance

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        report = measure_bayesian_optimization(case, fit_predict)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    return report | {"compiled_iteration_count": len(compiled_row_counts)}


def run_many_fits(case):
    """Fit at n = `case.n + index` for each of `case.indices`, and report the process's memory maps and RSS.

    Every tenth fit uses a new optax object.
    """

    def fit_models():
        for index in case.indices:
            X, y, *_ = make_problem(SimpleNamespace(**vars(case) | {"n": case.n + index}), seed=index)
            model = gp.SparseGP.from_data(X, y, num_inducing=case.m)
            optimizer = optax.adam(0.01) if index % 10 == 0 else None
            jax.block_until_ready(gp.fit(model, X, y, optimizer=optimizer, max_steps=case.max_steps))

    seconds, maps_path = time_call(fit_models)[0], Path("/proc/self/maps")
    return {
        "seconds": seconds,
        "map_count": len(maps_path.read_text().splitlines()) if maps_path.exists() else None,
        "resident_gib": psutil.Process().memory_info().rss / 2**30,
    }


TASKS = [
    run_vmapped_fits,
    run_gradient_and_predict,
    run_gradient_on_disk,
    run_fit_predict,
    run_step_search,
    run_bayesian_optimization,
    run_many_fits,
]
