"""Factorizations through LAPACK or cuSOLVER, guarded against a deadlock.

On a CPU, a batched LAPACK call waits for XLA's other threads, so as many simultaneous calls as there are cores never
return (jaxlib 0.10 to 0.12). Under `vmap`, the functions here therefore loop over the batch on a CPU.
"""

from collections.abc import Callable

import jax
from jaxtyping import Array

from .._utils.device import get_policy, is_on_mesh
from .._utils.typing import Square
from .diagonal import eye


def compute_cholesky(K: Square) -> Square:
    """Return the lower Cholesky factor, which is NaN unless `K` is positive definite."""
    # The transpose of a symmetric matrix already has LAPACK's column-major layout.
    return _call_unbatched(lambda K: jax.lax.linalg.cholesky(K.T, symmetrize_input=False), K)


def invert_lower(L: Square) -> Square:
    """Return the inverse X of a lower-triangular `L` by solving X L = I, which keeps the residual X L − I small."""
    return _call_unbatched(lambda L: jax.lax.linalg.triangular_solve(L, eye(len(L)), lower=True), L)


def map_systems(fn: Callable[..., Array], *operands: Array) -> Array:
    """Map `fn` over the first axis of `operands`, which on a CPU is a loop."""
    sequential_fn = jax.vmap(jax.custom_batching.sequential_vmap(fn))
    return jax.lax.platform_dependent(*operands, cpu=sequential_fn, default=jax.vmap(fn))


def _call_unbatched(fn: Callable[[Square], Square], matrix: Square) -> Square:
    if is_on_mesh(matrix):
        return fn(matrix)
    sequential_fn = jax.custom_batching.sequential_vmap(fn)
    if get_policy().is_cpu:
        return sequential_fn(matrix)
    # Inside the caller's `jit`, committed arguments can still place the program on a CPU.
    return jax.lax.platform_dependent(matrix, cpu=sequential_fn, default=fn)
