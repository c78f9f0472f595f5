"""Replacements for JAX functions that fail on float64 or round it when x64 is off, in JAX 0.10 and later."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .precision import float64
from .typing import Values

_TAIL_SCALE = 5.0
"""The |z| that maps to the center of the tail polynomial's domain."""


def argmin(values: Float[Array, "n *batch"]) -> Int[Array, "*batch"]:
    """Return the index of the first minimum along axis 0, or 0 if a value is NaN."""
    indices = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
    return jnp.where(values > values.min(0, keepdims=True), len(values) - 1, indices).min(0)


def normal_log_density(x: Values, mean: Values, variance: Values) -> Values:
    """Compute log N(x | mean, variance)."""
    return -0.5 * (jnp.log(2 * math.pi * variance) + (x - mean) ** 2 / variance)


def normal_cdf(z: Values) -> Values:
    """Compute Φ(z)."""
    return 0.5 * jax.lax.erfc(z * -math.sqrt(0.5))


def normal_quantile(probability: Values) -> Values:
    """Compute Φ⁻¹(probability)."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * probability - 1)


@jax.custom_jvp
def normal_log_cdf(z: Values) -> Values:
    """Compute log Φ(z) without underflow in the lower tail, so that misclassified rows keep a gradient."""
    return _compute_log_cdf_and_derivative(z)[0]


@normal_log_cdf.defjvp
def _normal_log_cdf_jvp(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    value, derivative = _compute_log_cdf_and_derivative(*primals)
    return value, derivative * tangents[0]


def evaluate_polynomial(coefficients: Sequence[float], x: Values) -> Values:
    """Apply Horner's rule, with `coefficients` in descending powers of `x`."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients, float64(0))


def _compute_log_cdf_and_derivative(z: Values) -> tuple[Values, Values]:
    """Use Φ(−|z|) = scaled_tail · exp(−z²/2), which takes half as long as `erfc`."""
    is_negative = z < 0
    denominator = 1 + jnp.where(is_negative, -z, z) / _TAIL_SCALE
    # The division comes last, because XLA would otherwise recompute the polynomial for each use.
    scaled_tail = evaluate_polynomial(_fit_tail_polynomial(), 2 / denominator - 1) / denominator
    gaussian = jnp.exp(-0.5 * z**2)
    factor = jnp.where(is_negative, scaled_tail, 1 - scaled_tail * gaussian)
    derivative = jnp.where(is_negative, 1, gaussian) / (math.sqrt(2 * math.pi) * factor)
    return jnp.log(factor) - jnp.where(is_negative, 0.5 * z**2, 0), derivative


@functools.cache
def _fit_tail_polynomial() -> list[float]:
    """Interpolate scaled_tail · denominator in u = 2 / denominator − 1, with a relative error of about 1e-13."""
    from scipy.special import erfcx  # Slow to import.

    def compute_target(u: np.ndarray) -> np.ndarray:
        denominator = 2 / (u + 1)
        return 0.5 * erfcx(_TAIL_SCALE * (denominator - 1) / math.sqrt(2)) * denominator

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(compute_target, 20))[::-1].tolist()
