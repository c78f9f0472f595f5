"""Exact inference, in O(n³) time and O(n²) memory (Rasmussen and Williams, 2006, sections 2.2 and 5.4)."""

import math
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _linalg as linalg
from .._data.dataset import Dataset
from .._data.memmap import AnyDataset
from .._data.padding import count_combined_rows, get_bucket_size, pad_rows
from .._data.sharding import replicate_dataset
from .._transforms.chunked_vmap import with_chunked_vmap
from .._utils.device import check_memory
from .._utils.module import replace
from .._utils.precision import float64, numerical_defaults
from .._utils.typing import Mask, RowValues, Scalar
from ..kernels import AbstractKernel
from ..means import Mean
from .conditional import LatentPosterior, PriorFactorization
from .observations import fold_weights
from .update_state import AbstractUpdateState

_ROUNDING_FACTOR = 10
"""The diagnostic fires once rounding can move the mean by a tenth of the noise standard deviation."""

Covariance = Float[Array, "n n"]


def compute_objective(
    kernel: AbstractKernel, mean: Mean, noise_variance: Scalar, data: Dataset, gram: Covariance | None = None
) -> Scalar:
    """Return log N(y | mean, K + diag(noise)). `gram` is K, if the caller has a faster way to it."""
    data, log_constants = fold_weights(noise_variance, data)
    covariance, residual, masked_variance = _build_system(kernel, mean, noise_variance, data.fill_masked_rows(), gram)
    masked_log_determinant = (len(data) - data.valid_row_count) * jnp.log(masked_variance)
    constant = 0.5 * (math.log(2 * math.pi) * data.valid_row_count - masked_log_determinant)
    return _compute_log_density(covariance, residual) - constant + float64(log_constants).sum()


def _build_system(
    kernel: AbstractKernel, mean: Mean, noise_variance: Scalar, data: Dataset, gram: Covariance | None = None
) -> tuple[Covariance, RowValues, Scalar]:
    """Return the covariance of y, its residual, and the variance of masked rows, which become independent zeros."""
    remedy = "gp.SparseGP.from_data(X, y) needs memory only for the data."
    check_memory(5 * len(data) ** 2, f"An exact GP with a {len(data):,} × {len(data):,} kernel matrix", remedy)
    covariance = linalg.add_diagonal(
        kernel.gram(data.X) if gram is None else gram, data.get_noise_variances(noise_variance)
    )
    masked_variance = float64(1)
    if data.mask is not None:
        # The mean of the other variances keeps the jitter independent of the masked rows and of the units.
        total = jax.lax.stop_gradient(jnp.where(data.mask, linalg.get_diagonal(covariance), 0).sum())
        masked_variance = jnp.where(total > 0, total / jnp.maximum(data.valid_row_count, 1), 1)
        covariance = jnp.where(data.mask[:, None] & data.mask, covariance, masked_variance * linalg.eye(len(data)))
    return covariance, jnp.where(data.row_mask, data.y - mean.values(data.X), 0), masked_variance


def _evaluate_log_density(covariance: Covariance, residual: RowValues) -> tuple[Scalar, Covariance, RowValues]:
    """Return the log density without its constant, L⁻¹, and α = K⁻¹ r."""
    inverse_cholesky, _ = linalg.factorize(covariance)
    whitened_residual = inverse_cholesky @ residual
    value = -0.5 * (whitened_residual @ whitened_residual + linalg.compute_log_determinant(inverse_cholesky))
    return value, inverse_cholesky, whitened_residual @ inverse_cholesky


@jax.custom_jvp
def _compute_log_density(covariance: Covariance, residual: RowValues) -> Scalar:
    return _evaluate_log_density(covariance, residual)[0]


@_compute_log_density.defjvp
@numerical_defaults()
def _compute_log_density_jvp(
    primals: tuple[Covariance, RowValues], tangents: tuple[Covariance, RowValues]
) -> tuple[Scalar, Scalar]:
    # The gradient with respect to K is ½ (α αᵀ − K⁻¹), which takes one product, against five through Cholesky.
    value, inverse_cholesky, alpha = _evaluate_log_density(*primals)
    grad_covariance = 0.5 * (jnp.outer(alpha, alpha) - linalg.compute_inverse(inverse_cholesky))
    return value, (grad_covariance * tangents[0]).sum() - alpha @ tangents[1]


