"""Test functions on the unit cube, and the scores of a model on small random designs. It depends only on NumPy."""

import numpy as np
from problems import compute_metrics, evaluate_hartmann6


def scale_to_bounds(X, lower, upper):
    """Return the columns of `X`, mapped from the unit cube to the box from `lower` to `upper`."""
    return (lower + X * np.subtract(upper, lower)).T


def evaluate_borehole(X):
    """Evaluate the flow of water through a borehole."""
    lower, upper = [0.05, 100, 63070, 990, 63.1, 700, 1120, 9855], [0.15, 50000, 115600, 1110, 116, 820, 1680, 12045]
    rw, r, Tu, Hu, Tl, Hl, L, Kw = scale_to_bounds(X, lower, upper)
    return 2 * np.pi * Tu * (Hu - Hl) / (np.log(r / rw) * (1 + Tu / Tl) + 2 * L * Tu / (rw**2 * Kw))


def evaluate_friedman(X):
    """Evaluate Friedman's first function, which ignores columns after the fifth."""
    return 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]


def evaluate_ackley(X):
    x = 10 * X - 5
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2, 1))) - np.exp(np.cos(2 * np.pi * x).mean(1))


def evaluate_branin(X):
    a, b = scale_to_bounds(X, [-5, 0], [10, 15])
    return (b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6) ** 2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def evaluate_otl_circuit(X):
    """Evaluate the midpoint voltage of an output-transformerless push-pull circuit."""
    Rb1, Rb2, Rf, Rc1, Rc2, beta = scale_to_bounds(X, [50, 25, 0.5, 1.2, 0.25, 50], [150, 70, 3, 2.5, 1.2, 300])
    load = beta * (Rc2 + 9)
    return ((12 * Rb2 / (Rb1 + Rb2) + 0.74) * load + 11.35 * Rf + 0.74 * Rf * load / Rc1) / (load + Rf)


# Each name's function, number of columns, and noise standard deviation.
FUNCTIONS = {
    "hartmann6": (evaluate_hartmann6, 6, 0),
    "borehole": (evaluate_borehole, 8, 0),
    "friedman": (evaluate_friedman, 6, 1),
    "ackley": (evaluate_ackley, 6, 0),
    "branin": (evaluate_branin, 2, 0),
    "otl_circuit": (evaluate_otl_circuit, 6, 0),
}


def measure_small_design(case, fit_predict):
    """Return the median of each test metric over `case.seed_count` uniform designs of `case.n` rows.

    `fit_predict(X, y, X_test)` fits a new model and returns the predictive mean and variance of y.
    """
    function, column_count, noise_std = FUNCTIONS[case.function]
    reports = []
    for seed in range(case.seed_count):
        rng = np.random.default_rng(seed)
        X = rng.uniform(size=(case.n + case.test_row_count, column_count))
        y = function(X) + noise_std * rng.standard_normal(len(X))
        reports.append(compute_metrics(*fit_predict(X[: case.n], y[: case.n], X[case.n :]), y[case.n :], y[: case.n]))
    return {name: float(np.median([report[name] for report in reports])) for name in reports[0]}
