"""The accelerator policy matches the CPU policy, lowers for CUDA, and has little data-dependent control flow."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose
from helpers.problems import APPROXIMATIONS, make_model, make_regression
from helpers.programs import count_dynamic_control_flow, iterate_equations
from jax.interpreters.partial_eval import dce_jaxpr

import jaxgp as gp
from jaxgp._linalg import get_row_blocks
from jaxgp._utils.device import (
    ACCELERATOR_POLICY,
    CPU_POLICY,
    get_chunk_size,
    get_policy,
    get_vmap_chunk_size,
    override_policy,
)

pytestmark = pytest.mark.platform

POLICIES = (CPU_POLICY, ACCELERATOR_POLICY)
NUM_INDUCING, NUM_FEATURES, ROW_COUNT, LARGE_ROW_COUNT, STEP_COUNT = 260, 6, 2100, 8200, 4
LARGE_X, LARGE_Y = make_regression(LARGE_ROW_COUNT, NUM_FEATURES)
X, Y = gp.asarray(LARGE_X[:ROW_COUNT]), gp.asarray(LARGE_Y[:ROW_COUNT])
Z = LARGE_X[-NUM_INDUCING:] + 0.1
KERNEL = gp.kernels.Matern52(np.linspace(2, 3, NUM_FEATURES))
SPARSE_MODEL = make_model("VFE", KERNEL, Z)
VARIATIONAL_MODEL = gp.VariationalGP(KERNEL, Z)


def compute_value_and_gradient(model, X, y):
    return jax.value_and_grad(lambda model: model.objective(X, y))(model)


def compute_variational_value_and_gradient(model, X, y):
    # At its initial value, q is the prior, and most of the gradient is zero.
    return compute_value_and_gradient(gp.VariationalGP.from_sparse(model, X, y), X, y)


def run_fit(model, X, y, **options):
    result = gp.fit(model, X, y, max_steps=STEP_COUNT, **options)
    return result.history, result.model.kernel, result.posterior.predict_y(X[:20])


def run_minibatch_fit(model, X, y):
    return run_fit(model, X, y, batch_size=256)


def run_vmapped_fits(model, X, y):
    return jax.vmap(lambda y: run_fit(model, X, y))(jnp.stack([y, 2 * y + 1]))


def compute_predictions(model, X, y):
    posterior, key = model.condition(X, y), jax.random.key(0)
    joint_inputs = X[:40] + 0.05
    return (
        posterior.predict_y(X + 0.05),
        posterior.covariance(joint_inputs),
        posterior.sample(key, joint_inputs, 2),
        posterior.sample_functions(key, 16)(joint_inputs),
    )


PROGRAMS = {
    **{name: (compute_value_and_gradient, make_model(name, KERNEL, Z), X, Y) for name in APPROXIMATIONS},
    "VFE with a large chunk": (compute_value_and_gradient, SPARSE_MODEL, gp.asarray(LARGE_X), gp.asarray(LARGE_Y)),
    "exact": (compute_value_and_gradient, make_model("exact", KERNEL, Z), X[:600], Y[:600]),
    "variational": (compute_variational_value_and_gradient, make_model("FITC", KERNEL, Z), X, Y),
    "fit": (run_fit, SPARSE_MODEL, X, Y),
    "minibatch fit": (run_minibatch_fit, VARIATIONAL_MODEL, X, Y),
    "vmapped fits": (run_vmapped_fits, SPARSE_MODEL, X, Y),
    "predictions": (compute_predictions, SPARSE_MODEL, X, Y),
}


def lower_for_cuda(function, *arguments):
    """Return the StableHLO text. `jax.export` raises an error for a program with a host callback."""
    leaves, structure = jax.tree.flatten(arguments)
    flat_function = jax.jit(lambda *leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    return jax.export.export(flat_function, platforms=["cuda"])(*leaves).mlir_module()


def find_linear_algebra(module_text, dtype):
    """Return the products, factorizations and solves that have an operand or a result of `dtype`."""
    operation = r"stablehlo\.(?:dot|convolution|cholesky|triangular_solve|custom_call @cu(?:solver|blas))"
    return re.findall(rf"{operation}.*[<x]{dtype}>", module_text)


def test_policies_differ_at_the_tested_sizes():
    def get_decisions(policy):
        with override_policy(policy):
            chunk_elements = NUM_INDUCING * min(get_chunk_size(NUM_INDUCING), ROW_COUNT)
            return [
                get_chunk_size(NUM_INDUCING) >= LARGE_ROW_COUNT,
                get_chunk_size(NUM_INDUCING) >= ROW_COUNT,
                get_vmap_chunk_size(chunk_elements) >= 2,
                len(get_row_blocks(NUM_INDUCING)) == 1,
                get_policy().max_blocked_cholesky_size < NUM_INDUCING,
                chunk_elements <= get_policy().max_branchless_elements,
            ]

    assert not any(get_decisions(CPU_POLICY))
    assert all(get_decisions(ACCELERATOR_POLICY))
    assert ACCELERATOR_POLICY.max_branchless_elements < NUM_INDUCING * LARGE_ROW_COUNT


def test_override_policy_retraces_compiled_functions():
    read_chunk_size = jax.jit(lambda: get_policy().max_chunk_size)
    for policy in POLICIES:
        with override_policy(policy):
            assert read_chunk_size() == policy.max_chunk_size


@pytest.mark.parametrize("name", PROGRAMS)
def test_accelerator_policy_matches_cpu_policy(name):
    function, *arguments = PROGRAMS[name]
    results = []
    for policy in POLICIES:
        with override_policy(policy):
            results.append(jax.jit(function)(*arguments))
    assert_trees_allclose(*results, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_lowers_for_cuda_without_callbacks_or_float32_products(name):
    with override_policy(ACCELERATOR_POLICY):
        module_text = lower_for_cuda(*PROGRAMS[name])
    assert find_linear_algebra(module_text, "f64")
    assert not find_linear_algebra(module_text, "f32")
    assert "lapack_" not in module_text


def test_cuda_lowering_rejects_host_callback():
    # Without a CUDA backend, JAX fails when it creates the callback, and with one, when it serializes it.
    with pytest.raises((ValueError, NotImplementedError), match="lowering platform cuda|callback"):
        lower_for_cuda(lambda x: jax.pure_callback(np.sin, x, x), jnp.ones(3))


@pytest.mark.parametrize(
    "operation",
    [lambda A: A @ A, jnp.linalg.cholesky, lambda A: jax.lax.linalg.triangular_solve(A, A)],
    ids=["product", "Cholesky", "solve"],
)
def test_cuda_lowering_shows_float32_linear_algebra(operation):
    assert find_linear_algebra(lower_for_cuda(operation, jnp.eye(3, dtype=jnp.float32)), "f32")


def test_control_flow_count_includes_only_data_dependent_operations():
    def apply_control_flow(x):
        x = jax.lax.while_loop(lambda x: x < 9, lambda x: jax.lax.cond(x > 0, jnp.exp, jnp.cos, x), x)
        x = jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.cond(x > 0, jnp.sin, jnp.cos, x), x)
        return jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    assert count_dynamic_control_flow(jax.make_jaxpr(jax.jit(apply_control_flow))(1.0)) == (1, 2)


@pytest.mark.parametrize(
    ("batch_size", "row_count", "num_features", "expected"),
    [
        (None, ROW_COUNT, 16, (1, 0)),
        (None, ROW_COUNT, 17, (1, 7)),
        (None, LARGE_ROW_COUNT, 16, (1, 1)),
        (None, LARGE_ROW_COUNT, 17, (1, 8)),
        (256, ROW_COUNT, 16, (2, 0)),
        (256, ROW_COUNT, 17, (2, 6)),
    ],
)
def test_step_has_documented_loop_and_conditional_counts(batch_size, row_count, num_features, expected):
    """These are the counts in docs/scaling.md. That of conditionals is the maximum over JAX versions."""
    X, y = make_regression(row_count, num_features)
    model_class = gp.SparseGP if batch_size is None else gp.VariationalGP
    model = model_class(gp.kernels.Matern52(np.ones(num_features)), X[:NUM_INDUCING])
    with override_policy(ACCELERATOR_POLICY):
        program = jax.make_jaxpr(lambda model: gp.fit(model, X, y, batch_size=batch_size).loss)(model)
    (segment,) = (equation for equation in iterate_equations(program) if equation.params.get("name") == "run_steps")
    (loop,) = (equation for equation in segment.params["jaxpr"].eqns if equation.primitive.name == "while")
    step = loop.params["body_jaxpr"].jaxpr
    live_step, _ = dce_jaxpr(step, [True] * len(step.outvars))  # The compiler also removes dead code.
    loop_count, conditional_count = count_dynamic_control_flow(live_step)
    assert loop_count == expected[0]
    assert conditional_count <= expected[1]


def test_readme_examples_recover_function_under_accelerator_policy():
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", readme, re.S):
        with override_policy(ACCELERATOR_POLICY):
            exec(block, namespace)
            result, X_new = namespace["result"], namespace["X_new"]
            prediction = result.posterior.predict_y(X_new)
        assert result.status == gp.Status.CONVERGED
        assert gp.metrics.rmse(prediction, 1000 + 50 * np.sin(X_new[:, 0] / 100)) < 1
        assert_allclose(np.median(prediction.std), 5, rtol=0.05)
