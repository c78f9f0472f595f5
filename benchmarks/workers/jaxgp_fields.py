"""Data that span many lengthscales: spatial fields and a daily time series."""

import time

import numpy as np
from jaxgp_fits import initialize_model
from problems import load_series
from scipy.linalg import cho_factor, cho_solve, cholesky
from scipy.spatial.distance import cdist

import jaxgp as gp

NOISE_VARIANCE = 0.04
LENGTHSCALE = 0.02
FEATURE_COUNT = 200


def fit_predict_latent(case, X, y, X_test, f_test):
    """Time a fit and a latent prediction, compilation included, and compare that prediction with `f_test`."""
    start_time = time.perf_counter()
    result = gp.fit(initialize_model(case, X, y), X, y, max_steps=case.max_steps)
    prediction = result.posterior.predict(X_test)
    errors = np.asarray(prediction.mean) - f_test
    return {
        "seconds": time.perf_counter() - start_time,
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "latent_coverage": float(np.mean(errors**2 <= 1.959964**2 * np.asarray(prediction.variance))),
        "description": gp.summary(result.model).splitlines()[-1],
        "insufficient_inducing": bool(result.insufficient_inducing),
    }


def run_field(case):
    """A Matérn-3/2 field in the unit square. The reference is kriging with the true parameters."""
    rng, n = np.random.default_rng(0), case.n
    X = rng.uniform(size=(n + case.test_row_count, 2))
    r = 3**0.5 * cdist(X, X) / LENGTHSCALE
    K = (1 + r) * np.exp(-r)
    f = cholesky(K + 1e-9 * np.eye(len(X)), lower=True) @ rng.standard_normal(len(X))
    y = f[:n] + NOISE_VARIANCE**0.5 * rng.standard_normal(n)
    kriging_mean = K[n:, :n] @ cho_solve(cho_factor(K[:n, :n] + NOISE_VARIANCE * np.eye(n)), y)
    reference_rmse = float(np.sqrt(np.mean((kriging_mean - f[n:]) ** 2)))
    return fit_predict_latent(case, X[:n], y, X[n:], f[n:]) | {"reference_rmse": reference_rmse}


def run_large_field(case):
    """A rougher field of random Fourier features, which takes linear time and memory to generate."""
    rng, n = np.random.default_rng(0), case.n
    X = rng.uniform(size=(n + case.test_row_count, 2))
    frequencies = rng.standard_normal((FEATURE_COUNT, 2)) / np.sqrt(rng.chisquare(3, (FEATURE_COUNT, 1)) / 3)
    f = sum(np.cos(X @ frequency * 4 / LENGTHSCALE + rng.uniform(0, 2 * np.pi)) for frequency in frequencies)
    f *= (2 / FEATURE_COUNT) ** 0.5
    return fit_predict_latent(case, X[:n], f[:n] + NOISE_VARIANCE**0.5 * rng.standard_normal(n), X[n:], f[n:])


def run_gap_filling(case):
    """Fill gaps of `case.gap_length` days in a CSV file of dates and values. The reference is `np.interp`."""
    days, y = load_series(case.path)
    is_gap = np.arange(len(y)) // case.gap_length % 10 == 1
    errors = np.interp(days[is_gap], days[~is_gap], y[~is_gap]) - y[is_gap]
    report = fit_predict_latent(case, days[~is_gap], y[~is_gap], days[is_gap], y[is_gap])
    del report["latent_coverage"]  # The held-out values include noise.
    return report | {"reference_rmse": float(np.sqrt(np.mean(errors**2)))}


TASKS = [run_field, run_large_field, run_gap_filling]
