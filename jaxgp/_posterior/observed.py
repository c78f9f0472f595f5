"""From the latent function to observations, with each row's known noise, weight, offset and trials."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .._data.dataset import Dataset
from .._data.validation import NumericArray
from .._utils.precision import float64
from .._utils.random import sample_normal
from ..likelihoods import AbstractGaussian, Gaussian, Likelihood
from .prediction import MarginalizedPrediction, NormalPrediction, Prediction


def get_effective_noise(likelihood: Likelihood, data: Dataset, shape: tuple[int, ...]) -> Array:
    """Return the noise variance of the average of each row's `weights` observations, with the targets' `shape`."""
    assert isinstance(likelihood, AbstractGaussian)
    noise = data.get_noise_variances(jnp.broadcast_to(likelihood.variance.value, shape[1:]))
    return noise if data.weights is None else noise / data.weights


def add_observation_noise(likelihood: Likelihood, latent: NormalPrediction, data: Dataset) -> NormalPrediction:
    """Add the offset, and the noise if it is Gaussian on the latent scale."""
    mean = latent.mean if data.offset is None else latent.mean + data.offset
    noise = get_effective_noise(likelihood, data, mean.shape) if isinstance(likelihood, AbstractGaussian) else 0
    return NormalPrediction(mean, latent.variance + noise)


def to_observed_prediction(
    likelihood: Likelihood, normal: NormalPrediction, trials: NumericArray | None = None
) -> Prediction:
    """Return the distribution of y, given the result of `add_observation_noise`."""
    if isinstance(likelihood, Gaussian):
        return normal
    if trials is not None:
        likelihood.with_trials(trials := float64(trials))  # Refuses a likelihood without trials.
    return MarginalizedPrediction(_remove_noise(likelihood), normal, trials)


def sample_observations(likelihood: Likelihood, key: PRNGKeyArray, latent: Array, data: Dataset) -> Array:
    """Draw an observation for each sample and row of `latent`."""
    latent = latent if data.offset is None else latent + data.offset
    shape = latent.shape[:2]
    if isinstance(likelihood, AbstractGaussian):
        shape = latent.shape
        latent += jnp.sqrt(get_effective_noise(likelihood, data, shape[1:])) * sample_normal(key, shape)
    if isinstance(likelihood, Gaussian):
        return latent
    likelihood = _remove_noise(likelihood)

    def sample_row(row: tuple[PRNGKeyArray, Array, Array | None]) -> Array:
        key, f, trials = row
        return (likelihood if trials is None else likelihood.with_trials(trials)).sample(key, f)

    values = latent.reshape(-1, *latent.shape[len(shape) :])
    trials = None if data.trials is None else jnp.broadcast_to(data.trials, shape).ravel()
    return jax.lax.map(sample_row, (jax.random.split(key, len(values)), values, trials), batch_size=4096).reshape(shape)


def _remove_noise(likelihood: Likelihood) -> Likelihood:
    return type(likelihood)(0.0) if isinstance(likelihood, AbstractGaussian) else likelihood
