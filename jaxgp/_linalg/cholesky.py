"""The inverse Cholesky factor, by the route that suits the device and the size."""

import jax.numpy as jnp

from .._utils.device import get_policy
from .._utils.typing import Square
from .cpu_cholesky import compute_blocked_inverse_cholesky
from .lapack import compute_cholesky, invert_lower

_MAX_DIRECT_INVERSE_SIZE = 512


def compute_inverse_cholesky(K: Square, *, backward_stable: bool = False) -> Square:
    """Return L⁻¹, where L Lᵀ = `K`. Its last entry is NaN unless `K` is positive definite.

    With `backward_stable`, one triangular solve inverts L. That is slower than matrix products on a CPU, but keeps
    L⁻¹ L − I small at any condition number, which predictions from nearly noiseless data need.
    """
    if backward_stable:
        return invert_lower(compute_cholesky(K))
    if len(K) <= get_policy().max_blocked_cholesky_size:
        return compute_blocked_inverse_cholesky(K)
    return _invert_recursively(compute_cholesky(K))


def _invert_recursively(L: Square) -> Square:
    """Invert the two diagonal blocks, so that most of the work is in matrix products."""
    if len(L) <= _MAX_DIRECT_INVERSE_SIZE:
        return invert_lower(L)
    half = len(L) // 2
    top, bottom = _invert_recursively(L[:half, :half]), _invert_recursively(L[half:, half:])
    corner = -bottom @ (L[half:, :half] @ top)
    return jnp.block([[top, jnp.zeros_like(corner.T)], [corner, bottom]])
