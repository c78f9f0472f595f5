"""The default priors of `from_data`."""

import numpy as np
import pytest
from helpers import assert_allclose

import jaxgp as gp
from jaxgp._data.dataset import Dataset
from jaxgp._initialization.priors import add_kernel_priors, add_noise_prior, compute_widening
from jaxgp.kernels import RBF, Periodic

X = np.linspace(0, 1, 5)[:, None]
Y = np.array([0.3, -1.1, 0.9, 0.2, 1.4])
KNOWN_NOISE = np.full(5, 1e-4)


def get_mode(prior):
    normal = prior.base_distribution
    return np.exp(np.asarray(normal.loc) - np.asarray(normal.scale) ** 2)


def test_from_data_shows_its_priors_in_the_summary():
    lines = gp.summary(gp.ExactGP.from_data(X, Y, noise=KNOWN_NOISE)).splitlines()[1:-1]
    assert {line.split()[0]: line.split()[-2] for line in lines} == {
        "kernel.lengthscale": "LogNormal",
        "kernel.variance": "LogNormal",
        "likelihood.variance": "LogNormal",
        "mean.value": "Normal",
    }


def test_from_data_has_no_priors_if_they_are_off():
    assert gp.log_prior(gp.ExactGP.from_data(X, Y, priors=False)) == 0


def test_add_kernel_priors_skips_given_values_priors_and_unknown_fields():
    kernel = gp.with_prior(RBF(2.0), lambda k: k.variance, gp.priors.Gamma(2.0)) * Periodic()
    rbf, periodic = add_kernel_priors(kernel, gp.asarray(1.0)).parts
    assert rbf.lengthscale.prior is None and isinstance(rbf.variance.prior, gp.priors.Gamma)
    assert periodic.period.prior is None and isinstance(periodic.lengthscale.prior, gp.priors.LogNormal)


def test_add_kernel_priors_gives_a_product_the_variance_mode_of_one_kernel():
    product, single = (add_kernel_priors(kernel, gp.asarray(1.0)) for kernel in (RBF * Periodic * 2.0, RBF()))
    modes = [get_mode(part.variance.prior) for part in product.parts[:2]]
    assert_allclose(np.prod(modes), get_mode(single.variance.prior), rtol=1e-6)


def test_add_kernel_priors_widens_for_sums_and_large_data():
    def get_log_std(kernel, row_count):
        kernel = add_kernel_priors(kernel, compute_widening(gp.asarray(row_count)))
        return float(getattr(kernel, "parts", [kernel])[0].lengthscale.prior.base_distribution.scale.max())

    assert get_log_std(RBF + RBF, 10.0) > 1.4 * get_log_std(RBF(), 10.0)
    assert get_log_std(RBF(), 1e4) > 3 * get_log_std(RBF(), 10.0)


@pytest.mark.parametrize(
    ("variance", "noise", "expected"),
    [
        (1.0, [[1e-3, 1e-5], [1e-4, 1e-2]], 1e-7),
        ([1.0, 1.0], [[1e-3, 1e-5], [1e-4, 1e-2]], [1e-6, 1e-7]),
        ([1.0, 1.0], [1e-3, 1e-4], [1e-6, 1e-6]),
    ],
)
def test_add_noise_prior_has_its_mode_below_the_known_noise(variance, noise, expected):
    data = Dataset(gp.asarray(X[:2]), noise=gp.asarray(noise))
    prior = add_noise_prior(gp.Parameter(variance, lower=0), data, gp.asarray(1.0)).prior
    assert_allclose(get_mode(prior), expected, rtol=1e-6)


def test_fit_on_five_rows_keeps_bands_at_the_known_noise():
    result = gp.fit(gp.ExactGP.from_data(X, Y, noise=KNOWN_NOISE), X, Y, noise=KNOWN_NOISE)
    assert_allclose(np.asarray(result.posterior.predict(X).variance) ** 0.5, KNOWN_NOISE**0.5, rtol=0.1)


def test_fit_learns_noise_that_the_known_noise_omits():
    x, known_noise = np.linspace(0, 1, 60)[:, None], np.full(60, 1e-6)
    errors = 0.1 * np.random.default_rng(0).standard_normal(60)
    y = np.sin(6 * x[:, 0]) + errors
    result = gp.fit(gp.ExactGP.from_data(x, y, noise=known_noise), x, y, noise=known_noise)
    assert_allclose(np.asarray(result.model.likelihood.variance.value) ** 0.5, errors.std(), rtol=0.2)


def test_fit_with_zero_variance_matches_dense_algebra_on_the_known_noise():
    model = gp.ExactGP(RBF(0.2), likelihood=gp.likelihoods.Gaussian(0.0))
    result = gp.fit(model, X, Y, noise=KNOWN_NOISE)
    assert result.status is gp.Status.CONVERGED and result.model.likelihood.variance.value == 0
    K = np.asarray(result.model.kernel(X))
    expected = np.diag(K - K @ np.linalg.solve(K + np.diag(KNOWN_NOISE), K))
    assert_allclose(result.posterior.predict(X).variance, expected, rtol=1e-3)


def test_fit_is_calibrated_on_few_rows_in_many_columns():
    coverages = []
    for seed in range(9):
        X = np.random.default_rng(seed).uniform(size=(210, 6))
        y = np.sin(3 * X).sum(1) + 2 * X[:, 0] * X[:, 1]
        result = gp.fit(gp.ExactGP.from_data(X[:10], y[:10]), X[:10], y[:10])
        assert np.asarray(result.model.kernel.lengthscale.value).max() < 100
        coverages.append(gp.metrics.coverage(result.posterior.predict_y(X[10:]), y[10:]))
    assert np.median(coverages) > 0.85
