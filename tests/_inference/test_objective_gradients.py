"""Exact and collapsed objectives and their derivatives, against dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, dense, finite_difference
from helpers.problems import APPROXIMATIONS, make_model, make_regression

import jaxgp as gp

X, Y = make_regression(n=45)
RNG = np.random.default_rng(1)
PARAMETERS = {
    "lengthscale": np.array([1.1, 0.8]),
    "variance": np.array(1.3),
    "noise_variance": np.array(0.1),
    "mean": np.array(0.4),
    "Z": RNG.uniform(-3, 3, (9, 2)),
    "X": X,
    "y": Y,
    "noise": RNG.uniform(0.01, 0.2, len(X)),
}
DIRECTION = {name: RNG.standard_normal(value.shape) for name, value in PARAMETERS.items()}
MASK = RNG.uniform(size=len(X)) < 0.8


def compute_objective(name, parameters, *, known_noise, kernel="RBF", mask=None):
    kernel_fn = getattr(gp.kernels, kernel)(parameters["lengthscale"], parameters["variance"])
    model = make_model(
        name,
        kernel_fn,
        parameters["Z"],
        parameters["noise_variance"],
        gp.means.Constant(parameters["mean"]),
        chunk_size=16,
    )
    return model.objective(
        parameters["X"], parameters["y"], noise=parameters["noise"] if known_noise else None, mask=mask
    )


def compute_dense_objective(name, parameters, *, known_noise, kernel="RBF", mask=slice(None)):
    noise = parameters["noise_variance"] + known_noise * parameters["noise"][mask]
    kernel_fn = dense.make_kernel(kernel, parameters["lengthscale"], parameters["variance"])
    return dense.compute_objective(
        name, kernel_fn, parameters["Z"], parameters["X"][mask], parameters["y"][mask] - parameters["mean"], noise
    )


def perturb_parameters(t, names=PARAMETERS):
    return {name: value + t * DIRECTION[name] * (name in names) for name, value in PARAMETERS.items()}


def to_jax_arrays(tree):
    return jax.tree.map(gp.asarray, tree)


def assert_value_and_gradient_match_dense(name, parameters=PARAMETERS, **options):
    value, gradient = jax.jit(jax.value_and_grad(lambda parameters: compute_objective(name, parameters, **options)))(
        to_jax_arrays(parameters)
    )
    assert_allclose(value, compute_dense_objective(name, PARAMETERS, **options))
    for leaf in PARAMETERS:
        expected = finite_difference(
            lambda t, leaf=leaf: compute_dense_objective(name, perturb_parameters(t, [leaf]), **options)
        )
        assert_allclose(np.sum(np.asarray(gradient[leaf]) * DIRECTION[leaf]), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", [*APPROXIMATIONS, "exact"])
def test_objective_and_gradient_match_dense(name, x64_mode):
    assert_value_and_gradient_match_dense(name, known_noise=False)


@pytest.mark.parametrize("name", ["DTC", "VFE", "FITC", "TightVFE", "PowerEP", "exact"])
def test_objective_supports_known_noise_and_masked_nan(name):
    with_nan = {key: np.where(MASK, PARAMETERS[key].T, np.nan).T for key in ("X", "y", "noise")}
    assert_value_and_gradient_match_dense(name, PARAMETERS | with_nan, known_noise=True, mask=MASK)


@pytest.mark.parametrize("kernel", ["Matern12", "Matern32", "Matern52"])
def test_objective_supports_matern_kernels_with_mask(kernel):
    assert_value_and_gradient_match_dense("VFE", known_noise=False, kernel=kernel, mask=MASK)


@pytest.mark.parametrize("name", ["VFE", "FITC", "exact"])
def test_objective_supports_forward_mode_and_second_order(name):
    parameters, direction = to_jax_arrays(PARAMETERS), to_jax_arrays(DIRECTION)

    def evaluate_on_line(t):
        return compute_objective(
            name, jax.tree.map(lambda x, v: x + t * v, parameters, direction), known_noise=False, kernel="Matern52"
        )

    def compute_first_derivative(t):
        return finite_difference(
            lambda s: compute_dense_objective(name, perturb_parameters(t + s), known_noise=False, kernel="Matern52"),
            5e-4,
        )

    derivatives = (
        jax.jacfwd(evaluate_on_line),
        jax.jacfwd(jax.grad(evaluate_on_line)),
        jax.grad(jax.grad(evaluate_on_line)),
    )
    forward, *second_derivatives = jax.jit(lambda t: [derivative(t) for derivative in derivatives])(gp.asarray(0.0))
    assert_allclose(forward, compute_first_derivative(0), rtol=1e-6, atol=1e-6)
    assert_allclose(second_derivatives, [finite_difference(compute_first_derivative, 5e-4)] * 2, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("num_inducing", "num_features"), [(70, 6), (530, 9)])
def test_objective_matches_dense_with_many_inducing_points_and_features(num_inducing, num_features):
    """These sizes select the blocked factorization and products, and the matrix form of distances."""
    X, y = make_regression(n=480, d=num_features)
    Z, direction = np.random.default_rng(2).uniform(-3, 3, (2, num_inducing, num_features))
    for name in ("VFE", "FITC"):
        model = make_model(name, gp.kernels.RBF(3.0), Z)
        value, gradient = jax.value_and_grad(lambda model: model.objective(X, y))(model)

        def compute_expected(t, name=name):
            return dense.compute_objective(name, dense.make_kernel("RBF", 3.0), Z + t * direction, X, y, 0.1)

        assert_allclose(value, compute_expected(0))
        grad_Z = np.asarray(gradient.inducing.raw) / np.asarray(model.inducing.scale)
        assert_allclose((grad_Z * direction).sum(), finite_difference(compute_expected), rtol=1e-6, atol=1e-6)


def test_objective_and_prediction_memory_is_below_n_times_m(on_cpu):
    n, m = 100_000, 200
    model = make_model("FITC", gp.kernels.RBF(), np.linspace(0, 1, m))

    def differentiate_and_predict(model, X, y, X_new):
        gradients = jax.grad(lambda model, X: model.objective(X, y), (0, 1))(model, X)
        return gradients, model.condition(X, y).predict_y(X_new)

    arguments = model, jnp.zeros((n, 1)), jnp.zeros(n), jnp.zeros((1_000_000, 1))
    assert (
        jax.jit(differentiate_and_predict).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        < 8 * n * m / 2
    )


def test_overlapping_chunks_count_each_row_once():
    X, y = make_regression(n=40)
    mask = np.arange(40) % 9 != 7

    @jax.jit
    def compute_outputs(model, X):
        objective_gradient = jax.grad(lambda X: model.objective(X, y, mask=mask))
        posterior_gradient = jax.grad(lambda X: model.condition(X, y, mask=mask).mean(X[:2]).sum())
        return objective_gradient(X), posterior_gradient(X), model.leave_one_out(X, y).mean

    unchunked, chunked = (gp.SparseGP(gp.kernels.RBF(), X[:5] + 0.1, chunk_size=size) for size in (None, 7))
    for actual, expected in zip(
        compute_outputs(chunked, gp.asarray(X)), compute_outputs(unchunked, gp.asarray(X)), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-9)
