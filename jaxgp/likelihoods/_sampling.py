"""Scalar draws from `jax.random` that are accurate for large parameters, whether x64 is on or off.

The acceptance tests of its rejection samplers subtract terms that grow with the mean, so float32 biases large draws.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._utils.precision import float64
from .._utils.random import sample_normal
from .._utils.typing import Scalar

_LIMIT_TRIALS = 2.0**36
_MAX_FLOAT32_CONCENTRATION = 1e3
"""Above this, the Wilson–Hilferty approximation of the gamma CDF has an error below 1e-5."""


def sample_log_gamma(key: Array, concentration: Scalar) -> Scalar:
    """Draw the logarithm of a gamma variable with mean 1.

    With x64 off, `jax.random.loggamma` cannot be compiled in float64. A large `concentration` therefore uses the
    normal approximation of the cube root by Wilson and Hilferty (1931), "The distribution of chi-square".
    """
    small = jnp.minimum(concentration, _MAX_FLOAT32_CONCENTRATION)
    large = jnp.maximum(concentration, _MAX_FLOAT32_CONCENTRATION)
    exact = float64(jax.random.loggamma(key, small.astype(jnp.float32), dtype=jnp.float32)) - jnp.log(small)
    approximate = 3 * jnp.log1p(sample_normal(key, ()) / (3 * jnp.sqrt(large)) - 1 / (9 * large))
    return jnp.where(concentration > _MAX_FLOAT32_CONCENTRATION, approximate, exact)


def sample_binomial(key: Array, trials: Scalar, probability: Scalar) -> Scalar:
    with jax.enable_x64(True):
        return jax.random.binomial(key, trials, probability, dtype=jnp.float64)


def sample_poisson(key: Array, rate: Scalar) -> Scalar:
    """Count the events of a unit-rate process up to time `rate`. `jax.random.poisson` always computes in float32.

    The time of an event that precedes `rate` by 10 standard deviations is gamma-distributed. The O(√rate) events
    after it are binomial in the limit of many trials.
    """
    time_key, count_key = jax.random.split(key)
    event_count = jnp.maximum(jnp.floor(rate - 10 * jnp.sqrt(rate)), 0)
    event_time = event_count * jnp.exp(sample_log_gamma(time_key, jnp.maximum(event_count, 1)))
    probability = jnp.clip((rate - event_time) / _LIMIT_TRIALS, 0, 1)
    return event_count + sample_binomial(count_key, float64(_LIMIT_TRIALS), probability)
