"""Factorizations, and products that skip the zeros of triangular matrices.

A covariance K = L Lᵀ is held as its inverse Cholesky factor L⁻¹, because XLA's matrix product runs several times
faster than its triangular solve.
"""

from .cholesky import compute_inverse_cholesky
from .diagonal import add_diagonal, clip_negative, eye, get_diagonal
from .jitter import (
    compute_gram_cotangent,
    compute_jitter_offset,
    compute_jittered_cholesky,
    factorize,
    factorize_without_jitter,
    retry_factorization,
)
from .triangular import (
    assemble_symmetric,
    compute_inverse,
    compute_log_determinant,
    compute_lower_blocks,
    compute_squared_norms,
    get_row_blocks,
    materialize_transpose,
    matmul_lower,
    matmul_upper,
    symmetrize_lower,
)

__all__ = [
    "add_diagonal",
    "assemble_symmetric",
    "clip_negative",
    "compute_gram_cotangent",
    "compute_inverse",
    "compute_inverse_cholesky",
    "compute_jitter_offset",
    "compute_jittered_cholesky",
    "compute_log_determinant",
    "compute_lower_blocks",
    "compute_squared_norms",
    "eye",
    "factorize",
    "factorize_without_jitter",
    "get_diagonal",
    "get_row_blocks",
    "materialize_transpose",
    "matmul_lower",
    "matmul_upper",
    "retry_factorization",
    "symmetrize_lower",
]
