"""Joint samples and pathwise function samples."""

import equinox as eqx
import jax
import numpy as np
import pytest
from helpers import assert_allclose, finite_difference
from helpers.posteriors import (
    KERNEL,
    KEY,
    MASK,
    NOISE,
    X_NEW,
    X,
    Y,
    Z,
    make_model_with_trend,
)
from helpers.problems import make_model
from scipy import linalg

import jaxgp as gp
from jaxgp._posterior.pathwise import stack_samples, stack_targets
from jaxgp._transforms.members import map_members, take_member
from jaxgp.kernels import (
    RBF,
    Coregion,
    Cosine,
    Deep,
    Linear,
    Matern12,
    Periodic,
    Polynomial,
    RationalQuadratic,
    SpectralMixture,
)


def assert_sample_moments_match(samples, mean, covariance):
    """Assert that the sample mean and covariance are within 4.5 estimated standard errors."""
    errors = np.asarray(samples) - np.asarray(mean)
    products = errors[:, :, None] * errors[:, None] - np.asarray(covariance)
    for terms in (errors, products):
        assert np.all(np.abs(terms.mean(0)) < 4.5 * terms.std(0) / len(terms) ** 0.5)


def draw_joint_samples(posterior, samples_per_call, **options):
    """Draw 20,000 joint samples, `samples_per_call` for each key."""
    keys = jax.random.split(KEY, 20_000 // samples_per_call)
    samples = np.asarray(jax.vmap(lambda key: posterior.sample(key, X_NEW, samples_per_call, **options))(keys))
    return samples.reshape(20_000, *samples.shape[2:])


@pytest.mark.parametrize(("name", "samples_per_call"), [("FITC", 20_000), ("FITC", 2), ("SoR", 2), ("exact", 2)])
@pytest.mark.parametrize("options", [{}, {"observed": True, "noise": NOISE[:6]}], ids=["latent", "observed"])
def test_sample_matches_posterior_moments(name, samples_per_call, options):
    posterior = make_model_with_trend(name).condition(X, Y)
    samples = draw_joint_samples(posterior, samples_per_call, **options)
    assert_sample_moments_match(samples, posterior.mean(X_NEW), posterior.covariance(X_NEW, **options))


def test_sample_accepts_zero_rows():
    assert make_model_with_trend("VFE").condition(X, Y).sample(KEY, X_NEW[:0], 3).shape == (3, 0)


@pytest.mark.parametrize("kernel", [KERNEL, (KERNEL, RBF(0.5))], ids=["shared", "separate"])
def test_sample_is_independent_across_latent_functions(kernel):
    model = gp.VariationalGP(kernel, Z, likelihood=gp.likelihoods.Categorical(2))
    rng = np.random.default_rng(0)
    q = jax.tree.map(lambda leaf: gp.asarray(0.3 * rng.standard_normal(leaf.shape)), model.q)
    posterior = eqx.tree_at(lambda model: model.q, model, q).posterior()
    samples = draw_joint_samples(posterior, 2).swapaxes(1, 2).reshape(20_000, -1)
    covariance = linalg.block_diag(*np.moveaxis(posterior.covariance(X_NEW), -1, 0))
    assert_sample_moments_match(samples, np.asarray(posterior.mean(X_NEW)).T.ravel(), covariance)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("exact", KERNEL),
        ("SoR", RBF()),
        ("VFE", Matern12(2.0).on(0) * Periodic(0.8, period=2.5).on(1) + RationalQuadratic([1, 2], 0.5, 0.7)),
        ("FITC", SpectralMixture([1.0, 2.0], [1.0, 0.5], [0.1, 0.3]) + 0.3 * Cosine([3.0, 5.0]) * Cosine(4.0)),
        ("variational", gp.kernels.Matern52()),
    ],
)
def test_sample_functions_matches_posterior_moments(name, kernel):
    if name == "variational":
        posterior = gp.VariationalGP.from_sparse(make_model_with_trend("VFE", kernel), X, Y).posterior()
    else:
        posterior = make_model_with_trend(name, kernel).condition(X, Y, noise=NOISE, mask=MASK)
    functions = posterior.sample_functions(KEY, 5000, num_waves=32)
    assert_sample_moments_match(functions(X_NEW), posterior.mean(X_NEW), posterior.covariance(X_NEW))


