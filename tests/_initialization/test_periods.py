"""Initial periods and frequencies."""

import equinox as eqx
import numpy as np
import pytest
from helpers import assert_allclose

import jaxgp as gp
from jaxgp._initialization.periods import initialize_periods
from jaxgp.kernels import Cosine, Periodic, SpectralMixture

ROW_COUNT, SPAN = 256, 37.0
EVEN = np.linspace(0, SPAN, ROW_COUNT)
IRREGULAR = np.random.default_rng(0).uniform(0, SPAN, ROW_COUNT)
NOISE = 0.1 * np.random.default_rng(1).standard_normal(ROW_COUNT)
initialize_compiled = eqx.filter_jit(initialize_periods)


def make_wave(x, cycle_count):
    return np.sin(2 * np.pi * cycle_count * x / SPAN + 1)


def initialize(kernel, x, y, weights=None):
    weights = np.ones(ROW_COUNT) if weights is None else weights
    return initialize_compiled(kernel, *map(gp.asarray, (x.reshape(ROW_COUNT, -1), y - y.mean(), weights)))


def assert_cycle_count(period, expected):
    """A phase error of a quarter cycle across the data is inside the basin of the optimum."""
    assert_allclose(SPAN / np.asarray(period.value), expected, rtol=0, atol=0.25)


@pytest.mark.parametrize("x", [EVEN, IRREGULAR], ids=["even", "irregular"])
@pytest.mark.parametrize("cycle_count", [3.3, 11.7, 24.0, 58.2])
def test_initialize_periods_finds_the_fundamental_on_a_trend(x, cycle_count):
    y = make_wave(x, cycle_count) + 1.3 * make_wave(x, 2 * cycle_count) + 4 * np.exp(2 * x / SPAN) + NOISE
    assert_cycle_count(initialize(Periodic(), x, y).period, [cycle_count])


def test_initialize_periods_exceeds_the_mean_nyquist_frequency_on_irregular_inputs():
    assert_cycle_count(initialize(Periodic(), IRREGULAR, make_wave(IRREGULAR, 200) + NOISE).period, [200])


def test_initialize_periods_ignores_masked_rows():
    weights = np.arange(ROW_COUNT) % 2
    y = np.where(weights, make_wave(IRREGULAR, 9.4), 10 * make_wave(IRREGULAR, 30))
    assert_cycle_count(initialize(Periodic(), IRREGULAR, y, weights).period, [9.4])


def test_initialize_periods_keeps_a_trained_period_under_jit():
    trained = eqx.tree_at(lambda kernel: kernel.period.raw, Periodic(), gp.asarray(0.5))
    assert_allclose(initialize(trained, EVEN, make_wave(EVEN, 9.4)).period.value, [np.exp(0.5)])


def test_initialize_periods_finds_what_given_and_earlier_periods_leave():
    y = 3 * make_wave(IRREGULAR, 17.1) + 2 * make_wave(IRREGULAR, 25.2) + make_wave(IRREGULAR, 43.6) + NOISE
    first, given, second = initialize(Cosine + Periodic(period=SPAN / 17.1) + Periodic, IRREGULAR, y).parts
    assert_allclose(given.period.value, SPAN / 17.1)
    assert_cycle_count(first.period, [25.2])
    assert_cycle_count(second.period, [43.6])


def test_initialize_periods_gives_a_spectral_mixture_a_trend_and_the_peaks():
    X = np.column_stack([IRREGULAR, EVEN])
    y = 2 * make_wave(EVEN, 7.5) + make_wave(IRREGULAR, 31) + NOISE
    frequency = initialize(SpectralMixture(variance=[1.0, 1.0, 1.0]), X, y).frequency
    assert_allclose(SPAN * np.asarray(frequency.value), [[0, 0], [0, 7.5], [31, 0]], rtol=0, atol=0.3)


@pytest.mark.parametrize("cycle_count", [2.5, 6.1, 19.9, 47.3, 101.0])
def test_fit_recovers_the_period_of_a_sinusoid(cycle_count):
    x = 1e5 * EVEN + 1.8e9
    y = 20 + make_wave(EVEN, cycle_count) + NOISE
    result = gp.fit(gp.ExactGP.from_data(x, y, kernel=Periodic), x, y)
    assert_allclose(result.model.kernel.period.value, [1e5 * SPAN / cycle_count], rtol=0.005)
