"""Classic small problems, fitted with default settings. Each function returns a one-line summary."""

import numpy as np

import jaxgp as gp
from jaxgp import kernels, likelihoods


def fit_snelson(data):
    X, y = data["X"], data["y"] - data["y"].mean()
    options = {"kernel": kernels.RBF, "mean": gp.means.Zero(), "priors": False}
    exact = gp.fit(gp.ExactGP.from_data(X, y, **options), X, y)
    sparse = gp.fit(gp.SparseGP.from_data(X, y, num_inducing=15, **options), X, y)
    return f"exact {-float(exact.loss):.4f} (optimum -55.5647), VFE with m = 15 {-float(sparse.loss):.4f} (-55.5708)"


def fit_banana(data):
    X, y, is_test = data["X"], data["y"], data["is_test"].astype(bool)
    model = gp.VariationalGP.from_data(X[~is_test], y[~is_test], num_inducing=32, likelihood=likelihoods.Bernoulli())
    prediction = gp.fit(model, X[~is_test], y[~is_test]).posterior.predict_y(X[is_test])
    error = np.mean((np.asarray(prediction.mean) > 0.5) != (y[is_test] > 0))
    return f"error {error:.1%}, NLPD {gp.metrics.nlpd(prediction, y[is_test]):.3f}"


def fit_mcycle(data):
    X, y = data["X"], data["y"]
    folds = np.random.default_rng(0).permutation(len(y)) % 10

    def compute_test_nlpd(likelihood, is_train):
        model = gp.VariationalGP.from_data(X, y, num_inducing=25, likelihood=likelihood, mask=is_train)
        return -np.asarray(gp.fit(model, X, y, mask=is_train).posterior.predict_y(X).log_prob(y))[~is_train]

    constant_nlpd, latent_nlpd = (
        np.hstack([compute_test_nlpd(likelihood, folds != fold) for fold in range(10)]).mean()
        for likelihood in (likelihoods.Gaussian, likelihoods.Heteroscedastic)
    )
    return f"ten-fold NLPD {latent_nlpd:.3f} with latent noise, {constant_nlpd:.3f} with constant noise"


def fit_jura(data):
    """Predict log cadmium concentration at the test sites, where nickel and zinc are observed."""
    X, is_test = data["X"], data["is_test"].astype(bool)
    log_concentrations = np.log(data["Y"][:, [list(data["Y_names"]).index(name) for name in ("Cd", "Ni", "Zn")]])
    log_mean = log_concentrations[~is_test].mean(0)
    X_stacked = np.column_stack([np.tile(X, (3, 1)), np.repeat(np.arange(3), len(X))])
    is_observed = np.concatenate([~is_test, np.ones(2 * len(X), bool)])

    def compute_mae(model, inputs, y, X_test):
        mean = np.asarray(gp.fit(model, inputs, y).posterior.mean(X_test))
        return np.abs(np.exp(mean + log_mean[0]) - np.exp(log_concentrations[is_test, 0])).mean()

    y = (log_concentrations - log_mean).T.ravel()
    single_output_mae = compute_mae(
        gp.ExactGP.from_data(X[~is_test], y[: len(X)][~is_test]), X[~is_test], y[: len(X)][~is_test], X[is_test]
    )
    kernel = sum(kernels.Matern32(scale).on(0, 1) * kernels.Coregion(3, variance=0.1).on(2) for scale in (0.1, 1.0))
    model = gp.ExactGP.from_data(X_stacked[is_observed], y[is_observed], kernel=kernel)
    multi_output_mae = compute_mae(model, X_stacked[is_observed], y[is_observed], X_stacked[: len(X)][is_test])
    return f"cadmium MAE {multi_output_mae:.3f} with nickel and zinc, {single_output_mae:.3f} without"


def fit_co2(data):
    X, y = data["X"][:, 0], data["y"]
    is_train = X.max() - 10 >= X
    yearly = gp.freeze(kernels.Periodic(period=1.0), lambda kernel: (kernel.period, kernel.variance))
    composite = kernels.RBF(50, 50**2) + kernels.RBF(100, 4) * yearly + kernels.RationalQuadratic(1, 0.25)
    metrics = []
    for kernel in (composite, kernels.Matern52):
        model = gp.ExactGP.from_data(X[is_train], y[is_train], kernel=kernel)
        prediction = gp.fit(model, X[is_train], y[is_train]).posterior.predict_y(X[~is_train])
        metrics += [gp.metrics.rmse(prediction, y[~is_train]), gp.metrics.coverage(prediction, y[~is_train])]
    return "last ten years: RMSE {:.2f} ppm, 95% coverage {:.0%}; Matérn-5/2 RMSE {:.2f} ppm".format(*metrics)


APPLICATIONS = {"snelson": fit_snelson, "banana": fit_banana, "mcycle": fit_mcycle, "jura": fit_jura, "co2": fit_co2}


def run_application(case):
    return {"summary": APPLICATIONS[case.dataset](np.load(case.path))}


TASKS = [run_application]
