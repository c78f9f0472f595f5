import chex
import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import assert_allclose
from scipy import stats

import jaxgp as gp

MODEL = gp.SparseGP(gp.kernels.RBF([0.1, 2.0]), np.eye(2), mean=gp.means.Constant(3.0))


@pytest.mark.parametrize(("lower", "upper"), [(None, None), (0.05, None), (None, 7.0), (0.05, 7.0)])
def test_parameter_round_trips_within_bounds(lower, upper):
    parameter = gp.Parameter(0.1, lower=lower, upper=upper)
    assert_allclose(parameter.value, 0.1, rtol=1e-14)
    assert_allclose(
        jax.grad(lambda v: gp.Parameter(v, lower=lower, upper=upper).value ** 2)(gp.asarray(0.1)), 0.2, rtol=1e-14
    )
    for raw in (-30.0, 30.0):
        assert (
            (lower or -np.inf)
            <= float(eqx.tree_at(lambda p: p.raw, parameter, gp.asarray(raw)).value)
            <= (upper or np.inf)
        )


@pytest.mark.parametrize("value", [0, -1.0, np.nan, np.inf, [1, -1]])
def test_parameter_rejects_invalid_value(value):
    with pytest.raises(ValueError, match="lengthscale is"):
        gp.kernels.RBF(value)


def test_parameter_is_nan_for_invalid_traced_value():
    assert np.isnan(jax.jit(lambda v: gp.kernels.RBF(v).lengthscale.value)(-1.0))


def test_partition_selects_unfrozen_coordinates():
    model = gp.freeze(MODEL, lambda m: (m.kernel, m.mean.value))
    trainable, fixed = gp.partition(model)
    assert [leaf.shape for leaf in jax.tree.leaves(trainable)] == [(2, 2), ()]
    chex.assert_trees_all_equal(eqx.combine(trainable, fixed), model)


def test_freeze_excludes_network_layer():
    network = eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0))
    frozen = gp.freeze(network, lambda n: n.layers[0])
    assert_allclose(frozen(np.ones(2)), network(np.ones(2)), rtol=0)
    assert [leaf.shape for leaf in jax.tree.leaves(gp.partition(frozen)[0])] == [(1, 4), (1,)]
    with pytest.raises(TypeError, match="Select the module that holds it"):
        gp.freeze(network, lambda n: n.layers[0].weight)


def test_with_bounds_keeps_value_and_other_bound():
    parameter = gp.with_bounds(MODEL, lambda m: m.kernel.lengthscale, upper=5).kernel.lengthscale
    assert_allclose(parameter.value, [0.1, 2])
    assert_allclose(parameter.bounds, [[0, 0], [5, 5]])
    with pytest.raises(ValueError, match="2.0 at row 1, but it must be less than 1"):
        gp.with_bounds(MODEL, lambda m: m.kernel.lengthscale, upper=1)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (gp.priors.Normal(0.3, 0.7), stats.norm(0.3, 0.7)),
        (gp.priors.LogNormal(0.3, 0.7), stats.lognorm(0.7, scale=np.exp(0.3))),
        (gp.priors.Gamma(2.3, 0.7), stats.gamma(2.3, scale=1 / 0.7)),
    ],
)
def test_log_prior_uses_constrained_values(prior, expected):
    assert_allclose(
        gp.log_prior(gp.with_prior(MODEL, lambda m: m.kernel.lengthscale, prior)), expected.logpdf([0.1, 2]).sum()
    )


def test_with_bounds_works_under_jit():
    bounded = jax.jit(lambda model: gp.with_bounds(model, lambda m: m.kernel.lengthscale, lower=0.01))(MODEL)
    assert_allclose(bounded.kernel.lengthscale.value, [0.1, 2])


def test_summary_lists_parameters():
    model = gp.with_prior(gp.freeze(MODEL, lambda m: m.inducing), lambda m: m.mean, gp.priors.Normal())
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in gp.summary(model).splitlines()}
    assert rows["kernel.lengthscale"] == "[0.1, 2] (0, inf) yes"
    assert rows["inducing"] == "array(2, 2) no"
    assert rows["mean.value"] == "3 Normal yes"
    assert "RBF(lengthscale=[0.1, 2], variance=1)" in repr(model)


def test_summary_escapes_html():
    assert "&lt;b&gt;" in gp.summary({"<b>": gp.Parameter(1.0)})._repr_html_()


@pytest.mark.parametrize("argument", ["lower", "upper", "scale"])
def test_parameter_errors_name_the_invalid_argument(argument):
    with pytest.raises(TypeError, match=f"^{argument} must be real numbers, got text"):
        gp.Parameter(1.0, **{argument: "a"})
    with pytest.raises(ValueError, match=f"^{argument} is nan"):
        gp.Parameter(1.0, **{argument: np.nan})
    with pytest.raises(ValueError, match=rf"^{argument} has shape \(2,\), but value has shape \(\)"):
        gp.Parameter(1.0, **{argument: [2, 3]})


def test_bounds_priors_and_means_need_no_rank_promotion():
    value = np.array([[1.0, 2.0], [3.0, 4.0]])
    with jax.numpy_rank_promotion("raise"):
        assert_allclose(gp.Parameter(value, lower=[0, 1], upper=[5, 6]).value, value)
        assert_allclose(gp.priors.LogNormal(0, [1, 2]).log_prob(value), stats.lognorm.logpdf(value, [1, 2]))
        assert_allclose(gp.priors.Gamma([1, 2]).log_prob(value), stats.gamma.logpdf(value, [1, 2]))
        assert_allclose(gp.means.Linear([1, 2], 3)(value), [8, 14])
