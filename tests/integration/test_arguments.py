"""Arguments are read at the time of the call, whatever their sharding, and compare by value."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, dense
from helpers.problems import make_regression
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import stats

import jaxgp as gp

X, Y = make_regression()
VALUE_COUNT = 2**17


def make_aligned_copy(values):
    """JAX adopts a 64-byte-aligned NumPy buffer without copying it."""
    buffer = np.empty(len(values) + 8)
    start = -buffer.ctypes.data % 64 // 8
    aligned = buffer[start : start + len(values)]
    aligned[:] = values
    return aligned


@pytest.mark.platform
@pytest.mark.parametrize("name", ["log_prob", "nlpd", "asarray"])
def test_result_is_independent_of_later_writes_to_argument(name):
    x, y = np.random.default_rng(0).standard_normal((2, VALUE_COUNT))
    prediction = gp.ExactGP(gp.kernels.RBF()).condition(X[:, 0], Y).predict_y(x)
    log_density = stats.norm(np.asarray(prediction.mean), np.asarray(prediction.std)).logpdf(y)
    function, expected = {
        "log_prob": (prediction.log_prob, log_density),
        "nlpd": (lambda y: gp.metrics.nlpd(prediction, y), -log_density.mean()),
        "asarray": (gp.asarray, y),
    }[name]
    for _ in range(50):  # Whether an asynchronous read comes after the write is a race.
        buffer = make_aligned_copy(y)
        actual = function(buffer)
        buffer[:] = 1e3
        assert_allclose(actual, expected, atol=1e-12)


def test_collapsed_objective_rejects_approximation_class():
    with pytest.raises(TypeError, match=r"approximation must be an instance.*VFE"):
        gp.objectives.collapsed(gp.kernels.RBF(), X[:5], X, Y, 0.1, gp.VFE)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
def test_exact_objective_accepts_rows_sharded_over_explicit_axes():
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Explicit,), devices=jax.devices()[:2])
    data = jax.device_put((gp.asarray(X), gp.asarray(Y)), NamedSharding(mesh, PartitionSpec("rows")))
    expected = dense.compute_objective("exact", dense.make_kernel(), None, X, Y, 0.1)
    assert_allclose(gp.objectives.exact(gp.kernels.RBF(), *data, 0.1), expected)
    with jax.set_mesh(mesh):
        assert_allclose(jax.jit(lambda X, y: gp.objectives.exact(gp.kernels.RBF(), X, y, 0.1))(*data), expected)


@pytest.mark.parametrize("options", [{}, {"lower": 0}, {"lower": 0, "upper": 5}])
@pytest.mark.parametrize("value", [1.5, [1.0, 2.0]])
def test_equal_parameters_have_equal_hashes(value, options):
    first, second, other = (gp.Parameter(scale * np.array(value), **options) for scale in (1, 1, 2))
    assert first == second
    assert first != other
    assert hash(first) == hash(second)
    assert len({first, second, other}) == 2
