"""JAX's precision presets and debugging modes do not change results."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_allclose
from helpers.problems import make_model, make_regression

import jaxgp as gp

X, Y = make_regression(n=60)
MODEL_CLASSES = {"exact": gp.ExactGP, "sparse": gp.SparseGP, "variational": gp.VariationalGP}


def run_workflow(name):
    """Initialize, differentiate, fit and predict, all as direct calls."""
    model = MODEL_CLASSES[name].from_data(X, Y, **({} if name == "exact" else {"num_inducing": 8}))
    result = gp.fit(model, X, Y, max_steps=5)
    posterior, prediction = result.posterior, result.posterior.predict_y(X[:16] + 0.1)
    return (
        jax.value_and_grad(lambda model: model.objective(X, Y))(result.model),
        result.history,
        (prediction, prediction.interval(), prediction.log_prob(Y[:16]), posterior.covariance(X[:4])),
        posterior.sample(0, X[:4], 2),
    )


@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_workflow_is_unchanged_by_precision_preset_and_debugging_modes(name):
    """The settings are combined because each configuration compiles the whole workflow again."""
    expected = run_workflow(name)
    with jax.default_matmul_precision("BF16_BF16_F32"), jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        actual = run_workflow(name)
    assert_trees_allclose(actual, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.platform
@pytest.mark.parametrize("name", ["exact", "VFE", "FITC"])
@pytest.mark.parametrize("preset", ["F32_F32_F32", "tensorfloat32"])
def test_objective_and_gradient_are_unchanged_by_precision_preset(name, preset):
    X, y = make_regression(n=400, d=20)  # Enough columns for distances to use a matrix product.
    model = make_model(name, gp.kernels.RBF(np.full(20, 8.0)), X[:40] + 0.1)
    compute = jax.jit(jax.value_and_grad(lambda model: model.objective(X, y)))
    with jax.default_matmul_precision(preset):
        actual = compute(model)
    assert_trees_allclose(actual, compute(model), rtol=1e-12, atol=1e-12)
