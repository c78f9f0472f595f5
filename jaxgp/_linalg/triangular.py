"""Products that skip the zeros of triangular operands and the repeated half of symmetric results."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._utils.device import get_policy
from .._utils.typing import Square
from .diagonal import get_diagonal

_MIN_SPLIT_SIZE = 192
_BLOCK_SIZE = 256


def get_row_blocks(size: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of each block of rows. Matrices below `_MIN_SPLIT_SIZE` rows are not split."""
    block_count = 1 if size < _MIN_SPLIT_SIZE else max(size // _BLOCK_SIZE, 2)
    block_count = min(block_count, get_policy().max_triangular_blocks)
    return list(itertools.pairwise(size * index // block_count for index in range(block_count + 1)))


def materialize_transpose(matrix: Float[Array, "*batch m n"]) -> Float[Array, "*batch n m"]:
    """Return the transpose laid out in memory. A transposed left operand would take a slower product routine."""
    return jax.lax.optimization_barrier(matrix.mT)


def matmul_lower(lower: Float[Array, "*batch m m"], B: Float[Array, "m n"]) -> Float[Array, "*batch m n"]:
    """Return `lower @ B`, for a lower-triangular matrix."""
    return jnp.concatenate(_multiply_row_blocks(lower, B), -2)


def compute_squared_norms(lower: Float[Array, "*batch m m"], B: Float[Array, "m n"]) -> Float[Array, "*batch n"]:
    """Return the squared norm of each column of `lower @ B`. XLA shares the products with `matmul_lower`."""
    return functools.reduce(jnp.add, ((block**2).sum(-2) for block in _multiply_row_blocks(lower, B)))


def _multiply_row_blocks(lower: Array, B: Array) -> list[Array]:
    return [lower[..., start:stop, :stop] @ B[:stop] for start, stop in get_row_blocks(len(B))]


def matmul_upper(upper: Square, B: Float[Array, "m n"]) -> Float[Array, "m n"]:
    """Return `upper @ B`, for an upper-triangular matrix."""
    upper = jax.lax.optimization_barrier(upper)  # It is often a transpose: see `materialize_transpose`.
    return jnp.concatenate([upper[start:stop, start:] @ B[start:] for start, stop in get_row_blocks(len(B))])


def compute_lower_blocks(A: Float[Array, "m n"], B: Float[Array, "m n"]) -> list[Array]:
    """Return the row blocks of a symmetric `A @ B.T`, each up to the diagonal. They can be summed over chunks."""
    return [A[start:stop] @ B[:stop].T for start, stop in get_row_blocks(len(A))]


def assemble_symmetric(lower_blocks: Sequence[Array]) -> Square:
    """Return the symmetric matrix with the row blocks that `compute_lower_blocks` gives."""
    rows = []
    for index, block in enumerate(lower_blocks):
        stop = block.shape[1]
        rows.append([block, *(later[:, stop - len(block) : stop].T for later in lower_blocks[index + 1 :])])
    return jnp.block(rows)


def symmetrize_lower(matrix: Square) -> Square:
    """Return the symmetric matrix with the lower triangle of `matrix`."""
    return jnp.where(jnp.tri(len(matrix), dtype=bool), matrix, matrix.T)


def compute_inverse(inverse_cholesky: Square) -> Square:
    """Return K⁻¹ = L⁻ᵀ L⁻¹."""
    upper, blocks = materialize_transpose(inverse_cholesky), get_row_blocks(len(inverse_cholesky))
    return assemble_symmetric([upper[start:stop, start:] @ inverse_cholesky[start:, :stop] for start, stop in blocks])


def compute_log_determinant(inverse_cholesky: Float[Array, "*batch m m"]) -> Float[Array, "*batch"]:
    """Return log |K|, from L⁻¹."""
    return -2 * jnp.log(jnp.abs(get_diagonal(inverse_cholesky))).sum(-1)
