"""Diagonals of matrices."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._utils.typing import Square


def eye(size: int) -> Square:
    return jnp.eye(size, dtype=jnp.float64)


@jax.custom_jvp
def get_diagonal(matrix: Float[Array, "*batch m m"]) -> Float[Array, "*batch m"]:
    """Return the diagonal as a strided slice, which compiles faster than the gather of `jnp.diagonal`."""
    *batch, size, _ = matrix.shape
    return jax.lax.slice_in_dim(matrix.reshape(*batch, size * size), 0, size * size, size + 1, -1)


@get_diagonal.defjvp
def _get_diagonal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The transpose of a masked sum fuses with its consumers, where that of a slice would be a matrix of its own.
    (tangent,) = tangents
    is_diagonal = jnp.broadcast_to(jnp.eye(tangent.shape[-1], dtype=bool), tangent.shape)
    return get_diagonal(*primals), jnp.where(is_diagonal, tangent, 0).sum(-1)


def add_diagonal(matrix: Square, entries: ArrayLike) -> Square:
    """Return `matrix + diag(entries)` without an identity matrix, which XLA would hoist out of a loop and store."""
    return jnp.where(jnp.eye(len(matrix), dtype=bool), matrix + jnp.reshape(entries, (1, -1)), matrix)


def clip_negative(variance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Set variances that rounding made negative to zero. Unlike `maximum`, this has derivative 1 at exactly zero."""
    return jnp.where(variance < 0, 0, variance)
