"""The uncollapsed ELBO, its derivatives and its natural gradient."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from helpers import assert_allclose, dense, finite_difference
from helpers.problems import make_regression
from helpers.variational import SPARSE_MODEL, X, Y
from scipy import stats

import jaxgp as gp
from jaxgp import likelihoods

NOISE = np.linspace(0, 0.3, 10)


def randomize_q(model):
    rng = np.random.default_rng(0)
    covariance_factor = np.tril(0.3 * rng.standard_normal(model.q.covariance_factor.shape)) + np.eye(
        model.q.covariance_factor.shape[-1]
    )
    mean = rng.standard_normal(model.q.mean.shape)
    return eqx.tree_at(
        lambda m: (m.q.mean, m.q.covariance_factor), model, (gp.asarray(mean), gp.asarray(covariance_factor))
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


MODEL = randomize_q(gp.VariationalGP.from_sparse(SPARSE_MODEL, X, Y))


def test_elbo_matches_dense_formula():
    kernel, Z = dense.make_kernel("RBF", 1.3), X[:6] + 0.2
    A = np.linalg.solve(np.linalg.cholesky(kernel(Z, Z) + 1e-4 * np.eye(6)), kernel(Z, X))
    mean, covariance_factor = np.asarray(MODEL.q.mean[0]), np.asarray(MODEL.q.covariance_factor[0])
    S = covariance_factor.T @ covariance_factor
    variance = 1 + np.diag(A.T @ (S - np.eye(6)) @ A)
    expected_log_likelihood = stats.norm.logpdf(Y, 0.5 + mean @ A, np.sqrt(0.1 + NOISE)) - variance / (
        2 * (0.1 + NOISE)
    )
    kl_divergence = 0.5 * (np.trace(S) + mean @ mean - 6 - np.linalg.slogdet(S)[1])
    assert_allclose(MODEL.objective(X, Y, noise=NOISE), expected_log_likelihood.sum() - kl_divergence)


def make_line_objective(model, data, rng):
    """Return the objective as a function of the step along a random direction in the parameters and the data."""
    trainable, fixed = gp.partition((model, data))
    direction = jax.tree.map(lambda leaf: gp.asarray(0.1 * rng.standard_normal(leaf.shape)), trainable)

    @jax.jit
    def evaluate_on_line(t):
        model, data = eqx.combine(jax.tree.map(lambda x, v: x + t * v, trainable, direction), fixed)
        return model.objective(**data, num_data=100)

    return evaluate_on_line


@pytest.mark.parametrize(
    ("kernel", "likelihood", "num_inducing", "row_count"),
    [
        (gp.kernels.Matern52(), likelihoods.Gaussian(0.3), 6, 9000),  # Several chunks.
        (gp.kernels.Matern32(0.5), likelihoods.StudentT(), 260, 30),  # Blocked products.
        (gp.kernels.RBF(), likelihoods.Categorical(3), 6, 30),
        ((gp.kernels.RBF(), gp.kernels.Matern32()), likelihoods.Heteroscedastic(), 6, 30),
    ],
)
def test_elbo_gradient_matches_finite_difference(kernel, likelihood, num_inducing, row_count, rng):
    X, y = make_regression(n=row_count)
    mask = np.arange(row_count) % 7 > 0
    data = {"X": gp.asarray(np.where(mask[:, None], X, np.nan)), "y": gp.asarray(y), "mask": mask}
    if isinstance(likelihood, likelihoods.Categorical):
        data["y"] = np.arange(row_count) % 3
    if isinstance(likelihood, likelihoods.Gaussian):
        data["noise"] = gp.asarray(rng.uniform(0.1, 0.3, row_count))
    model = gp.VariationalGP(
        kernel, rng.uniform(-3, 3, (num_inducing, 2)), likelihood=likelihood, mean=gp.means.Constant(0.5)
    )
    evaluate_on_line = make_line_objective(randomize_q(model), data, rng)
    assert_allclose(
        jax.grad(evaluate_on_line)(gp.asarray(0.0)),
        finite_difference(lambda t: float(evaluate_on_line(gp.asarray(t)))),
        rtol=1e-7,
        atol=1e-7,
    )


def test_elbo_supports_forward_mode_and_second_order(rng):
    evaluate_on_line = make_line_objective(MODEL, {"X": gp.asarray(X), "y": gp.asarray(Y)}, rng)

    def compute_first_derivative(t):
        return finite_difference(lambda s: float(evaluate_on_line(gp.asarray(t + s))))

    derivatives = (
        jax.jacfwd(evaluate_on_line),
        jax.jacfwd(jax.grad(evaluate_on_line)),
        jax.grad(jax.grad(evaluate_on_line)),
    )
    forward, *second_derivatives = jax.jit(lambda t: [derivative(t) for derivative in derivatives])(gp.asarray(0.0))
    assert_allclose(forward, compute_first_derivative(0), rtol=1e-7, atol=1e-7)
    assert_allclose(second_derivatives, [finite_difference(compute_first_derivative)] * 2, rtol=1e-5, atol=1e-5)


def test_elbo_gradient_reaches_likelihood_closure():
    @jax.jit
    def objective(scale):
        class Scaled(likelihoods.Likelihood):
            def log_prob(self, f, y):
                return -((y - scale * f) ** 2)

        return eqx.tree_at(lambda m: m.likelihood, MODEL, Scaled()).objective(X, Y)

    assert_allclose(
        jax.grad(objective)(gp.asarray(0.5)),
        finite_difference(lambda t: float(objective(gp.asarray(0.5 + t)))),
        rtol=1e-7,
        atol=1e-7,
    )


def test_natural_gradient_unit_step_reaches_collapsed_bound():
    optimizer, (trainable, fixed) = gp.natural_gradient(1.0), gp.partition(MODEL)
    gradient = jax.grad(lambda parameters: -eqx.combine(parameters, fixed).objective(X, Y, noise=NOISE))(trainable)
    updates, _ = optimizer.update(gradient, optimizer.init(trainable), trainable)
    stepped = eqx.combine(optax.apply_updates(trainable, updates), fixed)
    assert_allclose(stepped.objective(X, Y, noise=NOISE), SPARSE_MODEL.objective(X, Y, noise=NOISE), rtol=1e-11)


def test_elbo_minibatch_estimate_is_unbiased():
    batches = [slice(0, 4), slice(4, 8), slice(8, 10)]
    estimates = [float(MODEL.objective(X[batch], Y[batch], num_data=10)) for batch in batches]
    assert_allclose(np.average(estimates, weights=[4, 4, 2]), MODEL.objective(X, Y), atol=1e-9)


def test_elbo_gradient_accepts_likelihood_not_differentiable_in_targets():
    class Repeated(likelihoods.Likelihood):
        def log_prob(self, f, y):
            return y * f - jax.lax.fori_loop(0, y.astype(np.int32), lambda _, total: total + y, 0 * y)

    def objective(mean):
        model = gp.VariationalGP(gp.kernels.RBF(), X, likelihood=Repeated(), mean=gp.means.Constant(mean))
        return model.objective(X, np.arange(10))

    assert_allclose(jax.grad(objective)(gp.asarray(0.5)), 45, atol=1e-9)
