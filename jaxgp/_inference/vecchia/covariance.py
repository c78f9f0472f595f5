"""The joint covariance of the errors that remain when each test input is predicted from its own neighbors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..._data.dataset import Dataset
from ..._utils.device import get_policy
from .conditionals import ConditionedRows, VecchiaPrior


def compute_error_covariance(
    prior: VecchiaPrior, rows: ConditionedRows, coefficients: Float[Array, "n set_size"], data: Dataset
) -> Float[Array, "n n"]:
    """Return the prior covariance of the errors f(xᵢ) − bᵢᵀ y_N, given their `Conditionals.coefficients`.

    It is W C Wᵀ, where C is the covariance of the test inputs and all their neighbors, and row i of W holds −bᵢ and 1.
    It is therefore positive semidefinite for any weights. C is computed one block of rows at a time.
    """
    row_count, size = len(rows), min(len(data), rows.neighbors.size)
    indices = jnp.maximum(rows.neighbors, 0)
    distinct = jnp.unique(indices, size=size, fill_value=len(data) - 1) if size else indices.ravel()
    neighbors = data.take(distinct)
    X = jnp.concatenate([rows.X, neighbors.X])
    diagonal = prior.kernel.variances(X).at[row_count:].add(prior.compute_noise(neighbors))
    own_columns = jnp.arange(row_count, dtype=jnp.int32)[:, None]
    columns = jnp.hstack([row_count + jnp.searchsorted(distinct, indices), own_columns])
    block_size = min(max(get_policy().chunk_elements // len(X), 16), len(X))

    @jax.checkpoint
    def compute_block_term(start: Int[Array, ""]) -> Float[Array, "n n"]:
        block = start + jnp.arange(block_size, dtype=jnp.int32)
        C = prior.kernel.cross(X[jnp.minimum(block, len(X) - 1)], X).T
        C = jnp.where(jnp.arange(len(X))[:, None] == block, diagonal[:, None], C)
        W = jnp.zeros((row_count, block_size), jnp.float64)
        W = W.at[own_columns, jnp.where(columns < start, block_size, columns - start)].add(coefficients, mode="drop")
        return (coefficients[:, :, None] * C[columns]).sum(1) @ W.T

    def add_block(total: Array, start: Int[Array, ""]) -> tuple[Array, None]:
        # Test inputs that share neighbors leave the last blocks unused.
        return jax.lax.cond(start <= columns.max(), lambda: total + compute_block_term(start), lambda: total), None

    zeros = jnp.zeros((row_count, row_count), jnp.float64)
    covariance, _ = jax.lax.scan(add_block, zeros, jnp.arange(0, len(X), block_size, jnp.int32))
    return (covariance + covariance.T) / 2
