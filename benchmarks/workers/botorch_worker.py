import functools

import botorch
import torch
from designs import measure_small_design
from gpytorch.mlls import ExactMarginalLogLikelihood
from problems import measure_bayesian_optimization
from protocol import run_worker


def fit_predict(X, y, X_test, observation_noise=False):
    """Fit a default `SingleTaskGP`, and return its predictive mean and variance."""
    model = botorch.models.SingleTaskGP(torch.tensor(X), torch.tensor(y)[:, None])
    botorch.fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        # One row per batch element, as BoTorch's analytic acquisition functions evaluate them.
        posterior = model.posterior(torch.tensor(X_test)[:, None], observation_noise=observation_noise)
        return posterior.mean.numpy(), posterior.variance.numpy()


def run_bayesian_optimization(case):
    torch.manual_seed(case.seed)
    return measure_bayesian_optimization(case, fit_predict)


def run_small_design(case):
    torch.manual_seed(0)
    return measure_small_design(case, functools.partial(fit_predict, observation_noise=True))


run_worker([run_bayesian_optimization, run_small_design], f"BoTorch {botorch.__version__}")
