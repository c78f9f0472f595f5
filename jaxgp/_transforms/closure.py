"""Closure conversion, which custom derivative and batching rules need to see every traced dependency."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, PyTree

from .._utils.precision import is_traced


def closure_convert(fn: Callable[..., PyTree], *example_args: Any) -> tuple[Callable[..., PyTree], list[Array]]:
    """Return `(pure_fn, tracers)` such that `pure_fn(tracers, *args) == fn(*args)`, for args like `example_args`.

    `jax.closure_convert` leaves batched values in the closure, and equinox's version narrows float64 to float32 with
    x64 off (JAX 0.10 to 0.12).
    """
    closed_jaxpr, output_shapes = jax.make_jaxpr(fn, return_shape=True)(*example_args)
    jaxpr, output_structure = closed_jaxpr.jaxpr, jax.tree.structure(output_shapes)
    constants = [None if is_traced(value) else value for value in closed_jaxpr.consts]

    def pure_fn(tracers: list[Array], *args: Any) -> PyTree:
        remaining_tracers = iter(tracers)
        values = [next(remaining_tracers) if value is None else value for value in constants]
        return jax.tree.unflatten(output_structure, jax.core.eval_jaxpr(jaxpr, values, *jax.tree.leaves(args)))

    return pure_fn, [value for value in closed_jaxpr.consts if is_traced(value)]
