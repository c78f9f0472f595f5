"""Posteriors on ill-conditioned problems are accurate, or report that they are not."""

import warnings

import jax
import numpy as np
import pytest
from helpers import assert_allclose

import jaxgp as gp

X, X_TEST = np.random.default_rng(0).uniform(size=(2, 300, 2))
Y, Y_TEST = (np.cos(4 * inputs[:, 0]) * (1 + inputs[:, 1] ** 2) for inputs in (X, X_TEST))
NOISE_VARIANCE = 0.01


@pytest.mark.parametrize("options", [None, {}, {"jitter": 1e-12}], ids=["exact", "sparse", "sparse with low jitter"])
def test_noiseless_fit_has_positive_and_calibrated_variances(options):
    if options is None:
        model = gp.ExactGP.from_data(X, Y, kernel=gp.kernels.RBF)
    else:
        initial = gp.SparseGP.from_data(X, Y, num_inducing=64, kernel=gp.kernels.RBF)
        model = gp.SparseGP(
            initial.kernel, initial.inducing, likelihood=initial.likelihood, mean=initial.mean, **options
        )
    posterior = gp.fit(model, X, Y).posterior
    latent = posterior.predict(X_TEST)
    assert gp.metrics.rmse(latent, Y_TEST) < 1e-3
    assert np.asarray(latent.variance).min() > 0
    assert gp.metrics.coverage(latent, Y_TEST) > 0.9
    assert gp.metrics.coverage(posterior.predict_y(X_TEST), Y_TEST) > 0.9


@pytest.mark.parametrize("offset", [0, 1e6])
@pytest.mark.parametrize("name", ["exact", "sparse"])
def test_linear_kernel_matches_weight_space_or_reports_jitter(name, offset):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((60, 2)) + [offset, 0]
    y = features @ [1e-6, 0.7] + 0.1 * rng.standard_normal(60)
    # The posterior mean of weights with a unit normal prior, as a least-squares problem.
    design = np.vstack([features, NOISE_VARIANCE**0.5 * np.eye(2)])
    expected = features @ np.linalg.lstsq(design, np.append(y, [0, 0]))[0]
    kernel, likelihood = gp.kernels.Linear(), gp.likelihoods.Gaussian(NOISE_VARIANCE)
    if name == "exact":
        model = gp.ExactGP(kernel, likelihood=likelihood)
    else:
        model = gp.SparseGP(kernel, features[:8], likelihood=likelihood)

    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        mean = model.condition(features, y).mean(features)
    has_warned = any(record.category is RuntimeWarning and "jitter" in str(record.message) for record in records)
    diagnostics = jax.jit(lambda model: gp.fit(model, features, y, max_steps=0).diagnostics)(model)
    assert bool(diagnostics["jitter_exceeds_noise"]) == has_warned
    if has_warned:
        assert offset, "a well-conditioned problem must not warn"
    else:
        assert_allclose(mean, expected, rtol=0, atol=1e-3)
