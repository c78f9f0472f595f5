"""GPs inside larger models."""

import re
from pathlib import Path
from types import SimpleNamespace

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
import scipy.optimize
from helpers import assert_allclose, dense, finite_difference
from helpers.problems import make_model, make_regression
from scipy import stats

import jaxgp as gp

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, X_NEW = RNG.uniform(-1, 1, (150, 1)), RNG.uniform(-1, 1, (256, 1))
Y, Y_NEW = (np.sign(x[:, 0]) + 0.05 * RNG.standard_normal(len(x)) for x in (X, X_NEW))


def test_deep_kernel_outperforms_rbf_on_step_function():
    deep = gp.kernels.Deep(eqx.nn.MLP(1, 2, 16, 1, jnp.tanh, key=KEY), gp.kernels.RBF())
    fits = [
        gp.fit(gp.SparseGP.from_data(X, Y, num_inducing=15, kernel=k), X, Y, max_steps=300)
        for k in (deep, gp.kernels.RBF)
    ]
    assert fits[0].loss < fits[1].loss - 100
    # Exclude the interval between the training inputs adjacent to the discontinuity, whose location is unidentified.
    identified = np.digitize(X_NEW[:, 0], [X[X < 0].max(), X[X > 0].min()]) != 1
    deep_error, rbf_error = (np.abs(np.asarray(fit.posterior.mean(X_NEW)) - Y_NEW)[identified].mean() for fit in fits)
    assert deep_error < 0.7 * rbf_error


def test_objective_gradient_reaches_closed_over_arrays():
    def objective(weight):
        kernel = gp.kernels.Deep(lambda x: weight * x, gp.kernels.RBF())
        return gp.objectives.vfe(kernel, X[:5], X, Y, 0.1, mean=lambda x: weight * x[0], chunk_size=64)

    def compute_dense_objective(t):
        return dense.compute_objective(
            "VFE", dense.make_kernel("RBF", 1 / (2 + t)), X[:5], X, Y - (2 + t) * X[:, 0], 0.1
        )

    assert_allclose(
        jax.grad(objective)(gp.asarray(2.0)), finite_difference(compute_dense_objective), rtol=1e-6, atol=1e-6
    )


def test_deep_kernel_accepts_convolutional_feature_map():
    layer = eqx.nn.Conv1d(1, 1, 2, use_bias=False, key=KEY)
    kernel = gp.kernels.Deep(eqx.nn.Sequential([eqx.nn.Lambda(lambda x: x[None]), layer]), gp.kernels.RBF())
    X, (left, right) = make_regression(n=5, d=4)[0], np.asarray(layer.weight, float).ravel()
    features = left * X[:, :-1] + right * X[:, 1:]
    assert_allclose(kernel(X), dense.make_kernel()(features, features), atol=1e-9)


class Regressor(eqx.Module):
    network: eqx.nn.MLP
    head: gp.SparseGP


def test_custom_module_trains_in_optax_loop():
    head = gp.freeze(gp.SparseGP(gp.kernels.RBF(0.5), np.linspace(-1, 1, 8)), lambda m: m.kernel.lengthscale)
    initial = Regressor(eqx.nn.MLP(1, 1, 8, 1, key=KEY), head)
    trainable, fixed = gp.partition(initial)
    optimizer = optax.adamw(0.03, weight_decay=0.01)

    def compute_loss(trainable):
        model = eqx.combine(trainable, fixed)
        return -model.head.objective(jax.vmap(model.network)(jnp.float32(X)), jnp.float32(Y))

    def step(carry, _):
        value, gradient = jax.value_and_grad(compute_loss)(carry[0])
        updates, state = optimizer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (trained, _), losses = jax.lax.scan(step, (trainable, optimizer.init(trainable)), length=100)
    model = eqx.combine(trained, fixed)
    assert losses[-1] < losses[0] - 100
    assert np.abs(model.network.layers[0].weight - initial.network.layers[0].weight).max() > 0.1
    chex.assert_trees_all_equal(model.head.kernel.lengthscale, head.kernel.lengthscale)


def test_fit_finds_map_estimate_with_numpyro_prior():
    X, y = make_regression(n=30, d=1)
    model = gp.freeze(make_model("exact", gp.kernels.RBF(), None), lambda m: (m.kernel.variance, m.likelihood))
    fitted = gp.fit(gp.with_prior(model, lambda m: m.kernel.lengthscale, dist.Gamma(20.0, 40.0)), X, y).model

    def compute_loss(lengthscale):
        return -dense.compute_objective(
            "exact", dense.make_kernel("RBF", lengthscale), None, X, y, 0.1
        ) - stats.gamma.logpdf(lengthscale, 20, scale=1 / 40)

    assert_allclose(
        fitted.kernel.lengthscale.value,
        scipy.optimize.minimize_scalar(compute_loss, bounds=(0.1, 3)).x,
        rtol=1e-4,
        atol=1e-4,
    )


def test_nuts_recovers_lengthscale():
    x = np.linspace(0, 12, 150)[:, None]
    covariance = dense.make_kernel("RBF", 0.8)(x, x) + 0.01 * np.eye(150)
    y = np.linalg.cholesky(covariance) @ np.random.default_rng(0).standard_normal(150)

    def model():
        kernel = gp.kernels.RBF(numpyro.sample("lengthscale", dist.LogNormal(0.5, 1.0)))
        numpyro.factor("gp", gp.objectives.vfe(kernel, np.linspace(0, 12, 25), x, y, 0.01))

    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=100, num_samples=150, progress_bar=False)
    mcmc.run(KEY)
    samples = np.asarray(mcmc.get_samples()["lengthscale"])
    assert abs(samples.mean() - 0.8) < 3 * samples.std() < 0.25


@pytest.fixture(scope="module")
def manual():
    """The variables of the manual's deep GP and GPLVM."""
    page, namespace = (Path(__file__).parents[2] / "docs" / "embedding.md").read_text(encoding="utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)[:2]), namespace)
    return SimpleNamespace(**namespace)


def test_deep_gp_outperforms_single_layer_on_step_function(manual):
    posterior, hidden = manual.head.posterior(), manual.hidden
    log_probs = np.stack([posterior.predict_y(hidden.sample(seed, X_NEW)).log_prob(Y_NEW) for seed in range(50)])
    model = gp.SparseGP.from_data(manual.X, manual.y, num_inducing=15, kernel=gp.kernels.RBF)
    single_layer = gp.fit(model, manual.X, manual.y, max_steps=300).posterior
    assert -np.log(np.exp(log_probs).mean(0)).mean() < gp.metrics.nlpd(single_layer.predict_y(X_NEW), Y_NEW) - 0.3


def test_gplvm_recovers_latent_coordinate_and_noise(manual):
    inputs = np.column_stack([manual.angle, manual.latent_inputs, manual.principal_component])
    gplvm_correlation, initial_correlation = np.abs(np.corrcoef(inputs.T)[0, 1:])
    assert gplvm_correlation > 0.99 > initial_correlation
    assert_allclose(manual.noise.value**0.5, 0.05, rtol=0.25)
