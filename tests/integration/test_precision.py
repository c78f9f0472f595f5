"""Float64 accuracy inside a float32 program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, dense, finite_difference
from helpers.problems import make_model, make_regression
from scipy import stats

import jaxgp as gp

X, Y = (array.astype(np.float32) for array in make_regression(n=300, d=1))
Z = np.linspace(-3, 3, 20, dtype=np.float32)[:, None] + np.float32(0.01)
LENGTHSCALE = np.float32(0.6)


def compute_objective(lengthscale):
    return gp.objectives.vfe(gp.kernels.RBF(lengthscale), Z, X, Y, 0.04, chunk_size=128)


def compute_dense_objective(t):
    X64, Y64, Z64 = (array.astype(np.float64) for array in (X, Y, Z))
    return dense.compute_objective("VFE", dense.make_kernel("RBF", float(LENGTHSCALE) + t), Z64, X64, Y64, 0.04)


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, 2 * x]))[0],
    "scan": lambda f: lambda x: jax.lax.scan(lambda _, x: (None, f(x)), None, jnp.stack([x, x]))[1][1],
    "grad": jax.grad,
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1],
}


@pytest.mark.parametrize(
    "nesting",
    [
        "vmap jit",
        "jit scan checkpoint",
        "grad jit vmap",
        "vmap jit grad",
        "jit grad scan checkpoint",
        "scan vmap jvp",
        "jvp checkpoint vmap jit",
        "grad vmap scan vmap",
    ],
)
def test_nested_transformations_keep_float64_accuracy_and_float32_dtype(nesting):
    function = compute_objective
    for name in reversed(nesting.split()):
        function = WRAPPERS[name](function)
    result = function(jnp.asarray(LENGTHSCALE))
    assert result.dtype == np.float32
    assert_allclose(
        result,
        finite_difference(compute_dense_objective)
        if "grad" in nesting or "jvp" in nesting
        else compute_dense_objective(0),
        rtol=1e-5,
        atol=1e-5,
    )


def test_float32_inputs_give_float32_outputs_and_keep_x64_off():
    model = make_model("VFE", gp.kernels.RBF(), Z)
    posterior, key = model.condition(X, Y), jax.random.key(0)
    prediction = posterior.predict_y(X)
    results = [
        jax.grad(model.objective, (0, 1))(X, Y),
        (prediction, prediction.interval(), prediction.log_prob(Y), gp.metrics.crps(prediction, Y)),
        (posterior.mean(Z), posterior.covariance(Z), posterior.sample(key, Z, 2), model.kernel(Z), model.nystrom(Z, Z)),
        (jnp.ones(1), jnp.asarray(np.ones(1))),
    ]
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(np.float32)}
    assert not jax.config.jax_enable_x64


def test_objective_keeps_precision_of_numpy_float64():
    X, y = make_regression(d=1)
    X, y = np.round(X, 2) + 1e9, y + 1e9
    model = make_model("VFE", gp.kernels.RBF(0.7), X[:6], mean=gp.means.Constant(1e9))
    expected = dense.compute_objective("VFE", dense.make_kernel("RBF", 0.7), X[:6], X, y - 1e9, 0.1)
    assert_allclose(model.objective(X, y), expected)
    assert_allclose(jax.jit(lambda model: model.objective(X, y))(model), expected)
    assert_allclose(jax.jit(gp.SparseGP.objective)(model, gp.asarray(X), gp.asarray(y)), expected, atol=1e-9)


@pytest.mark.parametrize("row", [0, 10, 20])
def test_kernel_keeps_precision_with_outlier_row(row):
    inputs = np.random.default_rng(0).standard_normal(21)
    inputs[row] = 1e13
    assert_allclose(gp.kernels.RBF()(inputs), np.exp(-0.5 * (inputs[:, None] - inputs) ** 2), rtol=1e-13, atol=1e-13)


def test_import_changes_only_explicit_64_bit_dtypes():
    host = np.ones(1)
    explicit = jnp.zeros(1, jnp.float64), jnp.ones(1).astype("float64"), jnp.asarray(host, host.dtype)
    implicit = jnp.zeros(1), jnp.asarray(host), jnp.zeros(1, float), jax.jit(lambda x: x)(host)
    assert [array.dtype for array in (*explicit, *implicit)] == 3 * [np.float64] + 4 * [np.float32]


def test_documented_alternatives_keep_float64():
    values = np.array([1, 1 + 1e-12, -3])  # The first two are equal in float32.
    z = gp.asarray(values)
    index, cdf = jax.jit(lambda z: (jax.lax.top_k(z, 1)[1][0], jax.lax.erfc(-z / 2**0.5) / 2))(z)
    assert index == 1
    assert_allclose(cdf, stats.norm.cdf(values), rtol=1e-14)
    with jax.enable_x64():
        assert jnp.argmax(z) == 1
        assert_allclose(jax.scipy.stats.norm.cdf(z), stats.norm.cdf(values), rtol=1e-14)
        assert_allclose(jax.scipy.stats.norm.ppf(cdf), values, rtol=1e-14)
