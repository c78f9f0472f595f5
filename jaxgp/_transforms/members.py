"""Pytrees whose arrays have a leading axis over members, such as one posterior for each target."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
from jaxtyping import PyTree

T = TypeVar("T")


def map_members(fn: Callable[..., Any], *stacked: PyTree) -> Any:
    """Apply `fn` to one member at a time, and stack its array outputs. It is traced once, and needs one's memory."""
    arrays, static = eqx.partition(stacked, eqx.is_array)
    static_outputs = []

    def call_on_arrays(member: PyTree) -> PyTree:
        outputs, static_output = eqx.partition(fn(*eqx.combine(member, static)), eqx.is_array)
        static_outputs.append(static_output)
        return outputs

    return eqx.combine(jax.lax.map(call_on_arrays, arrays), static_outputs[0])


def take_member(stacked: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, stacked)


def get_member_shapes(stacked: T) -> T:
    """Return one member with a `ShapeDtypeStruct` for each array, which costs no work on the device."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) if _has_shape(leaf) else leaf, stacked
    )


def _has_shape(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
