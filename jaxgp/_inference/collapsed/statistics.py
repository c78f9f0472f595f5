"""The sufficient statistics through which data enter every collapsed approximation.

With L Lᵀ = Kuu, row i contributes aᵢ = L⁻¹ k(Z, xᵢ), its residual rᵢ = yᵢ − mean(xᵢ) and its variance λᵢ. Chunks,
masks, online updates, devices and files all reduce to adding these statistics.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ... import _linalg as linalg
from ..._data.chunking import reduce_chunks
from ..._data.dataset import Dataset
from ..._data.memmap import AnyDataset
from ..._utils.module import Module, replace
from ..._utils.precision import float64
from ..._utils.typing import CrossCovariance, InducingInputs, RowValues, Scalar, Square
from ...kernels import AbstractKernel
from ...means import Mean
from ..conditional import whiten
from .approximations import AbstractTraceApproximation, Approximation


class KernelTerms(NamedTuple):
    """What collapsed inference needs of one chunk of rows. The last three fields have a row for each target."""

    Kuf: CrossCovariance
    Kff_diagonal: RowValues
    residual: Float[Array, "*p n"]
    noise_variance: Float[Array, "*p n"]
    weights: Float[Array, "*p n"] | None = None


KernelTermsFn = Callable[[Dataset], KernelTerms]


def make_kernel_terms_fn(
    kernel: AbstractKernel, mean: Mean, Z: InducingInputs, noise_variance: Array, target_scale: Array | None = None
) -> KernelTermsFn:
    """With a `target_scale`, the terms are those of y / `target_scale`, so that all targets share one prior."""

    def compute_terms(chunk: Dataset) -> KernelTerms:
        residual = jnp.where(chunk.row_mask, chunk.y.T - mean.values(chunk.X).T, 0)
        noise = chunk.get_noise_variances(noise_variance).T
        if target_scale is not None:
            residual, noise = residual / target_scale[:, None], noise / target_scale[:, None] ** 2
        Kff_diagonal = jnp.where(chunk.row_mask, kernel.variances(chunk.X), 0)
        weights = None if chunk.weights is None else chunk.row_weights.T
        return KernelTerms(kernel.cross(Z, chunk.X), Kff_diagonal, residual, noise, weights)

    return compute_terms


def map_targets(fn: Callable[..., Any], has_target_axis: bool) -> Callable[..., Any]:
    """Vectorize `fn` over a leading axis of targets, if there is one. Values in its closure are computed only once."""
    return eqx.filter_vmap(fn) if has_target_axis else fn


class SufficientStatistics(Module):
    """Weighted sums over rows. In an objective of several targets, each has a leading axis over those."""

    precision_sum: Float[Array, "*p m m"] | list[Array]
    """Σ a aᵀ / λ. It is held as lower blocks until every chunk has been added."""
    information_vector: Float[Array, "*p m"]
    """Σ a r / λ"""
    squared_residual_sum: Float[Array, "*p"]
    """Σ r² / λ"""
    log_variance_sum: Float[Array, "*p"]
    """Σ log 2πλ"""
    penalty: Float[Array, "*p"]
    conditional_variance_sum: Float[Array, "*p"]
    """Σ d = tr(K − Q)"""
    clipped_variance_count: Float[Array, "*p"]
    """How many rows had a d that rounding made negative. If only a chunk's total d is needed, all its rows count."""
    row_count: Float[Array, "*p"]


class OptimalVariationalDistribution(NamedTuple):
    """The optimal q(v) = N(`mean`, Rᵀ R) of the whitened inducing values v = L⁻¹ f(Z), and the objective there."""

    mean: Float[Array, " m"]
    covariance_factor: Square
    objective: Scalar


def is_homoscedastic(approximation: Approximation, data: AnyDataset) -> bool:
    """Return whether all rows share λ and the penalty's coefficient, so that only the total of d is needed."""
    return isinstance(approximation, AbstractTraceApproximation) and data.noise is None and data.weights is None


def accumulate_statistics(
    terms_fn: KernelTermsFn, inverse_cholesky: Square, approximation: Approximation, data: AnyDataset, chunk_size: int
) -> SufficientStatistics:
    """Pass over the rows once. Each chunk is whitened first, because summing Kuf Kfu can change the bound by a nat."""

    def process_chunk(chunk: Dataset) -> tuple[SufficientStatistics, None]:
        Kuf, Kff_diagonal, *target_terms = terms_fn(chunk)
        mask = float64(chunk.row_mask)
        A, conditional_variance = whiten(inverse_cholesky, Kuf * mask, Kff_diagonal)
        if is_homoscedastic(approximation, data):
            unscaled_blocks = linalg.compute_lower_blocks(A, A)
            trace = sum(linalg.get_diagonal(block[:, -len(block) :]).sum() for block in unscaled_blocks)
            # Giving every row the average d saves a pass over A.
            conditional_variance = jnp.broadcast_to(Kff_diagonal.sum() - trace, mask.shape) / jnp.maximum(mask.sum(), 1)

        def sum_rows(residual: RowValues, noise_variance: RowValues, weights: RowValues | None) -> SufficientStatistics:
            weights = mask if weights is None else weights
            variance, penalty = approximation.terms(noise_variance, linalg.clip_negative(conditional_variance))
            precision = weights / variance
            if is_homoscedastic(approximation, data):
                precision_blocks = [block / variance[0] for block in unscaled_blocks]
            else:
                precision_blocks = linalg.compute_lower_blocks(A * precision, A)
            return SufficientStatistics(
                precision_sum=precision_blocks,
                information_vector=A @ (residual * precision),
                squared_residual_sum=(residual**2 * precision).sum(),
                log_variance_sum=(weights * jnp.log(2 * math.pi * variance)).sum(),
                penalty=(weights * penalty).sum(),
                conditional_variance_sum=(weights * linalg.clip_negative(conditional_variance)).sum(),
                clipped_variance_count=(mask * (conditional_variance < 0)).sum(),
                row_count=weights.sum(),
            )

        return map_targets(sum_rows, has_target_axis)(*target_terms), None

    has_target_axis = data.num_targets is not None
    statistics, _ = reduce_chunks(process_chunk, data, chunk_size)
    precision_sum = map_targets(linalg.assemble_symmetric, has_target_axis)(statistics.precision_sum)
    return replace(statistics, precision_sum=precision_sum)


def compute_optimal_distribution(
    statistics: SufficientStatistics, *, retry: bool = True
) -> OptimalVariationalDistribution:
    """Integrate out the inducing values, whose posterior precision is I + Σ a aᵀ / λ.

    Its eigenvalues are at least 1, so the factorization fails only if they exceed about 10¹⁶. Training passes
    `retry=False` to save the jitter loop, and rejects such a step instead.
    """
    precision = linalg.add_diagonal(jnp.asarray(statistics.precision_sum, jnp.float64), 1)
    factor = linalg.factorize(precision)[0] if retry else linalg.factorize_without_jitter(precision)
    whitened_information = factor @ statistics.information_vector
    log_determinant = statistics.log_variance_sum + linalg.compute_log_determinant(factor)
    quadratic_form = statistics.squared_residual_sum - whitened_information @ whitened_information
    objective = -0.5 * (log_determinant + quadratic_form) - statistics.penalty
    return OptimalVariationalDistribution(whitened_information @ factor, factor, objective)
