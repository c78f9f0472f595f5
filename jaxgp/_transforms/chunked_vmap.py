"""Batching rules that bound the memory of `vmap` and keep its conditionals lazy."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from .._utils.device import get_vmap_chunk_size, is_on_mesh
from .._utils.typing import Flag
from .closure import closure_convert

T = TypeVar("T")


def with_chunked_vmap(compute: Callable[[], T], elements_per_member: int) -> T:
    """Return `compute()`. Under `vmap`, run only as many batch members at once as the device's policy allows.

    `elements_per_member` is the size of one member's largest intermediate array.
    """
    chunk_size = get_vmap_chunk_size(elements_per_member)
    if chunk_size is None:
        return compute()
    static_outputs = []

    def compute_arrays() -> PyTree:
        arrays, static = eqx.partition(compute(), eqx.is_array)
        static_outputs.append(static)
        return arrays

    pure_fn, tracers = closure_convert(compute_arrays)
    if is_on_mesh(tracers):  # A loop over a sharded batch would run every member on every device.
        return eqx.combine(pure_fn(tracers), static_outputs[0])
    chunked_fn = jax.custom_batching.custom_vmap(pure_fn)

    @chunked_fn.def_vmap
    def vmap_rule(batch_size: int, is_batched: list[PyTree], tracers: list[Any]) -> tuple[PyTree, PyTree]:
        mapped, shared = eqx.partition(tracers, is_batched[0])
        outputs = _map_in_chunks(lambda member: pure_fn(eqx.combine(member, shared)), mapped, batch_size, chunk_size)
        return outputs, jax.tree.map(lambda _: True, outputs)

    # `custom_vmap` has no reverse mode, so derivatives bypass it.
    differentiable_fn = jax.custom_jvp(chunked_fn)

    @differentiable_fn.defjvp
    def jvp_rule(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[PyTree, PyTree]:
        outputs, output_tangents = jax.jvp(pure_fn, primals, tangents)
        # JAX requires a JVP rule to batch its outputs along the same axes as the function does.
        return _batch_along_first_axis(outputs, primals), output_tangents

    return eqx.combine(differentiable_fn(tracers), static_outputs[0])


def _map_in_chunks(fn: Callable[[PyTree], PyTree], batch: PyTree, batch_size: int, chunk_size: int) -> PyTree:
    if chunk_size >= batch_size:
        return jax.vmap(fn)(batch)
    if chunk_size < 2:
        return jax.lax.map(fn, batch)
    # Equal chunks, padded with repeats, because a shorter last chunk would be compiled separately.
    chunk_count = -(-batch_size // chunk_size)
    chunk_size = -(-batch_size // chunk_count)
    indices = jnp.minimum(jnp.arange(chunk_count * chunk_size), batch_size - 1).reshape(chunk_count, chunk_size)
    outputs = jax.lax.map(jax.vmap(fn), jax.tree.map(lambda leaf: leaf[indices], batch))
    return jax.tree.map(lambda leaf: leaf.reshape(indices.size, *leaf.shape[2:])[:batch_size], outputs)


@jax.custom_batching.custom_vmap
def _broadcast_batch(outputs: PyTree, inputs: PyTree) -> PyTree:
    """Return `outputs`, batched along axis 0 under any `vmap` that batches `inputs`."""
    return outputs


_batch_along_first_axis = jax.custom_jvp(_broadcast_batch)
_batch_along_first_axis.defjvp(lambda primals, tangents: (_batch_along_first_axis(*primals), tangents[0]))


@_broadcast_batch.def_vmap
def _broadcast_batch_vmap_rule(
    batch_size: int, is_batched: list[PyTree], outputs: PyTree, inputs: PyTree
) -> tuple[PyTree, PyTree]:
    def broadcast(leaf: Array, leaf_is_batched: bool) -> Array:
        return leaf if leaf_is_batched else jnp.broadcast_to(leaf, (batch_size, *leaf.shape))

    outputs = jax.tree.map(broadcast, outputs, is_batched[0])
    return _broadcast_batch(outputs, inputs), jax.tree.map(lambda _: True, outputs)


@jax.custom_batching.custom_vmap
def any_in_batch(flag: Flag) -> Flag:
    """Return `flag`, or under `vmap` whether any member's is set. A `cond` on it then runs one branch, not both."""
    return flag


any_in_batch.def_vmap(lambda batch_size, is_batched, flag: (any_in_batch(flag.any()), False))
