"""Sharding over simulated CPU devices and over separate processes."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose
from helpers.problems import APPROXIMATIONS, make_model, make_regression
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxgp as gp

X, Y = make_regression(n=203)
Z = X[:7] + 0.1
pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")


def make_mesh(axis_type):
    return jax.make_mesh((jax.device_count(),), ("rows",), (axis_type,))


def make_named_model(name):
    if name == "variational":
        return gp.VariationalGP.from_sparse(make_named_model("FITC"), X, Y)
    return make_model(name, gp.kernels.Matern52([1.0, 2.0]), Z, mean=gp.means.Constant(0.3), chunk_size=32)


def find_row_all_reduce(compiled, row_count):
    """Search the HLO for an all-reduce whose leading dimension is the global or per-device row count."""
    return re.search(rf"\[({row_count}|{row_count // jax.device_count()})[,\]].* all-reduce\(", compiled.as_text())


@jax.jit
def compute_value_and_gradients(model, X, y, mask):
    return jax.value_and_grad(lambda model, X: model.objective(X, y, mask=mask), (0, 1))(model, X)


@pytest.mark.parametrize(
    ("name", "axis_type"),
    [*((name, AxisType.Auto) for name in [*APPROXIMATIONS, "variational"]), ("VFE", AxisType.Explicit)],
)
def test_sharded_objective_matches_unsharded_without_communicating_rows(name, axis_type):
    model, data = make_named_model(name), gp.shard_rows(X, Y, mesh=make_mesh(axis_type))
    compiled = compute_value_and_gradients.lower(model, *data).compile()
    value, (grad_model, grad_X) = compiled(model, *data)
    expected = compute_value_and_gradients(model, gp.asarray(X), gp.asarray(Y), None)
    assert_trees_allclose((value, (grad_model, np.asarray(grad_X)[: len(X)])), expected, atol=1e-9)
    collectives = set(re.findall(r"all-reduce|all-gather|all-to-all|collective-permute", compiled.as_text()))
    assert collectives == {"all-reduce"}
    assert not find_row_all_reduce(compiled, len(data[0]))


def test_find_row_all_reduce_detects_communicated_rows():
    mesh = make_mesh(AxisType.Auto)
    X_sharded, _ = gp.shard_rows(X, mesh=mesh)
    sum_shards = jax.shard_map(
        lambda shard: jax.lax.psum(shard, "rows"), mesh=mesh, in_specs=PartitionSpec("rows"), out_specs=PartitionSpec()
    )
    assert find_row_all_reduce(jax.jit(sum_shards).lower(X_sharded).compile(), len(X_sharded))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_sparse_fit_and_prediction_match_unsharded(axis_type):
    Xs, ys, mask = gp.shard_rows(X, Y, mesh=make_mesh(axis_type))
    sharded = gp.fit(gp.SparseGP.from_data(Xs, ys, mask=mask, num_inducing=70), Xs, ys, mask=mask, max_steps=5)
    assert sharded.history[-1] < sharded.history[0]
    model = make_named_model("VFE")
    sharded, unsharded = gp.fit(model, Xs, ys, mask=mask, max_steps=10), gp.fit(model, X, Y, max_steps=10)
    assert_allclose(sharded.history, unsharded.history, rtol=1e-8, atol=1e-8)
    prediction = sharded.posterior.predict_y(Xs)
    assert prediction.mean.sharding.spec == PartitionSpec("rows")
    assert_allclose(
        np.asarray(prediction.variance)[: len(X)], unsharded.posterior.predict_y(X).variance, rtol=1e-7, atol=1e-7
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_exact_model_matches_unsharded(axis_type):
    model = gp.ExactGP(gp.kernels.Matern52([1.0, 2.0]), mean=gp.means.Constant(0.3))
    Xs, ys, mask = gp.shard_rows(X, Y, mesh=make_mesh(axis_type))
    sharded, unsharded = gp.fit(model, Xs, ys, mask=mask, max_steps=5), gp.fit(model, X, Y, max_steps=5)
    assert_allclose(sharded.history, unsharded.history, rtol=1e-8, atol=1e-8)
    means = sharded.posterior.update(Xs, ys + 1, mask=mask).mean(Xs)
    assert_allclose(np.asarray(means)[: len(X)], unsharded.posterior.update(X, Y + 1).mean(X), rtol=1e-7, atol=1e-7)
    assert_allclose(
        np.asarray(model.leave_one_out(Xs, ys, mask=mask).mean)[: len(X)], model.leave_one_out(X, Y).mean, atol=1e-9
    )


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_of_fits_matches_vmap(axis_type):
    mesh, model = make_mesh(axis_type), make_named_model("VFE")
    ys = gp.asarray(Y + np.arange(jax.device_count())[:, None])
    evaluate_batch = jax.vmap(lambda y: gp.fit(model, X, y, max_steps=5).loss)
    spec = PartitionSpec("rows")
    shard_mapped = jax.shard_map(evaluate_batch, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    sharded, expected = jax.device_put(ys, NamedSharding(mesh, spec)), evaluate_batch(ys)
    assert_allclose(jax.jit(shard_mapped)(sharded), expected, rtol=1e-8, atol=1e-8)
    if axis_type == AxisType.Auto:
        assert_allclose(jax.jit(evaluate_batch)(sharded), expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("name", ["VFE", "variational"])
def test_sharded_batch_of_objectives_supports_explicit_axes(name):
    mesh, model, spec = make_mesh(AxisType.Explicit), make_named_model(name), PartitionSpec("rows")
    ys = gp.asarray(Y + np.arange(jax.device_count())[:, None])
    evaluate_batch = jax.vmap(lambda y: jax.value_and_grad(lambda model: model.objective(X, y))(model))
    expected = evaluate_batch(ys)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(ys, NamedSharding(mesh, spec))
        assert_trees_allclose(jax.jit(evaluate_batch)(sharded), expected, atol=1e-9)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_kernel_matrix_matches_unsharded(axis_type):
    kernel, (sharded, _) = gp.kernels.Matern52([1.0, 2.0]), gp.shard_rows(X, mesh=make_mesh(axis_type))
    X_host = np.asarray(sharded)
    assert_allclose(kernel(sharded), kernel(X_host), atol=1e-9)
    assert_allclose(kernel(sharded, Z), kernel(X_host, Z), atol=1e-9)
    assert not kernel(sharded, Z).is_fully_replicated
    assert_allclose(kernel(Z, sharded), kernel(Z, X_host), atol=1e-9)


def test_distributed_example_matches_single_process():
    script = Path(__file__).parents[2] / "examples" / "distributed.py"
    assert (
        "equals"
        in subprocess.run([sys.executable, script], check=True, capture_output=True, text=True, timeout=300).stdout
    )
