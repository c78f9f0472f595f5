"""jaxgp's default fits on small designs, and of kernel expressions with no starting values."""

import math
import warnings

import jax
import numpy as np
from designs import measure_small_design
from jaxgp_fits import predict_moments
from problems import load_series

import jaxgp as gp


def run_small_design(case):
    def fit_predict(X, y, X_test):
        with warnings.catch_warnings(action="ignore"):  # Without priors, many of these fits are degenerate.
            result = gp.fit(gp.ExactGP.from_data(X, y, priors=case.priors), X, y, max_steps=case.max_steps)
        return predict_moments(result.average_hyperparameters(X, y) if case.is_averaged else result.posterior, X_test)

    return measure_small_design(case, fit_predict)


def parse_kernel(expression):
    """Return the sum of products of kernel classes that `expression` names."""
    terms = [[getattr(gp.kernels, name)() for name in term.split(" * ")] for term in expression.split(" + ")]
    return sum(math.prod(factors[1:], start=factors[0]) for factors in terms)


def fit_expression(case, x, y, make_model=gp.ExactGP.from_data):
    """Return the fit of `case.expression`, and its period."""

    def is_periodic(node):
        return isinstance(node, gp.kernels.Periodic)

    result = gp.fit(make_model(x, y, kernel=parse_kernel(case.expression)), x, y, max_steps=case.max_steps)
    (periodic,) = filter(is_periodic, jax.tree.leaves(result.model.kernel, is_periodic))
    return result, np.asarray(periodic.period.value).item()


def make_periodic_series(case, seed):
    """Return `x, y, period`. Odd seeds have irregular inputs, and the trend, harmonic and noise vary with the seed."""
    rng = np.random.default_rng(seed)
    cycle_count, span = np.exp(rng.uniform(np.log(2.5), np.log(200))), 10 ** rng.uniform(-2, 6)
    x = np.sort(rng.uniform(size=case.n)) if seed % 2 else np.linspace(0, 1, case.n)
    phases = 2 * np.pi * (cycle_count * np.outer([1, 2], x) + rng.uniform(size=(2, 1)))
    y = np.sin(phases[0]) + rng.choice([0.01, 0.1, 0.4]) * rng.standard_normal(case.n)
    if not case.is_sinusoid:
        trends = [3 * x, 10 * (x - 0.3) ** 2, 3 * np.sin(5 * x + rng.uniform(0, 6)), 4 * np.exp(2 * x)]
        y += trends[seed // 2 % 4] + rng.uniform(0.2, 1.2) * np.sin(phases[1])
    return span * x, y, span / cycle_count


def run_period_recovery(case):
    series = (make_periodic_series(case, seed) for seed in range(case.seed_count))
    return {"relative_errors": [abs(fit_expression(case, x, y)[1] / period - 1) for x, y, period in series]}


def run_co2_forecast(case):
    """Forecast the last ten years, with time since 1970 in units of 1 / `case.units_per_year` years."""
    data = np.load(case.path)
    years, y = data["X"][:, 0], data["y"]
    x, is_train = (years - 1970) * case.units_per_year, years <= years.max() - 10
    result, period = fit_expression(case, x[is_train], y[is_train])
    prediction = result.posterior.predict_y(x[~is_train])
    return {
        "rmse": float(gp.metrics.rmse(prediction, y[~is_train])),
        "coverage": float(gp.metrics.coverage(prediction, y[~is_train])),
        "period": period / case.units_per_year,
    }


def run_seasonal_period(case):
    result, period = fit_expression(case, *load_series(case.path), gp.select_model)
    return {"period": period, "model_class": type(result.model).__name__}


TASKS = [run_small_design, run_period_recovery, run_co2_forecast, run_seasonal_period]
