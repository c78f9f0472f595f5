"""A blocked inverse Cholesky factorization that gives LAPACK only small matrices.

OpenBLAS uses threads to factorize 128 rows or to solve with 32. They then busy-wait for 0.1 s and compete with XLA's
threads, which slows a whole training step.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._utils.typing import Square
from .lapack import compute_cholesky, invert_lower

_MAX_BLOCK_SIZE = 31


def compute_blocked_inverse_cholesky(K: Square) -> Square:
    """Return L⁻¹ by left-looking elimination of [K; I] to [L; L⁻ᵀ], one block of columns at a time.

    The elimination is in place: a row holds L until its own block is reached, and L⁻ᵀ afterwards.
    """
    if len(K) <= _MAX_BLOCK_SIZE:
        return invert_lower(compute_cholesky(K))
    block_count = -(-len(K) // _MAX_BLOCK_SIZE)
    block_size = -(-len(K) // block_count)
    indices = jnp.arange(block_count * block_size)
    is_padding_diagonal = (indices[:, None] == indices) & (indices >= len(K))
    padded = jnp.where(is_padding_diagonal, 1, jnp.pad(K, (0, len(indices) - len(K))))

    def eliminate_block(block_index: Int[Array, ""], matrix: Array) -> Array:
        start = block_index * block_size
        rows_of_L = jnp.where(indices < start, jax.lax.dynamic_slice_in_dim(matrix, start, block_size), 0)
        columns = jax.lax.dynamic_slice_in_dim(matrix, start, block_size, 1) - matrix @ rows_of_L.T
        factor = compute_cholesky(jax.lax.dynamic_slice_in_dim(columns, start, block_size))
        inverse = invert_lower(factor)
        offsets = indices[:, None] - start
        columns = jnp.where((offsets >= 0) & (offsets < block_size), offsets == jnp.arange(block_size), columns)
        solved = columns @ inverse.T
        solved += (columns - solved @ factor.T) @ inverse.T  # One refinement makes this as accurate as a solve.
        # Clear the block's rows for L⁻ᵀ. Zeros that do not depend on `solved` would make XLA copy the matrix.
        matrix = jax.lax.dynamic_update_slice_in_dim(matrix, 0 * solved.T, start, 0)
        return jax.lax.dynamic_update_slice_in_dim(matrix, solved, start, 1)

    return jax.lax.fori_loop(0, block_count, eliminate_block, padded)[: len(K), : len(K)].T
