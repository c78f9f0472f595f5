"""Quadrature against a normal density, and quantiles of the resulting mixtures, for one row at a time."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._utils.compat import argmin, normal_cdf, normal_quantile
from .._utils.precision import float64
from .._utils.typing import Scalar

Integrand = Callable[[Array], Array]

_NODES_PER_DIMENSION = {0: 40, 2: 16, 3: 8, 4: 5}
_NUM_SOBOL_POINTS = 256
_NUM_CDF_NODES = 96
_MAX_BISECTIONS = 64
_MAX_SECANT_STEPS = 10
_RESOLUTION = 5e-8


@functools.cache
def _make_quadrature_rule(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss–Hermite nodes and weights for a scalar (`dimension` 0) or a short vector, else Sobol points."""
    if dimension in _NODES_PER_DIMENSION:
        nodes: np.ndarray
        nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES_PER_DIMENSION[dimension])
        if dimension:
            grid = np.indices([len(nodes)] * dimension).reshape(dimension, -1).T
            nodes, weights = nodes[grid], weights[grid].prod(1)
        return nodes, weights / weights.sum()
    from scipy.stats import norm, qmc  # Slow to import, and rarely needed.

    samples = norm.ppf(qmc.Sobol(dimension, seed=0).random(_NUM_SOBOL_POINTS // 2))
    nodes = np.concatenate([samples, -samples]) / np.sqrt((samples**2).mean(0))
    return nodes, np.full(len(nodes), 1 / len(nodes))


def _evaluate_at_nodes(function: Integrand, mean: Array, variance: Array) -> tuple[Array, np.ndarray]:
    """Return the values of `function` at the quadrature nodes of N(mean, diag(variance)), and the weights."""
    nodes, weights = _make_quadrature_rule(mean.size if mean.ndim else 0)
    return jax.vmap(lambda node: function(mean + compute_std(variance) * node))(float64(nodes)), weights


def compute_expectation(function: Integrand, mean: Array, variance: Array) -> Array:
    """Compute E[function(f)] for f ~ N(mean, diag(variance)). `function` should be smooth."""
    values, weights = _evaluate_at_nodes(function, mean, variance)
    return jnp.tensordot(float64(weights), values, 1)


def compute_log_expectation(log_function: Integrand, mean: Array, variance: Array) -> Scalar:
    """Compute log E[exp(log_function(f))] for f ~ N(mean, diag(variance)).

    The integrand may have a narrow mode far from `mean`, which fixed nodes would miss. For a scalar f, a grid
    search locates the mode, and the trapezoid rule is applied after a sinh transformation centered on it.
    """
    if mean.ndim:
        values, weights = _evaluate_at_nodes(log_function, mean, variance)
        return jax.nn.logsumexp(values + float64(np.log(weights)))

    def compute_log_integrand(z: Array) -> Array:
        values = jax.vmap(log_function)(mean + compute_std(variance) * z) - 0.5 * z**2
        return jnp.where(jnp.isnan(values), -jnp.inf, values)

    def refine_grid(_: int, z: Array) -> Array:
        index = jnp.clip(argmin(-compute_log_integrand(z)), 1, len(z) - 2)
        return jax.lax.stop_gradient(z[index - 1] + (z[index + 1] - z[index - 1]) * float64(np.linspace(0, 1, len(z))))

    mode = jax.lax.fori_loop(0, 5, refine_grid, float64(np.sinh(np.linspace(-8, 8, 33))))[16]
    t, step = np.linspace(-12, 12, 301, retstep=True)
    log_weights = np.log(3e-4 * step * np.cosh(t) / np.sqrt(2 * np.pi))
    return jax.nn.logsumexp(compute_log_integrand(mode + float64(3e-4 * np.sinh(t))) + float64(log_weights))


def compute_step_expectation(
    function: Integrand, mean: Scalar, variance: Scalar, step_location: Scalar, step_width: Scalar
) -> Scalar:
    """Compute E[function(f)] for f ~ N(mean, variance), where `function` decreases from 1 to 0 near `step_location`.

    P(Y ≤ y | f) has this form, and can be too steep for fixed nodes. A probit approximation of the step is
    integrated in closed form, and the residual on nodes around the step. `function` is called on a vector.
    """
    std = compute_std(variance)
    lower, upper = (jnp.clip((step_location + sign * 20 * step_width - mean) / std, -8, 8) for sign in (-1, 1))
    z = lower + (upper - lower) * float64(np.linspace(0, 1, _NUM_CDF_NODES))
    weights = jnp.exp(-0.5 * z**2) * (upper - lower) / ((_NUM_CDF_NODES - 1) * math.sqrt(2 * math.pi))
    f = mean + std * z
    residual = function(f) - normal_cdf((step_location - f) / step_width)
    return normal_cdf((step_location - mean) / jnp.sqrt(step_width**2 + variance)) + (weights * residual).sum()


def make_uniform_nodes(mean: Scalar, variance: Scalar, limit: float, node_count: int) -> tuple[Array, Array]:
    """Return evenly spaced nodes within `limit` standard deviations of `mean`, and their normal weights."""
    z = np.linspace(-limit, limit, node_count)
    density = np.exp(-0.5 * z**2)
    return mean + compute_std(variance) * float64(z), float64(density / density.sum())


def compute_mixture_quantile(
    cdf: Callable[[Array, Array], Array],
    mean: Scalar,
    variance: Scalar,
    probability: Scalar,
    center: Scalar,
    scale: Scalar,
) -> Scalar:
    """Find the smallest y with E[cdf(f, y)] ≥ probability for f ~ N(mean, variance), as `invert_cdf` does.

    The nodes are evenly spaced, because `cdf` may be nearly a step function of f.
    """
    f, weights = make_uniform_nodes(mean, variance, 4.5, _NUM_CDF_NODES)
    return invert_cdf(lambda y: weights @ cdf(f, y), probability, center, scale)


class _Bracket(NamedTuple):
    """The state of `invert_cdf`."""

    step: Array
    lower: Scalar
    upper: Scalar
    trial: Scalar
    z: Scalar
    """sinh(t) at the previous trial."""
    error: Scalar
    """Φ⁻¹(cdf) − Φ⁻¹(probability) there."""


def invert_cdf(
    cdf: Callable[[Scalar], Scalar], probability: Scalar, center: Scalar, scale: Scalar, *, is_integer: bool = False
) -> Scalar:
    """Find the smallest y with cdf(y) ≥ probability, by shrinking a bracket in t, where y = center + scale · sinh(t).

    The first steps are secant steps on Φ⁻¹(cdf), which is nearly linear in y. Bisection takes over if they leave the
    bracket or stall. If `is_integer`, `cdf` must be constant between integers, and the result is exact.
    """
    target, fixed_scale = jax.lax.stop_gradient((normal_quantile(probability), scale))

    def compute_y(t: Scalar) -> Scalar:
        y = center + scale * jnp.sinh(t)
        return jnp.floor(y) if is_integer else y

    def is_unresolved(state: _Bracket) -> Array:
        width = compute_y(state.upper) - compute_y(state.lower) if is_integer else state.upper - state.lower
        return (width > (1 if is_integer else _RESOLUTION)) & (state.step < _MAX_SECANT_STEPS + _MAX_BISECTIONS)

    def shrink_bracket(state: _Bracket) -> _Bracket:
        t, value = state.trial, jax.lax.stop_gradient(cdf(compute_y(state.trial)))
        is_above = value >= probability
        lower, upper = jnp.where(is_above, state.lower, t), jnp.where(is_above, t, state.upper)
        z, error = jnp.sinh(t), normal_quantile(value) - target
        derivative = jnp.where(state.step > 0, (error - state.error) / (z - state.z), 1)
        # The minimum length carries the last step across the root, which closes the bracket.
        min_length = 1 / fixed_scale if is_integer else _RESOLUTION / 2 * jnp.cosh(t)
        length = jnp.maximum(jnp.abs(error / derivative), min_length)
        trial = jnp.arcsinh(z + jnp.where(is_above, -length, length))
        is_usable = (lower < trial) & (trial < upper) & (state.step < _MAX_SECANT_STEPS)
        return _Bracket(state.step + 1, lower, upper, jnp.where(is_usable, trial, (lower + upper) / 2), z, error)

    zero = float64(0)
    initial = _Bracket(jnp.int32(0), zero - 20, zero + 20, jnp.clip(jnp.arcsinh(target), -3, 3), zero, zero)
    return compute_y(jax.lax.while_loop(is_unresolved, shrink_bracket, initial).upper)


def compute_std(variance: Array) -> Array:
    """Compute a square root whose derivative is finite at zero."""
    return jnp.sqrt(variance + 1e-200)