def test_sample_functions_matches_posterior_moments_for_nonstationary_kernels():
    X_indexed, Z_indexed, X_test = (np.column_stack([rows, np.arange(len(rows)) % 3]) for rows in (X, Z, X_NEW))
    deep = Deep(eqx.nn.Linear(2, 3, key=KEY), RBF(0.5) + Linear(0.3))
    kernel = (deep + Polynomial(0.2)).on(0, 1) * Coregion(3).on(2) + Linear(0.5, centre=1.0).on(1)
    posterior = make_model("VFE", kernel, Z_indexed).condition(X_indexed, Y, noise=NOISE, mask=MASK)
    functions = posterior.sample_functions(KEY, 5000, num_waves=32)
    assert_sample_moments_match(functions(X_test), posterior.mean(X_test), posterior.covariance(X_test))
    with pytest.raises(ValueError, match="index from 0 to 2"):
        functions(X_test + [0, 0, 1])


def test_stacked_functions_evaluate_each_member():
    posterior = make_model_with_trend("VFE", RBF()).condition(X, Y)

    def sample_targets(keys):
        return stack_targets(map_members(lambda key: posterior.sample_functions(key, 4, num_waves=8), keys))

    keys = jax.random.split(KEY, (2, 3))
    batch = map_members(sample_targets, keys)
    values = np.asarray(stack_samples(batch)(X_NEW))
    assert values.shape == (2 * 4, len(X_NEW), 3)
    member = gp.SampledFunctions(take_member(batch.groups, (1, 2)), None)
    assert_allclose(values[4:, :, 2], member(X_NEW), atol=1e-9)
    with pytest.raises(ValueError, match="batch of sampled functions"):
        batch(X_NEW)


@pytest.mark.parametrize(
    "kernel", [RBF(), Deep(eqx.nn.Linear(2, 3, key=KEY), RBF()) * Polynomial()], ids=["stationary", "product"]
)
def test_sample_functions_is_deterministic_and_differentiable(kernel):
    functions = make_model_with_trend("VFE", kernel).condition(X, Y).sample_functions(KEY, 3)
    assert_allclose(functions(X_NEW[:1]), np.asarray(functions(X_NEW))[:, :1], atol=1e-9)
    gradient = jax.jit(jax.grad(lambda x, functions: functions(x[None])[1, 0]))(gp.asarray(X_NEW[0]), functions)
    assert_allclose(
        gradient[0], finite_difference(lambda t: float(functions(X_NEW[:1] + [t, 0])[1, 0])), rtol=1e-7, atol=1e-7
    )


def test_sample_gradient_matches_finite_difference():
    posterior, points = gp.SparseGP(gp.kernels.Matern32(), X[:5]).condition(X, Y), gp.asarray(X[5:9])

    @jax.jit
    def sum_squared_samples(t):
        return (posterior.sample(jax.random.key(0), points * (1 + t), 3) ** 2).sum()

    assert_allclose(
        jax.grad(sum_squared_samples)(gp.asarray(0.0)),
        finite_difference(lambda t: float(sum_squared_samples(gp.asarray(t))), 1e-4),
        rtol=1e-6,
        atol=1e-6,
    )


def test_sample_functions_rejects_kernel_without_spectrum():
    with pytest.raises(NotImplementedError, match="White has no spectrum"):
        make_model_with_trend("exact", Linear() + gp.kernels.White()).condition(X, Y).sample_functions(KEY, 1)


def test_sample_memory_is_proportional_to_output_size(on_cpu):
    posterior = gp.SparseGP(RBF(), np.linspace(0, 100, 100)).condition(X[:, 0], Y)
    draw_samples = jax.jit(lambda key: posterior.sample(key, np.arange(2.0), 100_000))
    assert draw_samples.lower(KEY).compile().memory_analysis().temp_size_in_bytes < 10 * 8 * 2 * 100_000


def test_sample_functions_adds_each_latent_mean():
    likelihood, mean = gp.likelihoods.Categorical(3), gp.means.Constant([-50.0, 0.0, 50.0])
    posterior = gp.VariationalGP(gp.kernels.RBF(), X[:4], likelihood=likelihood, mean=mean).posterior()
    samples = np.asarray(posterior.sample_functions(KEY, 2, num_waves=16)(X[:3]))
    assert_allclose(samples, np.broadcast_to([-50.0, 0.0, 50.0], (2, 3, 3)), rtol=0, atol=6)
