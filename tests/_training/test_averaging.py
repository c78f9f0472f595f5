import jax
import numpy as np
from helpers import assert_allclose, dense
from scipy import special, stats

import jaxgp as gp
from jaxgp._training.averaging import sample_models


def test_sample_models_matches_quadrature():
    X = np.random.default_rng(0).uniform(0, 6, (8, 1))
    y = np.sin(X[:, 0])
    model = gp.ExactGP(gp.kernels.Matern32(2.0, 0.7), likelihood=gp.likelihoods.Gaussian(0.05))
    model = gp.with_prior(gp.freeze(model, lambda m: m.likelihood), lambda m: m.kernel, gp.priors.LogNormal(0.5, 1.0))

    grid = np.stack(np.meshgrid(*[np.linspace(-4, 5, 37)] * 2), -1).reshape(-1, 2)
    log_likelihoods = [
        dense.compute_objective("exact", dense.make_kernel("Matern32", *np.exp(point)), None, X, y, 0.05)
        for point in grid
    ]
    weights = special.softmax(log_likelihoods + stats.norm(0.5, 1).logpdf(grid).sum(1))
    expected_mean, expected_covariance = weights @ grid, np.cov(grid.T, aweights=weights, ddof=0)

    model = gp.set_value(model, lambda m: m.kernel.lengthscale, 3.0)  # Near the mode, and not at it.
    models = sample_models(model, model.bind_data(X, y)[1], jax.random.key(0), 512)
    samples = np.log([models.kernel.lengthscale.value, models.kernel.variance.value])
    assert_allclose(samples.mean(1), expected_mean, rtol=0, atol=0.08)
    assert_allclose(np.cov(samples), expected_covariance, rtol=0, atol=0.08)
    assert_allclose(models.likelihood.variance.value, np.full(512, 0.05))
