"""The solution of many small positive definite systems."""

import jax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float

from ..._linalg.lapack import compute_cholesky, map_systems


def solve_positive_definite(K: Float[Array, "n k k"], right_side: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """Return K⁻¹ `right_side` for each system. Derivatives reuse the Cholesky factors."""
    # A row-major Lᵀ has the layout of LAPACK's column-major L.
    upper = map_systems(lambda K: compute_cholesky(K).T, jax.lax.stop_gradient(K))

    def solve(_: object, right_side: Array) -> Array:
        return map_systems(lambda upper, vector: cho_solve((upper.T, True), vector), upper, right_side)

    solution: Array = jax.lax.custom_linear_solve(lambda x: (K * x[:, None]).sum(2), right_side, solve, symmetric=True)
    return solution
