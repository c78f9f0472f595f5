"""Posteriors of one term of a sum, of the gradient, and averaged over hyperparameters."""

import numpy as np
import pytest
from helpers import assert_allclose, dense
from helpers.problems import make_model, make_regression

import jaxgp as gp
from jaxgp._transforms.members import take_member

X, Y = make_regression(n=20)
X_NEW = make_regression(n=5, seed=1)[0]
KERNEL = gp.kernels.RBF(3.0, 2.0) + gp.kernels.Matern52(0.7, 0.3)
LONG, SHORT = dense.make_kernel("RBF", 3.0, 2.0), dense.make_kernel("Matern52", 0.7, 0.3)


def make_exact_equivalent(name):
    if name == "Vecchia":
        return gp.VecchiaGP(KERNEL, X[:4], num_neighbors=19, likelihood=gp.likelihoods.Gaussian(0.1)).condition(X, Y)
    if name == "variational":
        return gp.VariationalGP.from_sparse(make_model("VFE", KERNEL, X), X, Y).posterior()
    return make_model(name, KERNEL, X).condition(X, Y)


@pytest.mark.parametrize("name", ["exact", "VFE", "variational", "Vecchia"])
def test_component_and_gradient_match_dense_formulas(name):
    posterior, precision = make_exact_equivalent(name), np.linalg.inv(LONG(X, X) + SHORT(X, X) + 0.1 * np.eye(20))
    component, cross = posterior.predict_component(X_NEW, lambda model: model.kernel.parts[1]), SHORT(X_NEW, X)
    assert_allclose(component.mean, cross @ precision @ Y, rtol=1e-5)
    assert_allclose(component.variance, 0.3 - np.diag(cross @ precision @ cross.T), rtol=1e-5)

    step = np.array([1e-5, 0])
    cross = sum(kernel(X_NEW + step, X) - kernel(X_NEW - step, X) for kernel in (LONG, SHORT)) / 2e-5
    gradient, prior_variance = posterior.predict_gradient(X_NEW), 2 / 3**2 + 0.3 * 5 / (3 * 0.7**2)
    assert_allclose(gradient.mean[:, 0], cross @ precision @ Y, rtol=1e-5)
    assert_allclose(gradient.variance[:, 0], prior_variance - np.diag(cross @ precision @ cross.T), rtol=1e-5)


def test_components_of_nested_sum_add_up_to_the_mean():
    term = gp.kernels.RBF(2.0)
    posterior = gp.ExactGP(2 * (term + term + gp.kernels.Linear()).on(0)).condition(X, Y)
    components = [np.asarray(posterior.predict_component(X_NEW, index).mean) for index in (0, 1, -1)]
    assert_allclose(sum(components), posterior.mean(X_NEW))
    assert_allclose(components[0], components[1])


@pytest.mark.parametrize("where", [2, "trend", lambda kernel: kernel.parts[0].lengthscale])
def test_invalid_component_is_refused(where):
    with pytest.raises(ValueError, match="where must"):
        make_exact_equivalent("exact").predict_component(X_NEW, where)


def test_averaged_posterior_of_several_targets_predicts_each():
    targets = np.column_stack([Y, 100 * Y + 5])[:8]
    posterior = gp.fit(gp.select_model(X[:8], targets), X[:8], targets).posterior
    prediction = posterior.update(X[8:9], targets[:1]).predict_y(X_NEW)
    standardized = (np.asarray(prediction.mean) - [0, 5]) / [1, 100]
    assert_allclose(standardized[:, 0], standardized[:, 1], rtol=0, atol=0.3 * float(prediction.std[:, 0].min()))


def test_averaged_posterior_has_the_moments_of_its_mixture():
    result = gp.fit(gp.select_model(X[:8], Y[:8]), X[:8], Y[:8])
    assert_allclose(result.average_hyperparameters(X[:8], Y[:8]).mean(X_NEW), result.posterior.mean(X_NEW))
    posterior = result.posterior.update(X[8:10], Y[8:10])
    members = [take_member(posterior.members, index) for index in range(posterior.num_members)]
    means, covariances = [member.mean(X_NEW) for member in members], [member.covariance(X_NEW) for member in members]
    expected = np.mean(covariances, 0) + np.cov(np.transpose(means), bias=True)
    noise = np.mean([member.likelihood.variance.value for member in members])
    assert_allclose(posterior.covariance(X_NEW), expected, rtol=1e-8)
    assert_allclose(posterior.predict_y(X_NEW).variance, np.diag(expected) + noise, rtol=1e-8)
    assert_allclose(np.var(posterior.sample_functions(0, 2000, num_waves=64)(X_NEW), 0), np.diag(expected), rtol=0.25)
