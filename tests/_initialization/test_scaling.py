"""Given values are kept, and default values are scaled to the data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose

import jaxgp as gp
from jaxgp._initialization.scaling import InputStatistics, clear_trained_defaults, has_defaults, scale_kernel
from jaxgp.kernels import RBF, Coregion, Deep, Linear, Matern32, Periodic, Polynomial, RationalQuadratic

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(5e3, 200, 40), RNG.normal(0, 1e-3, 40), np.arange(40) % 2])
Y = 30 * np.sin(X[:, 0] / 200) + 1e4 * X[:, 1] + RNG.standard_normal(40)
STD, VARIANCE = X.std(0), 900.0


class Cauchy(gp.kernels.Kernel):
    lengthscale: gp.Parameter
    variance: gp.Parameter
    power: gp.Parameter

    def __init__(self, lengthscale=1.0, variance=1.0, power=2.0):
        self.lengthscale, self.variance, self.power = (gp.Parameter(v, lower=0) for v in (lengthscale, variance, power))

    def evaluate(self, x1, x2):
        return self.variance.value / (1 + jnp.sum(((x1 - x2) / self.lengthscale.value) ** 2)) ** self.power.value


def scale_to_data(kernel, X=X):
    inputs = InputStatistics(*map(gp.asarray, (X, np.ones(len(X)), X.mean(0), X.std(0))))
    return eqx.filter_jit(scale_kernel)(kernel, inputs, gp.asarray(VARIANCE))


def get_values(tree):
    return [node.value for node in jax.tree.leaves(tree, lambda node: isinstance(node, gp.Parameter))]


def shift_trainable(kernel):
    """Stand in for training."""
    trainable, fixed = gp.partition(kernel)
    return eqx.combine(jax.tree.map(lambda raw: raw + 0.5, trainable), fixed)


def test_scale_kernel_scales_defaults_and_keeps_given_values():
    assert_trees_allclose(get_values(scale_to_data(RBF())), [STD * 3**0.5, VARIANCE])
    assert_trees_allclose(get_values(scale_to_data(RBF(1.0))), [1.0, VARIANCE])
    assert_trees_allclose(get_values(scale_to_data(RationalQuadratic(variance=1.0))), [STD * 3**0.5, 1.0, 1.0])


def test_scale_kernel_gives_a_product_the_variance_of_the_data():
    kernel = scale_to_data(Matern32(variance=4.0).on(1) * RBF.on(0) * Polynomial(degree=3).on(0) * Coregion(2).on(2))
    assert_allclose(np.mean(np.asarray(kernel.diag(X))), VARIANCE)
    assert_trees_allclose(get_values(kernel.parts[0]), [STD[1:2], 4.0])
    assert_allclose(kernel.parts[1].kernel.lengthscale.value, STD[:1])
    assert_allclose(kernel.parts[2].kernel.centre.value, X.mean(0)[:1])


def test_scale_kernel_is_finite_for_a_factor_with_zero_variance():
    kernel = scale_to_data(RBF * Linear(1.0), np.stack([X[0], X[0]]))
    assert_allclose(kernel.parts[0].variance.value, VARIANCE)


def test_scale_kernel_separates_only_terms_on_the_same_columns():
    long, short, other = (part.kernel for part in scale_to_data(RBF.on(0) + RBF.on(0) + RBF.on(1)).parts)
    assert long.lengthscale.value > 5 * short.lengthscale.value and long.variance.value > 5 * short.variance.value
    assert_allclose(other.lengthscale.value, STD[1:2])


def test_scale_kernel_scales_a_deep_kernel_to_its_features():
    kernel = scale_to_data(Deep(lambda x: 7 * x[:1], RBF()))
    assert_trees_allclose(get_values(kernel.kernel), [7 * STD[:1], VARIANCE])


def test_scale_kernel_keeps_a_custom_lengthscale_scalar():
    assert_trees_allclose(get_values(scale_to_data(Cauchy().on(0, 1))), [(2 * STD[0] * STD[1]) ** 0.5, VARIANCE, 2.0])


def test_scale_kernel_keeps_frozen_and_bounded_values_and_priors():
    kernel = gp.with_bounds(gp.freeze(RBF(), lambda k: k.variance), lambda k: k.lengthscale, upper=5)
    assert not has_defaults(kernel)
    kernel = scale_to_data(gp.with_prior(RBF(), lambda k: k.variance, gp.priors.Gamma(2.0)))
    assert isinstance(kernel.variance.prior, gp.priors.Gamma)
    assert_allclose(kernel.variance.value, VARIANCE)


@pytest.mark.parametrize("kernel", [RBF(), Linear(), Coregion(2).on(2)], ids=["RBF", "Linear", "Coregion"])
def test_scale_kernel_keeps_a_trained_kernel(kernel):
    trained = shift_trainable(kernel)
    assert not has_defaults(clear_trained_defaults(trained))
    assert has_defaults(clear_trained_defaults(trained + RBF).parts[1])
    assert_allclose(scale_to_data(trained)(X), trained(X))  # As under jit, where the flags are not cleared.


def test_from_data_scales_an_expression_under_jit_and_vmap_in_any_units_with_a_mask():
    def initialize(X, y, mask, lengthscale):
        kernel = RBF.on(0) * Periodic(period=3 * lengthscale).on(0) + Matern32(lengthscale).on(0) + Cauchy().on(1)
        model = gp.ExactGP.from_data(X, y, kernel=kernel, mask=mask)
        return model.kernel.parts[1].kernel.lengthscale.value, model.kernel(X[:32]), gp.log_prior(model)

    # The second member has other units, and NaN in its masked rows.
    mask = np.arange(40) < 32
    inputs = np.stack([X, np.where(mask[:, None], 1e6 * X + 1e9, np.nan)])
    targets = np.stack([Y, np.where(mask, 1e-4 * Y - 3, np.nan)])
    arguments = gp.asarray(inputs), gp.asarray(targets), np.stack([mask, mask]), gp.asarray([50.0, 50e6])
    lengthscales, grams, log_priors = map(np.asarray, jax.jit(jax.vmap(initialize))(*arguments))
    assert_allclose(lengthscales, [50.0, 50e6])
    assert_allclose(grams[1] * 1e8, grams[0], rtol=1e-6)
    assert_allclose(grams[0, 0, 0], Y[:32].var(), rtol=0.2)
    assert np.isfinite(log_priors).all()
