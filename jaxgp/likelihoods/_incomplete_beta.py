"""The regularized incomplete beta function in float64.

With x64 off, `jax.scipy.special.betainc` and `gammainc` of JAX 0.10 and later run only in float32.
"""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Int

from .._utils.compat import evaluate_polynomial, normal_cdf
from .._utils.precision import float64
from .._utils.typing import Values

_MIN_SADDLEPOINT_SHAPE = 1e4
"""From this min(a, b), the saddlepoint approximation's error is below 1e-8 and the continued fraction is slow."""
_MAX_TERMS = 1000
_TOLERANCE = 1e-14


def compute_beta_cdf(a: Values | float, b: Values | float, odds: Values) -> Values:
    """Compute I_x(a, b) at x = odds / (1 + odds), without a gradient.

    The odds determine both x and 1 − x to full relative precision. The cost is bounded for all `a` and `b`.
    """
    a, b, odds = jnp.broadcast_arrays(*jax.lax.stop_gradient((float64(a), float64(b), odds)))
    odds = jnp.clip(odds, float64(1e-300), float64(1e300))
    x, complement = odds / (1 + odds), 1 / (1 + odds)
    # The continued fraction converges for x < (a + 1) / (a + b + 2). Otherwise use I_x(a, b) = 1 − I_(1−x)(b, a).
    is_reflected = odds * (b + 1) > a + 1
    a, b = jnp.where(is_reflected, b, a), jnp.where(is_reflected, a, b)
    x, complement = jnp.where(is_reflected, complement, x), jnp.where(is_reflected, x, complement)

    displacement = a * complement - b * x  # Equals (a + b) (mean − x).
    half_deviance = a * _compute_log1p_remainder(-displacement / a, x * (a + b) / a)
    half_deviance += b * _compute_log1p_remainder(displacement / b, complement * (a + b) / b)
    std = jnp.sqrt(a * b / (a + b))
    density = jnp.exp(-half_deviance) / math.sqrt(2 * math.pi)

    # The Lugannani–Rice formula, whose correction term tends to skewness / 6 at the mean.
    signed_root = -jnp.sign(displacement) * jnp.sqrt(2 * half_deviance)
    is_near_mean = jnp.abs(signed_root) < 1e-5
    correction = 1 / jnp.where(is_near_mean, 1, signed_root) + std / jnp.where(is_near_mean, 1, displacement)
    saddlepoint = normal_cdf(signed_root) + density * jnp.where(is_near_mean, (b - a) / (3 * std * (a + b)), correction)

    # xᵃ (1 − x)ᵇ / B(a, b), in a form that does not subtract large log-gamma values.
    stirling_error = compute_stirling_error(a + b) - compute_stirling_error(a) - compute_stirling_error(b)
    prefactor = std * density * jnp.exp(stirling_error)
    use_saddlepoint = jnp.minimum(a, b) >= _MIN_SADDLEPOINT_SHAPE
    fraction = _evaluate_continued_fraction(a, b, x, displacement, use_saddlepoint | (prefactor == 0))
    cdf = jnp.where(use_saddlepoint, saddlepoint, prefactor / fraction)
    return jnp.where(is_reflected, 1 - cdf, cdf)


def _compute_log1p_remainder(u: Values, one_plus_u: Values) -> Values:
    """Compute u − log(1 + u) without cancellation near u = 0 or u = −1."""
    series = u**2 * evaluate_polynomial([1 / power for power in range(9, 1, -1)], -u)
    return jnp.where(jnp.abs(u) < 0.01, series, u - jnp.log(one_plus_u))


def compute_stirling_error(z: Values) -> Values:
    """Compute log Γ(z) minus Stirling's approximation of it."""
    series = evaluate_polynomial([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], 1 / z**2) / z
    return jnp.where(z > 15, series, gammaln(z) - (z - 0.5) * jnp.log(z) + z - 0.5 * math.log(2 * math.pi))


def _evaluate_continued_fraction(a: Values, b: Values, x: Values, displacement: Values, skip: Array) -> Values:
    """Evaluate xᵃ (1 − x)ᵇ / (B(a, b) I_x(a, b)) by Lentz's method, except where `skip` is true.

    This is the continued fraction of DiDonato and Morris (1992), "Algorithm 708", ACM TOMS 18(3).
    """
    State = tuple[Int[Array, ""], Values, Values, Values, Array]

    def add_term(state: State) -> State:
        term_index, value, numerator_ratio, denominator_ratio, is_converged = state
        m = float64(term_index)
        weight = m * (b - m) * x / (a + (2 * m - 1))
        numerator = weight * (a + (m - 1)) * (a + b + (m - 1)) * x / (a + (2 * m - 1))
        denominator = m + weight + (a + m) * (displacement + 1 + m * (2 - x)) / (a + (2 * m + 1))
        numerator_ratio = denominator + numerator / numerator_ratio
        denominator_ratio = 1 / (denominator + numerator * denominator_ratio)
        factor = jnp.where(is_converged, 1, numerator_ratio * denominator_ratio)
        is_converged = ~(jnp.abs(factor - 1) > _TOLERANCE)  # Also true for NaN.
        return term_index + 1, value * factor, numerator_ratio, denominator_ratio, is_converged

    first_term = a * (displacement + 1) / (a + 1)
    initial_state = jnp.int32(1), first_term, first_term, jnp.zeros_like(first_term), skip
    return jax.lax.while_loop(lambda state: (state[0] < _MAX_TERMS) & ~state[-1].all(), add_term, initial_state)[1]
