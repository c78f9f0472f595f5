"""Batches of fits and objectives under `vmap`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression

import jaxgp as gp

DATA = [make_regression(n=50, d=1, seed=seed) for seed in range(4)]
XS, YS = (gp.asarray(np.stack(arrays)) for arrays in zip(*DATA, strict=True))
X_NEW = np.linspace(-2, 2, 16)


def fit_and_predict(X, y, mask=None, key=0):
    model = gp.SparseGP.from_data(X, y, num_inducing=6, mask=mask, key=key)
    model = gp.with_prior(model, lambda m: m.kernel.lengthscale, gp.priors.LogNormal(0, 0.3))
    result = gp.fit(model, X, y, mask=mask, max_steps=200)
    return result, result.posterior.predict_y(X_NEW)


def test_vmap_fit_matches_loop_on_ragged_data_and_isolates_nan():
    masks = np.arange(50) < np.array([[50], [20], [35], [50]])
    Xs = gp.asarray(np.where(masks[..., None], XS, np.nan) * np.array([1, 1, 1, np.nan])[:, None, None])
    results, predictions = jax.jit(jax.vmap(fit_and_predict))(Xs, YS, masks, jnp.arange(4))
    assert results.status.tolist() == [gp.Status.CONVERGED] * 3 + [gp.Status.FAILED]
    assert "3 converged, 1 failed" in results.message
    for index in range(3):
        result, prediction = fit_and_predict(np.asarray(Xs[index]), YS[index], masks[index], index)
        assert_allclose(results.loss[index], result.loss, rtol=1e-6, atol=1e-6)
        assert_allclose(results.history[index, :10], result.history[:10], rtol=1e-6, atol=1e-6)
        assert_allclose(predictions.mean[index], prediction.mean, rtol=1e-4, atol=1e-4)
        assert np.isnan(results.history[index, results.steps[index] :]).all()
        unmasked_data = DATA[index][0][masks[index]], DATA[index][1][masks[index]]
        assert_allclose(result.loss, -result.model.objective(*unmasked_data) - gp.log_prior(result.model), atol=1e-9)


def test_vmap_fit_maps_initial_values_and_learning_rates():
    def fit_history(lengthscale, learning_rate):
        model = gp.SparseGP(gp.kernels.RBF(lengthscale), X_NEW[::3])
        return gp.fit(model, *DATA[0], optimizer=optax.adam(learning_rate), max_steps=15).history

    lengthscales, learning_rates = gp.asarray([0.5, 2.0]), gp.asarray([0.01, 0.1])
    assert_allclose(
        jax.vmap(fit_history)(lengthscales, learning_rates)[1],
        fit_history(lengthscales[1], learning_rates[1]),
        rtol=1e-6,
        atol=1e-6,
    )
    assert_allclose(
        jax.vmap(fit_history, (None, 0))(lengthscales[0], learning_rates)[1],
        fit_history(lengthscales[0], learning_rates[1]),
        rtol=1e-6,
        atol=1e-6,
    )


def test_vmap_variational_fit_matches_single_fit():
    def fit_history(X, y):
        model = gp.VariationalGP(gp.kernels.RBF(), X_NEW[::3], likelihood=gp.likelihoods.Bernoulli())
        return gp.fit(model, X, y > 0, max_steps=10).history

    assert_allclose(jax.vmap(fit_history)(XS, YS)[1], fit_history(XS[1], YS[1]), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("num_inducing", [9, 1600])
def test_vmap_emits_no_batched_lapack_call(num_inducing, on_cpu):
    """Two concurrent batched LAPACK calls deadlock on two cores."""

    def condition(lengthscale):
        return gp.SparseGP(gp.kernels.RBF(lengthscale), np.arange(num_inducing)).condition(*DATA[0])

    hlo_text = jax.jit(jax.vmap(jax.vmap(condition))).lower(gp.asarray(np.ones((2, 3)))).as_text()
    operands = re.findall(r"custom_call @lapack.* : \(tensor<(\w+)>", hlo_text)
    assert operands and all(operand.count("x") == 2 for operand in operands)


def test_restarts_match_between_jit_and_eager():
    model = gp.SparseGP(gp.kernels.RBF(30.0), X_NEW[::3])

    def fit_loss(y):
        return gp.fit(model, DATA[0][0], y, restarts=3, max_steps=3).loss

    assert_allclose(jax.jit(fit_loss)(YS[0]), fit_loss(YS[0]), atol=1e-9)
    assert fit_loss(YS[0]) < gp.fit(model, *DATA[0], max_steps=3).loss


def test_vmap_gradient_bounds_memory_of_large_batch(on_cpu):
    model = gp.SparseGP(gp.kernels.RBF(), np.linspace(0, 1, 64))
    batch_size, row_count = 512, 2048
    gradients = jax.jit(jax.vmap(jax.grad(gp.SparseGP.objective), (None, 0, 0)))
    compiled = gradients.lower(model, jnp.zeros((batch_size, row_count)), jnp.zeros((batch_size, row_count))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * batch_size * row_count * 64 / 4


def test_vmap_matches_loop_with_uneven_chunks():
    X, y = make_regression(n=2000, d=1)
    Z, scales = np.linspace(-3, 3, 20), np.linspace(0.3, 1, 7)
    objective = jax.jit(jax.value_and_grad(lambda scale: gp.objectives.vfe(gp.kernels.RBF(scale), Z, X, y, 0.1)))
    assert_allclose(
        jax.vmap(objective)(gp.asarray(scales)),
        np.transpose([objective(gp.asarray(scale)) for scale in scales]),
        rtol=1e-7,
        atol=1e-7,
    )
