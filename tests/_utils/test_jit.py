import gc
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import assert_allclose

import jaxgp as gp
from jaxgp._utils import jit


def test_jit_compile_distinguishes_equal_static_values_of_different_types():
    get_type_name = jit.jit_compile(lambda value: type(value).__name__)
    assert [get_type_name(value) for value in (1, 1.0, True)] == ["int", "float", "bool"]


def test_jit_compile_works_on_constants_inside_another_jit():
    double, constant = jit.jit_compile(lambda x: 2 * x), gp.asarray([1.0, 2.0])
    assert_allclose([double(constant), jax.jit(lambda: double(constant))()], [[2, 4], [2, 4]])


def test_compile_in_background_serves_the_later_call(compilations):
    triple, x = jit.jit_compile(lambda x: 3 * x), gp.asarray([1.0, 2.0])
    compilations.clear()
    jit.compile_in_background(triple, x)
    assert_allclose(triple(x), [3, 6])
    assert len(compilations) == 1


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's memory maps")
def test_evicted_programs_release_their_memory_maps(on_cpu):
    def count_maps():
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    def minimize_with_new_optimizers(count):
        for _ in range(count):
            gp.minimize(lambda x: (x**2).sum(), np.ones(2), optimizer=optax.sgd(0.1), max_steps=1)

    minimize_with_new_optimizers(1)
    jit._get_cached_program.cache_clear()
    before = count_maps()
    minimize_with_new_optimizers(4)
    retained = count_maps() - before
    jit._get_cached_program.cache_clear()
    assert jit._get_cached_program.cache_info().maxsize and count_maps() - before < retained / 4
