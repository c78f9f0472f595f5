"""Fits to CSV files as pandas reads them, and a training step with several targets."""

import time

import jax
import numpy as np
from jaxgp_operations import make_operation
from problems import make_problem

import jaxgp as gp
from jaxgp import kernels

TEST_FRACTION = 0.2


def measure_table_fit(case, X, y, is_train, is_test, **options):
    """Fit `select_model` to the rows `is_train`, and report its time and its metrics on the rows `is_test`."""
    start_time = time.perf_counter()
    X_train, y_train = X[~is_test], y[~is_test]
    model = gp.select_model(X_train, y_train, mask=is_train[~is_test], **options)
    limits = {} if case.max_steps is None else {"max_steps": case.max_steps}
    prediction = gp.fit(model, X_train, y_train, mask=is_train[~is_test], **limits).posterior.predict_y(X[is_test])
    return {
        "rmse": float(gp.metrics.rmse(prediction, y[is_test])),
        "coverage": float(gp.metrics.coverage(prediction, y[is_test])),
        "lowest_limit": float(np.min(np.asarray(prediction.interval()[0]))),
        "model_class": type(model).__name__,
        "seconds": time.perf_counter() - start_time,
    }


def run_melbourne_table(case):
    """Forecast the last year's daily minimum temperatures, against each calendar month's mean in earlier years."""
    import pandas as pd

    table = pd.read_csv(case.path)
    X, y, dates = table[["Date"]], table["Temp"], pd.to_datetime(table["Date"]).dt
    is_test = dates.year == dates.year.max()
    yearly = gp.freeze(kernels.Periodic(period=pd.Timedelta(days=365.25)), lambda kernel: kernel.period)
    report = measure_table_fit(case, X, y, ~is_test, is_test, kernel=yearly + kernels.Matern12)
    errors = (y - y.where(~is_test).groupby(dates.month).transform("mean"))[is_test]
    return report | {"reference": "monthly means", "reference_rmse": float(np.sqrt(np.mean(errors**2)))}


def run_beijing_table(case):
    """Predict PM2.5 at a random fifth of the measured hours from all other columns, against gradient boosting."""
    import pandas as pd
    from sklearn.ensemble import HistGradientBoostingRegressor

    table = pd.read_csv(case.path)
    X, y = table.drop(columns="pm2.5"), table["pm2.5"]
    is_test = (np.random.default_rng(0).uniform(size=len(y)) < TEST_FRACTION) & (y > 0)
    is_train = ~is_test & (y > 0)
    report = measure_table_fit(case, X, y, is_train, is_test, likelihood=gp.likelihoods.LogNormal)
    X = X.astype({"cbwd": "category"})
    boosting = HistGradientBoostingRegressor(categorical_features=["cbwd"], random_state=0)
    errors = boosting.fit(X[is_train], y[is_train]).predict(X[is_test]) - y[is_test]
    return report | {"reference": type(boosting).__name__, "reference_rmse": float(np.sqrt(np.mean(errors**2)))}


def prepare_target_gradient(case):
    X, y, *_ = make_problem(case)
    if case.target_count > 1:
        phases = np.arange(case.target_count)
        noise = np.random.default_rng(1).standard_normal((len(X), case.target_count))
        y = (1 + phases) * np.sin(X.sum(1, keepdims=True) + phases) + 0.1 * noise
    model = gp.SparseGP.from_data(X, y, num_inducing=case.m, kernel=kernels.RBF, approximation=gp.VFE())
    return make_operation(case, jax.value_and_grad(lambda model, X, y: model.objective(X, y)), model, X, y)


TASKS = [run_melbourne_table, run_beijing_table, prepare_target_gradient]
