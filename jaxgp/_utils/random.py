"""Keys and random numbers.

Samples are drawn in float32, so that a key gives the same numbers with x64 on or off. Drawing in float64 also fails
with x64 off (JAX 0.10).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .precision import float64
from .typing import KeyLike


def sample_normal(key: Array, shape: tuple[int, ...]) -> Float[Array, "..."]:
    return float64(jax.random.normal(key, shape, jnp.float32))


def sample_uniform(key: Array, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Sample from the open interval (0, 1)."""
    return float64(jax.random.uniform(key, shape, jnp.float32)) + 2.0**-25


def to_key(key: KeyLike) -> Array:
    """Return a PRNG key from a typed key, raw key data, a seed, or None for seed 0."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key
    seed_or_data = 0 if key is None else key
    return jax.random.key(seed_or_data) if np.ndim(seed_or_data) == 0 else jnp.asarray(seed_or_data)
