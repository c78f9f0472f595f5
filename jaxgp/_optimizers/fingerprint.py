"""Hashes of pytrees and of traced functions that are equal across processes."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import Array, PyTree

from .._data.memmap import BLOCK_SIZE, MemmapDataset
from .._utils.jit import jit_compile
from .._utils.precision import numerical_defaults
from .hosts import all_gather

_read_block = jit_compile(lambda data, block_index: data.read_block(block_index))


def hash_tree(tree: PyTree) -> str:
    """Hash the structure and the values of `tree`, including data on disk or on other hosts."""
    return _hash_chunks(_serialize_tree(tree)).hex()


def hash_function(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """Hash the operations and constants of `function`, traced at the shapes of `arguments`."""
    with numerical_defaults():
        jaxpr = jax.make_jaxpr(function)(*arguments)
    return _hash_chunks(_serialize_jaxpr(jaxpr)).hex()


def to_numpy(array: Array | np.ndarray) -> np.ndarray:
    """Copy an array to the host. A typed PRNG key is converted to its key data."""
    return np.asarray(jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array)


def _hash_chunks(chunks: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


def _serialize_repr(value: object) -> bytes:
    """Memory addresses differ between processes, so they are removed."""
    return re.sub(r"0x[0-9a-fA-F]+", "", repr(value)).encode()


def _serialize_tree(tree: PyTree) -> Iterator[bytes]:
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, MemmapDataset))
    yield _serialize_repr(structure)
    for leaf in leaves:
        if isinstance(leaf, MemmapDataset):
            for block_index in range(-(-len(leaf) // BLOCK_SIZE)):
                yield from _serialize_tree(_read_block(leaf, np.int32(block_index)))
        elif isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            local_digest = _hash_chunks(_serialize_tree([shard.data for shard in leaf.addressable_shards]))
            yield all_gather(np.frombuffer(local_digest, np.uint8), leaf).tobytes()
        elif eqx.is_array(leaf):
            yield _serialize_repr((leaf.shape, leaf.dtype))
            yield to_numpy(leaf).tobytes()
        else:
            yield _serialize_repr(leaf)


def _serialize_jaxpr(program: Any) -> Iterator[bytes]:
    """The printed form of a jaxpr omits array constants and depends on JAX's tracing caches."""
    yield from _serialize_tree(list(getattr(program, "consts", ())))
    jaxpr = getattr(program, "jaxpr", program)
    indices = {variable: index for index, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def serialize_operands(operands: Iterable[Any]) -> Iterator[bytes]:
        for operand in operands:
            yield np.asarray(operand.val).tobytes() if isinstance(operand, Literal) else b"%d," % indices[operand]

    for equation in jaxpr.eqns:
        yield equation.primitive.name.encode()
        yield from serialize_operands(equation.invars)
        for value in jax.tree.leaves(equation.params):
            if isinstance(value, Jaxpr | ClosedJaxpr):
                yield from _serialize_jaxpr(value)
            elif isinstance(value, int | float | str | np.dtype):
                yield _serialize_repr(value)
        for variable in equation.outvars:
            indices[variable] = len(indices)
    yield from serialize_operands(jaxpr.outvars)
