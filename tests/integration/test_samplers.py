"""`make_log_density` with other libraries' samplers and optimizers."""

import blackjax
import jax
import numpy as np
import numpyro
import optimistix
import pytest
import scipy.optimize
from helpers import assert_allclose, dense
from helpers.problems import make_model, make_regression
from scipy import stats

import jaxgp as gp

X, Y = make_regression(n=8, d=1)
PRIOR_LOC, PRIOR_SCALE = -0.5, 0.5
SAMPLE_COUNT = 4000
NAME = "kernel.lengthscale"


def make_log_density(mask=None):
    model = gp.freeze(make_model("exact", gp.kernels.RBF(2.0), None), lambda m: (m.kernel.variance, m.likelihood))
    model = gp.with_prior(model, lambda m: m.kernel.lengthscale, gp.priors.LogNormal(PRIOR_LOC, PRIOR_SCALE))
    return gp.make_log_density(model, X, Y, mask=mask)


def compute_dense_log_density(log_lengthscale):
    objective = dense.compute_objective("exact", dense.make_kernel("RBF", np.exp(log_lengthscale)), None, X, Y, 0.1)
    return objective + stats.norm.logpdf(log_lengthscale, PRIOR_LOC, PRIOR_SCALE)


@jax.jit
def sample_with_blackjax(mask):
    log_density, position, build_model = make_log_density(mask)
    nuts = blackjax.nuts(log_density, step_size=0.3, inverse_mass_matrix=np.ones(1, np.float32))

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, build_model(state.position).kernel.lengthscale.value

    return jax.lax.scan(step, nuts.init(position), jax.random.split(jax.random.key(0), SAMPLE_COUNT))[1][100:]


def test_blackjax_recovers_moments_of_log_normal_prior():
    samples, prior = (
        np.asarray(sample_with_blackjax(np.zeros(8, bool))),
        stats.lognorm(PRIOR_SCALE, 0, np.exp(PRIOR_LOC)),
    )
    # Without the Jacobian both would be 22% lower.
    assert_allclose([samples.mean(), samples.std()], [prior.mean(), prior.std()], rtol=0.06)


def test_blackjax_and_numpyro_agree_with_quadrature_on_a_posterior():
    log_density, position, build_model = make_log_density()
    nuts = numpyro.infer.NUTS(potential_fn=lambda position: -log_density(position))
    mcmc = numpyro.infer.MCMC(nuts, num_warmup=100, num_samples=SAMPLE_COUNT, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=position)
    numpyro_samples = jax.vmap(build_model)(mcmc.get_samples()).kernel.lengthscale.value
    grid = np.linspace(-3, 2, 100)
    weights = np.exp(list(map(compute_dense_log_density, grid)))
    expected = np.average(grid, weights=weights), np.cov(grid, aweights=weights, ddof=0) ** 0.5
    assert abs(expected[0] - PRIOR_LOC) > 0.15
    for samples in map(np.asarray, (numpyro_samples, sample_with_blackjax(np.ones(8, bool)))):
        assert_allclose([np.log(samples).mean(), np.log(samples).std()], expected, atol=0.04)


@pytest.mark.usefixtures("x64_mode")
def test_optimistix_finds_the_mode_in_the_default_dtype():
    log_density, position, build_model = make_log_density()
    mode = optimistix.minimise(lambda position, _: -log_density(position), optimistix.BFGS(1e-5, 1e-5), position).value
    assert mode[NAME].dtype == (np.float64 if jax.config.jax_enable_x64 else np.float32)
    expected = scipy.optimize.minimize_scalar(lambda t: -compute_dense_log_density(t), bounds=(-3, 2)).x
    assert_allclose(build_model(mode).kernel.lengthscale.value, np.exp(expected), rtol=2e-3)
