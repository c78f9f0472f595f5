"""Several targets, against one model for each."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, finite_difference
from helpers.problems import APPROXIMATIONS, make_regression

import jaxgp as gp

X, y = make_regression(n=24)
X_NEW, Z = make_regression(n=5, seed=1)[0], X[:6]
Y = np.column_stack([y, 30 * np.cos(X[:, 0]) + 100, X[:, 1] ** 2])
MEANS, SCALES, NOISES = np.array([[0, 100, 3], [1, 20, 3], [0.1, 5, 0.4]])
MASK = np.random.default_rng(0).uniform(size=Y.shape) < 0.8


def build_model(name, variance, noise, mean, target_scale=None):
    kernel, likelihood = gp.kernels.RBF(1.5, variance), gp.likelihoods.Gaussian(noise)
    options = {"likelihood": likelihood, "mean": gp.means.Constant(mean), "target_scale": target_scale}
    if name == "Vecchia":
        return gp.VecchiaGP(kernel, num_neighbors=4, **options)
    if name == "exact":
        return gp.ExactGP(kernel, **options)
    return gp.SparseGP(kernel, Z, approximation=APPROXIMATIONS[name], **options)


def build_joint_model(name, factor=1.0):
    return build_model(name, factor, *(gp.asarray(values) * factor for values in (NOISES, MEANS, SCALES)))


@pytest.mark.parametrize(("name", "mask"), [("exact", MASK), ("VFE", None), ("FITC", MASK), ("Vecchia", MASK)])
def test_targets_equal_separate_models(name, mask):
    model, masks = build_joint_model(name), np.ones_like(MASK) if mask is None else mask
    targets = np.where(masks, Y, np.nan)
    singles = [build_model(name, scale**2, *rest) for scale, *rest in zip(SCALES, NOISES, MEANS, strict=True)]
    data = [(X[rows], column[rows]) for rows, column in zip(masks.T, Y.T, strict=True)]
    expected = sum(float(single.objective(*pair)) for single, pair in zip(singles, data, strict=True))
    assert_allclose(model.objective(X, targets, mask=mask), expected)
    actual = model.condition(X, targets, mask=mask).predict_y(X_NEW)
    predictions = [single.condition(*pair).predict_y(X_NEW) for single, pair in zip(singles, data, strict=True)]
    assert_allclose(actual.mean, np.column_stack([prediction.mean for prediction in predictions]), rtol=1e-7)
    assert_allclose(actual.variance, np.column_stack([prediction.variance for prediction in predictions]), rtol=1e-7)


@pytest.mark.parametrize(("name", "mask"), [("VFE", None), ("FITC", MASK), ("exact", None)])
def test_gradient_of_several_targets_matches_finite_differences(name, mask):
    compiled = jax.jit(jax.value_and_grad(lambda factor: build_joint_model(name, factor).objective(X, Y, mask=mask)))
    expected = finite_difference(lambda step: compiled(gp.asarray(1.1 + step))[0])
    assert_allclose(compiled(gp.asarray(1.1))[1], expected, rtol=1e-6)


def test_posterior_of_several_targets_updates_and_samples():
    model, frame = build_joint_model("exact"), pd.DataFrame(Y, columns=list("abc"))
    expected = model.condition(X, Y).predict(X_NEW)
    posterior = model.condition(X[:10], frame[:10]).update(X[10:], frame[10:][list("cab")])
    assert_allclose(posterior.mean(X_NEW), expected.mean, rtol=1e-8)
    assert_allclose(np.einsum("iip->ip", posterior.covariance(X_NEW)), expected.variance, rtol=1e-7)
    assert_allclose(posterior.get_target(1).mean(X_NEW), np.asarray(expected.mean)[:, 1], rtol=1e-8)
    assert model.leave_one_out(X, Y).mean.shape == Y.shape
    for samples in (posterior.sample(0, X_NEW, 2000), posterior.sample_functions(0, 2000, num_waves=64)(X_NEW)):
        standardized = (np.asarray(samples) - np.asarray(expected.mean)) / np.asarray(expected.std)
        assert np.abs(standardized.mean(0)).max() < 0.1 and np.abs(standardized.std(0) - 1).max() < 0.1


@pytest.mark.parametrize(
    ("cls", "options"), [(gp.SparseGP, {"num_inducing": 15}), (gp.VecchiaGP, {"num_neighbors": 8})]
)
def test_fit_learns_scale_and_noise_of_each_target(cls, options):
    rng = np.random.default_rng(0)
    x, noise_stds = rng.uniform(0, 6, 250), np.array([0.05, 300])
    F = np.column_stack([np.sin(x), 1e3 * np.cos(x) + 1e5])
    targets = F + noise_stds * rng.standard_normal(F.shape)
    result = gp.fit(cls.from_data(x, targets, **options), x, targets)
    assert_allclose(np.sqrt(result.model.likelihood.variance.value), noise_stds, rtol=0.15)
    assert (np.asarray(gp.metrics.rmse(result.posterior.predict(x), F)) < 0.35 * noise_stds).all()


def test_mismatched_target_counts_are_refused():
    with pytest.raises(ValueError, match=r"likelihood.variance has shape \(3,\), but y has shape \(24, 2\)"):
        build_joint_model("exact").objective(X, Y[:, :2])
    with pytest.raises(ValueError, match="The mean has 3 columns, but y has 1"):
        build_model("VFE", 1.0, 1.0, MEANS).objective(X, y)
    with pytest.raises(ValueError, match="exclude every row of column 1 of y"):
        gp.ExactGP.from_data(X, Y, mask=MASK & [True, False, True])
    with pytest.raises(ValueError, match="VariationalGP takes one target"):
        gp.VariationalGP(gp.kernels.RBF(), Z).objective(X, Y)
    with pytest.raises(ValueError, match="y is nan at row 0, column 0.*mask"):
        build_joint_model("exact").objective(X, Y * np.nan)
