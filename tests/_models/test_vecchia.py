"""The Vecchia objective and its training."""

import dataclasses
import signal

import jax
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose, dense, finite_difference, vecchia
from helpers.problems import make_regression
from jax.sharding import AxisType

import jaxgp as gp
from jaxgp import kernels
from jaxgp._utils import device

X, Y = make_regression(n=50)
Z = X[:4] + 0.3
LENGTHSCALE = np.array([0.7, 2.0])
NOISE = np.linspace(0, 0.2, len(X))
DENSE_KERNEL = dense.make_kernel("Matern32", LENGTHSCALE, 1.3)
KERNEL = kernels.Matern32(LENGTHSCALE, 1.3)


@pytest.mark.parametrize("has_inducing", [False, True])
def test_objective_and_gradients_match_the_dense_formula(has_inducing):
    neighbors = vecchia.find_predecessors(X / LENGTHSCALE, 5)

    def compute_expected(lengthscale, variance, noise_variance, mean, Z, X, y, noise):
        kernel, Z = dense.make_kernel("Matern32", lengthscale, variance), Z if has_inducing else None
        return vecchia.compute_objective(kernel, Z, X, y - mean, noise_variance + noise, neighbors)

    def compute_actual(values):
        lengthscale, variance, noise_variance, mean, Z, X, y, noise = values
        kernel, Z = kernels.Matern32(lengthscale, variance), Z if has_inducing else None
        return gp.objectives.vecchia(kernel, Z, X, y, noise_variance, 5, mean=gp.means.Constant(mean), noise=noise)

    values = [LENGTHSCALE, 1.3, 0.1, 0.4, Z, X, Y, NOISE]
    small_chunks = dataclasses.replace(device.CPU_POLICY, chunk_elements=1200)
    with device.override_policy(small_chunks):
        value, gradients = jax.jit(jax.value_and_grad(compute_actual))(list(map(gp.asarray, values)))
    assert_allclose(value, compute_expected(*values))
    for index, gradient in enumerate(gradients):
        direction = np.random.default_rng(index).normal(size=gradient.shape)

        def move(step, index=index, direction=direction):
            return compute_expected(*values[:index], values[index] + step * direction, *values[index + 1 :])

        assert_allclose(np.vdot(gradient, direction), finite_difference(move), rtol=1e-6, atol=1e-8)


def test_objective_without_neighbors_is_fitc():
    expected = dense.compute_objective("FITC", DENSE_KERNEL, Z, X, Y, 0.1)
    assert_allclose(gp.objectives.vecchia(KERNEL, Z, X, Y, 0.1, 0), expected)


@pytest.mark.parametrize(("inducing", "num_neighbors"), [(None, 49), (Z, 49), (Z + 2, 49), (Z, 80)])
def test_objective_with_all_neighbors_is_exact(inducing, num_neighbors):
    expected = dense.compute_objective("exact", DENSE_KERNEL, None, X, Y, 0.1)
    assert_allclose(gp.objectives.vecchia(KERNEL, inducing, X, Y, 0.1, num_neighbors), expected)


def test_objective_is_exact_for_a_composite_kernel_on_one_sorted_column_with_duplicates():
    x = np.repeat(np.linspace(0, 5, 6), 2)
    kernel = kernels.Periodic(period=2.0) * kernels.Matern12(3.0) + kernels.Linear() + kernels.White(0.2)
    assert_allclose(gp.objectives.vecchia(kernel, x[::5], x, Y[:12], 0.1), gp.objectives.exact(kernel, x, Y[:12], 0.1))


def test_objective_ignores_masked_rows_under_vmap():
    masks = np.stack([np.arange(len(X)) % 3 > 0, np.arange(len(X)) < 4])
    inputs = gp.asarray(np.where(masks[..., None], X, np.nan))
    values = jax.vmap(lambda X, mask: gp.objectives.vecchia(KERNEL, Z, X, Y, 0.1, 5, mask=mask))(inputs, masks)
    for value, mask in zip(values, masks, strict=True):
        neighbors = vecchia.find_predecessors(X[mask] / LENGTHSCALE, 5)
        assert_allclose(value, vecchia.compute_objective(DENSE_KERNEL, Z, X[mask], Y[mask], 0.1, neighbors))