def condition(kernel: AbstractKernel, mean: Mean, noise_variance: Scalar, data: Dataset) -> LatentPosterior:
    def compute_latent() -> LatentPosterior:
        filled = data.fill_masked_rows()
        covariance, residual, _ = _build_system(kernel, mean, noise_variance, filled)
        inverse_cholesky, jitter = linalg.factorize(covariance, backward_stable=True)
        inverse_cholesky = inverse_cholesky * float64(data.row_mask)
        jitter_offset = linalg.compute_jitter_offset(linalg.get_diagonal(covariance), jitter)
        offset = filled.get_noise_variances(noise_variance) + jitter_offset
        prior = PriorFactorization(kernel, mean, filled.X, inverse_cholesky, offset, jitter)
        return LatentPosterior(prior, (inverse_cholesky @ residual)[None], None)

    return with_chunked_vmap(compute_latent, len(data) ** 2)


def fill_optional_columns(data: Dataset) -> Dataset:
    """Give `data` a mask and known noise, so that updates with or without those keep its pytree structure."""
    return replace(data, noise=data.get_noise_variances(float64(0)), mask=data.row_mask)


class ExactUpdateState(AbstractUpdateState):
    """The training rows. New rows are written over masked ones."""

    data: Dataset
    has_fixed_capacity: bool = eqx.field(static=True, default=False)
    has_inducing_inputs: ClassVar[bool] = False

    @property
    def input_mask(self) -> Mask | None:
        return self.data.mask

    def reserve_rows(self, data: AnyDataset) -> Self:
        assert isinstance(data, Dataset)
        capacity, required = len(self.data), count_combined_rows(self.data, data)
        if required is None:
            required = capacity if self.has_fixed_capacity else capacity + len(data)
        else:
            if self.has_fixed_capacity and required > capacity:
                raise ValueError(f"The update needs {required} rows, but the posterior has capacity={capacity}.")
            required = required if required <= capacity else get_bucket_size(required)
        return self if required <= capacity else replace(self, data=pad_rows(self.data, required))

    def update(
        self, prior: PriorFactorization, noise_variance: Scalar, data: AnyDataset
    ) -> tuple[Self, LatentPosterior]:
        assert isinstance(data, Dataset)
        data, _ = fold_weights(noise_variance, replicate_dataset(data))
        old, new = fill_optional_columns(self.data), fill_optional_columns(data)
        # The j-th unmasked new row goes to the j-th masked row. An index past the end writes nothing.
        free_counts, ranks = (jnp.cumsum(mask, dtype=jnp.int32) for mask in (~old.row_mask, new.row_mask))
        indices = jnp.where(new.row_mask, jnp.searchsorted(free_counts, ranks, method="compare_all"), len(old))
        X, y, noise, mask = (
            column.at[indices].set(values, mode="drop")
            for column, values in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        )
        noise = jnp.where(ranks[-1] > free_counts[-1], jnp.nan, noise)  # A traced overflow cannot raise an error.
        combined = replace(old, X=X, y=y, noise=noise, mask=mask)
        return replace(self, data=combined), condition(prior.kernel, prior.mean, noise_variance, combined)

    def compute_leave_one_out(
        self, latent: LatentPosterior, noise_variance: Scalar, data: AnyDataset
    ) -> tuple[RowValues, RowValues]:
        assert isinstance(data, Dataset)
        variance = 1 / jnp.where(data.row_mask, (latent.prior.inverse_cholesky**2).sum(0), 1)
        return data.y - latent.representer_weights[0] * variance, variance

    def compute_jitter_variance(self, prior: PriorFactorization) -> Scalar:
        # Rounding perturbs each entry of K by eps · k(x, x), which acts like a jitter of about √n times that.
        rounding = math.ulp(1) * jnp.sqrt(self.data.valid_row_count) * _ROUNDING_FACTOR
        X = prior.conditioning_inputs[:, : prior.num_features]
        return jnp.maximum(prior.jitter, rounding) * prior.kernel.variances(X).max()
