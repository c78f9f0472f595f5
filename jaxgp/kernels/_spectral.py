"""Samples from the spectral density of a stationary kernel, for random Fourier features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray


class SpectralSample(NamedTuple):
    """Weighted angular frequencies such that k(x, x') = E[weight · cos(frequency · (x − x'))]."""

    frequency: Float[Array, "num_samples d"]
    weight: Float[Array, " num_samples"]


def sample_mixture(
    key: PRNGKeyArray, frequency: Float[Array, "q num_samples d"], weight: Float[Array, "q num_samples"]
) -> SpectralSample:
    """Sample the spectrum of a sum of q kernels, by taking each sample from a uniformly random term."""
    num_components, num_samples = weight.shape
    indices = jax.random.randint(key, (num_samples,), 0, num_components, jnp.int32), jnp.arange(num_samples)
    return SpectralSample(frequency[indices], num_components * weight[indices])
