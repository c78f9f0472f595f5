"""The data, constants and metrics that all workers share. It depends only on NumPy and SciPy."""

import time

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.special import ndtr

NOISE_VARIANCE = 0.1
JITTER = 1e-6  # The peers' default. It is absolute in the peers, and relative to the kernel variance in jaxgp.
LINEAR_VARIANCE = 1e-4  # Small enough that the composite kernel's variance, and so its jitter, is nearly constant.
ADAM_STEP_COUNT = 5
SAMPLE_COUNT = 4
JOINT_ROW_COUNT = 301
SPECTRAL_FREQUENCIES = (0.01, 0.25, 0.5)  # In cycles per lengthscale.

HARTMANN_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
HARTMANN_PRECISIONS = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
HARTMANN_CENTERS = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def make_problem(case, seed=0):
    """Return `X, y, Z, lengthscales`. `X` and `y` have `case.n // case.tile_count` rows."""
    rng, row_count = np.random.default_rng(seed), case.n // case.tile_count
    X = rng.standard_normal((row_count, case.d))
    y = np.sin(X.sum(1)) + 0.1 * rng.standard_normal(row_count)
    return X, y, rng.standard_normal((case.m, case.d)), np.full(case.d, case.d**0.5)


def make_problem_batch(case):
    """Return the arrays of `make_problem`, stacked over `case.model_count` seeds."""
    problems = (make_problem(case, seed) for seed in range(case.model_count))
    return [np.stack(arrays) for arrays in zip(*problems, strict=True)]


def make_test_inputs(case):
    return np.random.default_rng(1).standard_normal((case.test_row_count, case.d))


def make_network_weights(case):
    """Return W₁ and W₂ of the deep kernel's feature map, tanh(x W₁) W₂."""
    rng = np.random.default_rng(2)
    return [rng.standard_normal(shape) / shape[0] ** 0.5 for shape in ((case.d, 32), (32, 4))]


def load_dataset(case):
    """Return `X, y, X_test, y_test` from the file `case.path`, or generate them if it is None.

    Generated data follow the README example, with `case.d` columns. Their training set omits the last
    `case.omitted_row_count` of `case.n` rows.
    """
    if case.path is None:
        X, X_test = np.random.default_rng(0).uniform(0, 1000, (2, case.n, case.d))
        y, y_test = 1000 + 50 * np.sin(np.stack([X, X_test])[..., 0] / 100)
        noise, test_noise = np.random.default_rng(1).normal(0, 5, (2, case.n))
        row_count = case.n - case.omitted_row_count
        return X[:row_count], (y + noise)[:row_count], X_test, y_test + test_noise
    data = np.load(case.path)
    X, y, is_test = data["X"].astype(float), data["y"].astype(float), data["is_test"].astype(bool)
    return X[~is_test], y[~is_test], X[is_test], y[is_test]


def load_series(path):
    """Return the days since 1970 and the values in a CSV file of dates and values."""
    dates, values = np.loadtxt(path, str, delimiter=",", quotechar='"', skiprows=1, unpack=True)
    return dates.astype("datetime64[D]").astype(float), values.astype(float)


def standardize_dataset(X, y, X_test, y_test):
    """Scale all four arrays by the training mean and standard deviation. Constant columns are only centered."""
    std = np.where(X.std(0) > 1e-9 * np.abs(X).max(0), X.std(0), 1)
    return (X - X.mean(0)) / std, (y - y.mean()) / y.std(), (X_test - X.mean(0)) / std, (y_test - y.mean()) / y.std()


def initialize_peer_parameters(X, inducing_count):
    """Return `Z, lengthscales` for standardized `X`: k-means on at most 10,000 rows, and √d."""
    indices = np.random.default_rng(0).permutation(len(X))[:10_000]
    return kmeans2(X[indices], inducing_count, minit="points", seed=0)[0], np.full(X.shape[1], X.shape[1] ** 0.5)


def compute_metrics(mean, variance, y_test, y_train):
    """Return the RMSE and NLPD, in units of the standard deviation of `y_train`, and the 95% interval's coverage."""
    errors = (y_test - np.ravel(np.asarray(mean))) / y_train.std()
    variance = np.ravel(np.asarray(variance)) / y_train.var()
    return {
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "nlpd": float(np.mean(np.log(2 * np.pi * variance) + errors**2 / variance) / 2),
        "coverage": float(np.mean(np.abs(errors) <= 1.959964 * np.sqrt(variance))),
    }


def measure_fit_predict(case, fit, standardize):
    """Time a fit and a prediction on `load_dataset(case)`, compilation included, and report the test metrics.

    `fit(X, y)` returns a function that maps test inputs to the predictive mean and variance of y.
    """
    dataset = load_dataset(case)
    start_time = time.perf_counter()
    X, y, X_test, y_test = standardize_dataset(*dataset) if standardize else dataset
    predict = fit(X, y)
    fit_seconds = time.perf_counter() - start_time
    mean, variance = map(np.asarray, predict(X_test))
    report = {"seconds": time.perf_counter() - start_time, "fit_seconds": fit_seconds}
    report |= compute_metrics(mean, variance, y_test, y)
    return report | {"raw_rmse": report["rmse"] * float(dataset[1].std())}


def evaluate_hartmann6(X):
    """Evaluate the Hartmann-6 function, whose minimum on the unit cube is −3.32237."""
    return -np.exp(-np.sum(HARTMANN_PRECISIONS * (X[:, None] - HARTMANN_CENTERS) ** 2, -1)) @ HARTMANN_WEIGHTS


def measure_bayesian_optimization(case, fit_predict):
    """Minimize Hartmann-6 by expected improvement, from 10 random points, and report the time and the best value.

    `fit_predict(X, y, candidates)` fits a new model and returns its latent mean and variance. Half of the candidates
    are uniform, and half are normal perturbations of the best point.
    """
    rng = np.random.default_rng(case.seed)
    X = rng.uniform(size=(10, 6))
    y, shape = evaluate_hartmann6(X), (case.candidate_count // 2, 6)
    start_time = time.perf_counter()
    for _ in range(case.iteration_count):
        perturbed = np.clip(X[y.argmin()] + 0.1 * rng.standard_normal(shape), 0, 1)
        candidates = np.vstack([rng.uniform(size=shape), perturbed])
        mean, variance = (np.ravel(np.asarray(array)) for array in fit_predict(X, y, candidates))
        std = np.sqrt(np.maximum(variance, 1e-18))
        z = (y.min() - mean) / std
        expected_improvement = std * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))
        selected = candidates[[expected_improvement.argmax()]]
        X, y = np.vstack([X, selected]), np.append(y, evaluate_hartmann6(selected))
    return {"seconds": time.perf_counter() - start_time, "best_value": float(y.min())}