def test_second_derivative_matches_finite_differences():
    neighbors = vecchia.find_predecessors(X / LENGTHSCALE, 5)

    def compute_expected(step):
        return vecchia.compute_objective(DENSE_KERNEL, Z, X, Y, 0.1 + step, neighbors)

    actual = jax.jit(jax.hessian(lambda noise: gp.objectives.vecchia(KERNEL, Z, X, Y, noise, 5)))(gp.asarray(0.1))
    expected = finite_difference(lambda first: finite_difference(lambda second: compute_expected(first + second)))
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs several devices")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_give_the_same_fit_and_predictions(axis_type, model, result):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (axis_type,))
    X_sharded, y_sharded, mask = gp.shard_rows(X, Y, mesh=mesh)
    with jax.set_mesh(mesh):
        sharded = gp.fit(model, X_sharded, y_sharded, mask=mask)
    assert_allclose(sharded.loss, result.loss, rtol=1e-7)
    expected = result.posterior.predict(X).mean
    assert_allclose(np.asarray(sharded.posterior.predict(X_sharded).mean)[: len(X)], expected, atol=1e-5)
    actual = np.asarray(result.model.leave_one_out(X_sharded, y_sharded, mask=mask).mean)[: len(X)]
    assert_allclose(actual, result.model.leave_one_out(X, Y).mean)


@pytest.fixture(scope="module")
def model():
    return gp.VecchiaGP(KERNEL, num_neighbors=5, num_training_rows=30, likelihood=gp.likelihoods.Gaussian(0.1))


@pytest.fixture(scope="module")
def result(model):
    return gp.fit(model, X, Y)


def test_fit_on_a_subset_reports_the_loss_of_all_rows(model, result):
    assert result.status == gp.Status.CONVERGED
    assert len(result.history) == result.steps
    assert_allclose(result.loss, -result.model.objective(X, Y))
    assert result.loss < -model.objective(X, Y) - 5


def test_fit_shares_max_steps_between_stages(model):
    result = gp.fit(model, X, Y, max_steps=6)
    assert (result.status, result.steps, len(result.history)) == (gp.Status.MAX_STEPS, 6, 6)


def test_fit_under_jit_and_vmap_matches_a_direct_fit(model, result):
    batch = jax.jit(jax.vmap(lambda y: gp.fit(model, X, y)))(gp.asarray(np.stack([-Y, Y])))
    assert_allclose(batch.loss, np.full(2, result.loss), rtol=1e-7)
    assert_allclose(batch.history[1, : int(result.steps)], result.history, rtol=1e-6)
    assert np.isnan(batch.history[1, int(result.steps) :]).all()


@pytest.mark.usefixtures("default_sigint_handler")
def test_fit_resumes_from_a_checkpoint_after_an_interrupt(model, result, tmp_path, monkeypatch):
    prepare_stage, stages = gp.VecchiaGP.prepare_stage, []

    def interrupt_second_stage(self, data):
        stages.append(prepare_stage(self, data))
        if len(stages) == 2:
            signal.raise_signal(signal.SIGINT)
        return stages[-1]

    monkeypatch.setattr(gp.VecchiaGP, "prepare_stage", interrupt_second_stage)
    interrupted = gp.fit(model, X, Y, checkpoint=tmp_path / "fit")
    assert (interrupted.status, len(stages)) == (gp.Status.INTERRUPTED, 2)
    assert 0 < interrupted.steps < result.steps
    assert_trees_allclose(gp.fit(model, X, Y, checkpoint=tmp_path / "fit").history, result.history)


def test_fit_with_restarts_is_not_worse(model, result):
    assert gp.fit(model, X, Y, restarts=1).loss <= result.loss


def test_neighbors_follow_the_learned_lengthscales():
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-3, 3, (500, 6))
    targets = np.sin(5 * inputs[:, 0]) + 0.05 * rng.normal(size=500)
    model = gp.VecchiaGP.from_data(inputs[:400], targets[:400], num_neighbors=8, kernel=kernels.Matern52(np.ones(6)))
    posterior = gp.fit(model, inputs[:400], targets[:400]).posterior
    assert gp.metrics.rmse(posterior.predict(inputs[400:]), targets[400:]) < 0.07


@pytest.mark.parametrize("name", ["num_neighbors", "num_prediction_neighbors", "num_training_rows"])
def test_constructor_rejects_a_negative_count(name):
    with pytest.raises(ValueError, match=f"{name} must be .* -1"):
        gp.VecchiaGP(KERNEL, **{name: -1})


def test_training_sample_estimates_the_objective_despite_rare_outliers():
    inputs, targets = make_regression(n=2000)
    targets[::400] += 20
    model = gp.VecchiaGP(KERNEL, num_neighbors=5, num_training_rows=200, likelihood=gp.likelihoods.Gaussian(0.1))
    stage = model.prepare_stage(model.bind_data(inputs, targets)[1])
    estimate = jax.jit(gp.VecchiaGP.compute_stage_objective)(model, stage)
    assert_allclose(estimate, model.objective(inputs, targets), rtol=0.05)
