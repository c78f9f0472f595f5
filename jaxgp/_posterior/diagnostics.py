"""Tests of whether a posterior is degenerate."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.dataset import Dataset
from .._data.memmap import AnyDataset
from .._utils.typing import Flag, Inputs, Scalar
from ..likelihoods import Likelihood

_MIN_SIGNAL_TO_NOISE = 1e-2


def get_noise_scale(likelihood: Likelihood, data: AnyDataset) -> Scalar:
    """Return the likelihood's noise variance in units of the latent function, plus the average known noise."""
    sample = data.select_target(0) if isinstance(data, Dataset) else data.read_block(0)
    if sample.noise is None:
        return likelihood.resolution
    known_noise = jnp.where(sample.row_mask, sample.noise, 0).sum() / jnp.maximum(sample.valid_row_count, 1)
    return likelihood.resolution + known_noise


def is_signal_negligible(X: Inputs, signal: Float[Array, "k n"], noise_scale: Scalar) -> Flag:
    """Return whether `signal`, the posterior mean minus the prior mean, is constant to well within the noise."""
    amplitude = jnp.where((X[0] == X).all(), signal[:, 0], jnp.ptp(signal, 1) / 2)  # At one input, an offset counts.
    return (amplitude**2).max() < _MIN_SIGNAL_TO_NOISE * noise_scale
