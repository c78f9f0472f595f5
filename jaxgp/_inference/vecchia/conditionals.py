"""The conditional of a row on its neighbors N, under the residual covariance R = K − Q + σ²I.

With aᵢ = L⁻¹ k(Z, xᵢ) and rᵢ = yᵢ − mean(xᵢ) (Gyger, Furrer and Sigrist, 2025):

    bᵢ = R_NN⁻¹ R_Ni      λᵢ = Rᵢᵢ − R_iN bᵢ      ãᵢ = aᵢ − A_N bᵢ      r̃ᵢ = rᵢ − bᵢᵀ r_N

Given the whitened inducing values v, the r̃ᵢ are independent N(ãᵢᵀ v, λᵢ).
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ... import _linalg as linalg
from ..._data.chunking import reduce_chunks
from ..._data.dataset import Dataset
from ..._utils.device import get_policy
from ..._utils.module import Module
from ..._utils.typing import CrossCovariance, InducingInputs, RowValues, Scalar, Square
from ...kernels import AbstractKernel
from ...means import Mean
from ..functionals import AbstractFunctional
from .local_solve import solve_positive_definite
from .search import MISSING

T = TypeVar("T")

MIN_RELATIVE_NOISE = 1e-10
"""The smallest noise variance relative to k(x, x), which keeps R_NN positive definite at duplicated inputs."""


class ConditionedRows(Dataset):
    """Rows, each with the indices of its neighbors among the training rows."""

    neighbors: Int[Array, "n k"] = eqx.field(kw_only=True)
    sampling_weights: RowValues | None = None
    """The factor on each row's log density, if the rows are a sample."""

    @property
    def row_factors(self) -> RowValues:
        return jnp.ones_like(self.X[:, 0]) if self.sampling_weights is None else self.sampling_weights


class Conditionals(NamedTuple):
    """For rows without targets, `residual` is that of y = 0, and `variance` excludes the row's own noise."""

    whitened: CrossCovariance
    """ã"""
    residual: RowValues
    """r̃"""
    variance: RowValues
    """λ"""
    coefficients: Float[Array, "n set_size"]
    """−b followed by 1: the linear combination of the neighbors and the row that gives ã and r̃."""
    row_factors: RowValues


class VecchiaPrior(Module):
    """A prior over observations, with its factorized covariance at m inducing inputs, where m may be zero."""

    kernel: AbstractKernel
    mean: Mean
    noise_variance: Scalar
    inducing_inputs: InducingInputs
    inverse_cholesky: Square
    jitter: Scalar

    @classmethod
    def from_inducing(
        cls, kernel: AbstractKernel, mean: Mean, noise_variance: Scalar, Z: InducingInputs, jitter: float
    ) -> Self:
        factorization = linalg.factorize(kernel.gram(Z), jitter) if len(Z) else (Z[:, :0], 0 * noise_variance)
        return cls(kernel, mean, noise_variance, Z, *factorization)

    def count_row_elements(self, num_neighbors: int) -> int:
        """Return the size of the largest array that one row's conditional needs."""
        return (num_neighbors + 1) * max(num_neighbors + 1, len(self.inducing_inputs))

    def get_chunk_size(self, rows: ConditionedRows) -> int:
        return max(get_policy().chunk_elements // 2 // self.count_row_elements(rows.neighbors.shape[1]), 1)

    def compute_noise(self, rows: Dataset) -> RowValues:
        """Return each row's noise variance, raised to `MIN_RELATIVE_NOISE` if it is lower."""
        minimum = MIN_RELATIVE_NOISE * self.kernel.variances(rows.X)
        return jnp.maximum(rows.get_noise_variances(self.noise_variance), minimum)

    def map_conditionals(
        self,
        fn: Callable[[Conditionals], T],
        rows: ConditionedRows,
        data: Dataset,
        functional: AbstractFunctional | None = None,
    ) -> T:
        """Return `fn` of the conditionals of `rows`, one chunk at a time. Its outputs have the row axis first."""
        outputs: T = reduce_chunks(
            lambda chunk: (None, fn(self.compute_conditionals(chunk, data, functional))),
            rows,
            self.get_chunk_size(rows),
        )[1]
        return outputs

    def compute_conditionals(
        self, rows: Dataset, data: Dataset, functional: AbstractFunctional | None = None
    ) -> Conditionals:
        """Condition f, or `functional`, at one chunk of `rows` on the neighbors in `data`, which must be finite."""
        assert isinstance(rows, ConditionedRows)
        row_count, k = rows.neighbors.shape
        is_present = rows.neighbors != MISSING
        neighbors = data.take(jnp.maximum(rows.neighbors, 0).ravel())
        neighbor_noise = self.compute_noise(neighbors).reshape(row_count, k)
        neighbor_residual = (neighbors.y - self.mean.values(neighbors.X)).reshape(row_count, k)

        # Each row comes after its neighbors, so that one Gram matrix holds K_NN, K_Ni and Kᵢᵢ.
        X = jnp.concatenate([neighbors.X.reshape(row_count, k, rows.num_features), rows.X[:, None]], 1)
        R = jax.vmap(self.kernel.gram)(X)
        kernel, mean, own_inputs = self.kernel, self.mean, rows.X
        if functional is not None:
            kernel, mean, own_inputs = functional(kernel, mean, own_inputs)
            K_Ni = jax.vmap(kernel.cross)(X[:, :k], own_inputs[:, None])[..., 0] if k else R[:, 0, :0]
            R = R.at[:, k].set(jnp.column_stack([K_Ni, kernel.variances(own_inputs)]))
        A = jnp.zeros((row_count, k + 1, 0), jnp.float64)
        if len(self.inducing_inputs):
            Kuf = self.kernel.cross(self.inducing_inputs, X.reshape(-1, rows.num_features))
            if functional is not None:
                Kuf = Kuf.at[:, k :: k + 1].set(kernel.cross(self.inducing_inputs, own_inputs))
            A = linalg.matmul_lower(self.inverse_cholesky, Kuf).T.reshape(row_count, k + 1, -1)
            R -= A @ A.mT

        # A missing neighbor becomes an independent variable, whose weight is zero.
        diagonal = jnp.where(is_present, neighbor_noise, 1)[:, None] * linalg.eye(k)
        R_NN = jnp.where(is_present[:, None] & is_present[:, :, None], R[:, :k, :k], 0) + diagonal
        R_Ni = jnp.where(is_present, R[:, k, :k], 0)
        weights = solve_positive_definite(R_NN, R_Ni) if k else R_Ni

        variance = linalg.clip_negative(R[:, k, k] - (weights * R_Ni).sum(1))
        residual = -mean.values(own_inputs) - (weights * neighbor_residual).sum(1)
        if rows.y is not None:
            residual, variance = residual + rows.y, variance + self.compute_noise(rows)
        coefficients = jnp.hstack([-weights, jnp.ones((row_count, 1), jnp.float64)])
        return Conditionals(
            jnp.einsum("nk,nkm->mn", coefficients, A), residual, variance, coefficients, rows.row_factors
        )
