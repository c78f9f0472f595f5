"""Initial periods and spectral-mixture frequencies, from a periodogram of each column.

The marginal likelihood has a local optimum for about every additional cycle across the data, so an optimizer cannot
find a period by itself. The periodogram of the detrended targets proposes one frequency in each octave. A regression on
its harmonics and a polynomial trend then scores each proposal by the Bayesian information criterion (BIC), which
separates a period from a slow trend and from its own second harmonic.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import _linalg as linalg
from .._linalg.lapack import compute_cholesky
from .._parameters.parameter import Parameter, set_raw_scale
from .._utils.compat import argmin
from .._utils.module import replace
from .._utils.precision import float64
from .._utils.typing import Inputs, RowValues, Scalar
from ..kernels import Cosine, Periodic, SpectralMixture
from ..kernels._base import broadcast_to_columns
from ..kernels._expression import list_leaves, map_leaves

PERIODIC_KERNELS = (Periodic, Cosine, SpectralMixture)

_BIN_COUNT = 2**15
_OVERSAMPLING = 8
_OCTAVE_EDGES = 1.5 * 2.0 ** np.arange(14)
"""In cycles across the data."""
_MAX_HARMONICS = 4
_FEATURES_PER_HARMONIC = 4
_DETRENDING_TERMS = 4
_MAX_TREND_TERMS = 24
_MIN_RESIDUAL_FRACTION = 1e-3
"""Without noise, the score would otherwise compare the errors that the periodogram's resolution leaves."""
_CYCLES_PER_STEP = 0.1
"""By how many cycles a unit step of the optimizer shifts the phase across the data."""
_MIXTURE_COMPONENT_COUNT = 4
_NEGLIGIBLE_CYCLES = 0.03


class _Series(NamedTuple):
    """The targets as a function of one column."""

    position: RowValues
    """The inputs, scaled to [0, 1]."""
    residual: RowValues
    weights: RowValues


def initialize_periods(kernel: Any, X: Inputs, y: RowValues, weights: RowValues) -> Any:
    """Set each default period or frequency in `kernel`, and shorten the optimizer's steps in all of them.

    The leaves take the best periods in what those with given values, and those before them, leave unexplained.
    Masked rows have zero `weights`, and must repeat an unmasked row.
    """
    kernel = kernel() if isinstance(kernel, type) and issubclass(kernel, PERIODIC_KERNELS) else kernel
    leaves = [item for item in list_leaves(kernel, range(X.shape[1])) if isinstance(item[0], PERIODIC_KERNELS)]
    if not leaves:
        return kernel
    lower, spans = X.min(0), jnp.ptp(X, 0)
    spans = jnp.where(spans > 0, spans, 1)
    residual = y

    def get_series(column: int) -> _Series:
        return _Series((X[:, column] - lower[column]) / spans[column], residual, weights)

    def subtract_cycles(leaf: Any, columns: Sequence[int], cycles: Float[Array, " d"]) -> None:
        nonlocal residual
        for column, count in zip(columns, cycles, strict=True):
            residual = _subtract_harmonics(get_series(column), count, _count_harmonics(leaf)).residual

    def find_cycles(leaf: Any, columns: Sequence[int]) -> Float[Array, " d"]:
        results = [_find_cycles(get_series(column), _count_harmonics(leaf)) for column in columns]
        cycles, power = map(jnp.stack, zip(*results, strict=True))
        if not isinstance(leaf, Periodic):  # One plane wave runs along the column with the strongest peak.
            cycles = jnp.where(power == power.max(), cycles, _NEGLIGIBLE_CYCLES)
        subtract_cycles(leaf, columns, cycles)
        return cycles

    for leaf, columns in leaves:
        if not isinstance(leaf, SpectralMixture) and not leaf.period.is_default:
            periods = broadcast_to_columns(leaf.period, "period", len(columns))
            subtract_cycles(leaf, columns, spans[np.array(columns)] / periods)

    def initialize_leaf(leaf: Any, columns: Sequence[int]) -> Any:
        span = spans[np.array(columns)]
        if isinstance(leaf, SpectralMixture):
            frequency = leaf.frequency
            if frequency.is_default:
                count = (leaf.lengthscale.shape or leaf.variance.shape or (_MIXTURE_COMPONENT_COUNT,))[0]
                trend = [jnp.full_like(span, _NEGLIGIBLE_CYCLES)] * (count > 1)
                cycles = jnp.stack(trend + [find_cycles(leaf, columns) for _ in range(count - len(trend))])
                frequency = Parameter(_select_untrained(frequency, cycles / span), prior=frequency.prior)
            step = _CYCLES_PER_STEP / (jnp.abs(frequency.scale) * (span if len(frequency.shape) == 2 else span.max()))
            return replace(leaf, frequency=set_raw_scale(frequency, jnp.minimum(step, 1)))
        if isinstance(leaf, Periodic | Cosine):
            period = leaf.period
            if period.is_default:
                value = _select_untrained(period, span / find_cycles(leaf, columns))
                period = Parameter(value, lower=0, prior=period.prior)
            step = _CYCLES_PER_STEP * period.value / (span if period.shape else span.max())
            return replace(leaf, period=set_raw_scale(period, jnp.minimum(step, 1)))
        return leaf

    return map_leaves(initialize_leaf, kernel, range(X.shape[1]))


