import jax
import numpy as np
import pytest
from helpers import assert_allclose

import jaxgp as gp

MODEL = gp.ExactGP(gp.kernels.RBF([0.1, 2.0]), mean=gp.means.Constant(3.0))


def test_set_value_keeps_bounds_prior_and_frozen_state():
    def select(model):
        return model.kernel.lengthscale

    model = gp.freeze(gp.with_prior(gp.with_bounds(MODEL, select, upper=5), select, gp.priors.Gamma(2.0)), select)
    parameter = select(gp.set_value(model, select, 4.0))
    assert_allclose(parameter.value, [4, 4])
    assert_allclose(parameter.bounds, [[0, 0], [5, 5]])
    assert parameter.frozen and isinstance(parameter.prior, gp.priors.Gamma)


def test_set_value_makes_a_default_a_given_value_of_any_shape():
    kernel = gp.set_value(gp.kernels.RBF(), lambda k: k.lengthscale, [2.0, 3.0])
    assert_allclose(kernel.lengthscale.value, [2, 3])
    assert not kernel.lengthscale.is_default and kernel.variance.is_default


def test_set_value_keeps_the_step_size_of_an_unbounded_parameter():
    parameter = gp.set_value(MODEL, lambda m: m.mean, -1e-9).mean.value
    assert_allclose([parameter.value, parameter.scale], [-1e-9, 3])


def test_set_value_is_differentiable_under_vmap():
    def compute_square(value):
        return gp.set_value(MODEL, lambda m: m.kernel.variance, value).kernel.variance.value ** 2

    assert_allclose(jax.jit(jax.vmap(jax.grad(compute_square)))(gp.asarray([0.5, 7.0])), [1, 14])


@pytest.mark.parametrize(
    ("value", "message"),
    [(-1.0, "must be greater than"), (np.nan, "must be finite"), ([1.0, 2.0, 3.0], r"shape \(3,\).*shape \(2,\)")],
)
def test_set_value_rejects_an_invalid_value(value, message):
    with pytest.raises(ValueError, match=message):
        gp.set_value(MODEL, lambda m: m.kernel.lengthscale, value)


def test_set_value_rejects_a_selection_without_parameters():
    with pytest.raises(TypeError, match="must select parameters"):
        gp.set_value(MODEL, lambda m: m.kernel.lengthscale.raw, 1.0)
