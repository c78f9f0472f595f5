import numpy as np
import sklearn
from problems import make_problem
from protocol import Operation, run_worker
from sklearn.cluster import KMeans
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels


def prepare_inducing(case):
    """k-means with the row and iteration limits of `gp.inducing.kmeans`."""
    X, rng = make_problem(case)[0], np.random.default_rng(0)

    row_count = min(case.n, 2**14)
    iteration_count = np.clip(2 * 10**7 // (row_count * case.m), 10, 300)

    def run():
        return KMeans(case.m, max_iter=iteration_count, tol=0, n_init=1).fit(
            X[rng.choice(len(X), row_count, replace=False)]
        )

    return Operation(run) if case.method == "kmeans" else None


def prepare_estimator(case):
    X, y, _, lengthscales = make_problem(case)
    kernel = kernels.ConstantKernel() * kernels.Matern(lengthscales, nu=2.5)
    if case.model == "probit":
        return Operation(lambda: GaussianProcessClassifier(kernel).fit(X, y > 0).predict(X))
    return Operation(
        lambda: GaussianProcessRegressor(kernel + kernels.WhiteKernel(), normalize_y=True).fit(X, y).predict(X)
    )


run_worker([prepare_inducing, prepare_estimator], f"scikit-learn {sklearn.__version__}")