def _select_untrained(parameter: Parameter, initial_value: Array) -> Array:
    """Return `initial_value`, unless training has moved `parameter`, which under `jit` only its value shows."""
    return jnp.where(parameter.raw == 0, initial_value, parameter.value)


def _count_harmonics(kernel: Any) -> int:
    return _MAX_HARMONICS if isinstance(kernel, Periodic) else 1


def _find_cycles(series: _Series, max_harmonics: int) -> tuple[Scalar, Scalar]:
    """Return the best frequency, in cycles across the data, and its power in the periodogram."""
    series = _subtract_harmonics(series, float64(0), 0)
    candidates, power = _find_octave_peaks(series)
    scores = jax.lax.map(lambda cycles: _compute_bic(series, cycles, max_harmonics), candidates)
    index = argmin(jnp.where(power > 0, scores, jnp.inf))
    return candidates[index], power[index]


def _find_octave_peaks(series: _Series) -> tuple[Float[Array, " octaves"], Float[Array, " octaves"]]:
    """Return the frequency and power of each octave's peak. Binning the rows lets an FFT take any spacing."""
    bins = jnp.round(series.position * (_BIN_COUNT - 1)).astype(jnp.int32)
    totals = jax.ops.segment_sum(series.weights * series.residual, bins, _BIN_COUNT)
    scale = jnp.abs(totals).max() + 1e-200  # The FFT is in float32, which must not overflow.
    spectrum = jnp.fft.rfft((totals / scale).astype(jnp.float32), _OVERSAMPLING * _BIN_COUNT)
    power = (float64(jnp.abs(spectrum)) * scale) ** 2
    cycles = float64(jnp.arange(len(power))) * ((_BIN_COUNT - 1) / (_OVERSAMPLING * _BIN_COUNT))
    # Evenly spaced rows repeat each peak above their Nyquist frequency. Irregular rows have some much shorter gaps.
    gaps = jnp.diff(jnp.sort(series.position))
    short_gap = jnp.sort(jnp.where(gaps > 0, gaps, 1))[(gaps > 0).sum() // 10] if len(gaps) else float64(1)
    edges = float64(_OCTAVE_EDGES)
    is_in_octave = (cycles[:, None] >= edges[:-1]) & (cycles[:, None] < edges[1:])
    indices = argmin(jnp.where(is_in_octave, jnp.where(cycles * short_gap <= 0.5, -power, 0)[:, None], jnp.inf))
    return cycles[indices], jnp.where(cycles[indices] * short_gap <= 0.5, power[indices], 0)


def _make_features(
    series: _Series, cycles: Scalar, harmonic_count: int, trend_count: int
) -> Float[Array, "n features"]:
    """Return harmonics, each with a linear drift that absorbs a small error in `cycles`, and Chebyshev polynomials."""
    centered = jnp.clip(2 * series.position - 1, -1, 1)[:, None]
    phase = math.pi * cycles * centered * float64(np.arange(1, harmonic_count + 1))
    cosine, sine = jnp.cos(phase), jnp.sin(phase)
    harmonics = jnp.stack([cosine, sine, centered * cosine, centered * sine], -1).reshape(len(centered), -1)
    return jnp.hstack([harmonics, jnp.cos(jnp.arccos(centered) * float64(np.arange(trend_count)))])


def _compute_gram(features: Float[Array, "n features"], weights: RowValues) -> Float[Array, "features features"]:
    return linalg.add_diagonal(features.T * (weights / weights.sum()) @ features, float64(1e-9))


def _subtract_harmonics(series: _Series, cycles: Scalar, harmonic_count: int) -> _Series:
    """Return `series` with the residual of a regression on a cubic trend and the harmonics of `cycles`."""
    features = _make_features(series, cycles, harmonic_count, _DETRENDING_TERMS)
    whitened = features @ linalg.compute_inverse_cholesky(_compute_gram(features, series.weights)).T
    fitted = whitened @ (series.weights * series.residual @ whitened) / series.weights.sum()
    return series._replace(residual=series.residual - fitted)


def _compute_bic(series: _Series, cycles: Scalar, max_harmonics: int) -> Scalar:
    """Return the lowest BIC over the numbers of harmonics and of trend terms. Nested models share a Cholesky factor."""
    row_count, split = series.weights.sum(), _FEATURES_PER_HARMONIC * max_harmonics
    targets = series.residual * jax.lax.rsqrt(series.weights @ series.residual**2 / row_count + 1e-200)
    features = _make_features(series, cycles, max_harmonics, _MAX_TREND_TERMS)
    gram = _compute_gram(jnp.column_stack([features, targets]), series.weights)

    def compute_for_harmonics(feature_count: Array) -> Scalar:
        indices = jnp.arange(len(gram))
        is_used = (indices < feature_count) | (indices >= split)
        coefficients = compute_cholesky(jnp.where(is_used[:, None] & is_used, gram, linalg.eye(len(gram))))[-1, :-1]
        residual_fractions = (1 - jnp.cumsum(coefficients**2))[split:]
        parameter_counts = float64(feature_count + 1 + jnp.arange(_MAX_TREND_TERMS))
        penalties = parameter_counts * jnp.log(row_count)
        scores = row_count * jnp.log(residual_fractions + _MIN_RESIDUAL_FRACTION) + penalties
        return jnp.where(parameter_counts <= jnp.maximum(row_count / 2, 5), scores, jnp.inf).min()

    return jax.lax.map(compute_for_harmonics, _FEATURES_PER_HARMONIC * jnp.arange(1, max_harmonics + 1)).min()
