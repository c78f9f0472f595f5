"""The gradient of the uncollapsed objective with respect to one chunk's kernel terms, at fixed q."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from ... import _linalg as linalg
from ..._transforms.chunked_vmap import any_in_batch
from ..._utils.device import get_policy
from ..._utils.typing import CrossCovariance, RowValues, Scalar, Square
from ..conditional import whiten
from .approximations import AbstractTraceApproximation, Approximation
from .statistics import KernelTerms, OptimalVariationalDistribution, SufficientStatistics, map_targets

_MAX_PRODUCT_ERROR = 1e-6


class GradientRule(NamedTuple):
    compute_cotangent: Callable[[KernelTerms, Array], tuple[KernelTerms, PyTree]]
    """Maps `(terms, mask)` to the cotangent of `terms` and `(lower_blocks, grad_approximation)`, which are summed."""
    compute_variance_term: Callable[[PyTree], Square]
    """Maps the summed `lower_blocks` to −2 Σ (∂/∂dᵢ) aᵢ aᵢᵀ."""


def sum_targets(tree: PyTree, has_target_axis: bool) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.sum(0), tree) if has_target_axis else tree


def make_general_rule(
    approximation: Approximation, inverse_cholesky: Square, q: OptimalVariationalDistribution, q_covariance: Array
) -> GradientRule:
    """Return the rule for any approximation and any noise, at 5 n m² operations and 2 n m² for each further target."""
    has_target_axis = q.mean.ndim == 2

    def compute_uncollapsed_objective(
        differentiable: tuple[Approximation, RowValues, RowValues, RowValues], squared_error: RowValues
    ) -> tuple[Scalar, RowValues]:
        approximation, noise_variance, conditional_variance, weights = differentiable
        variance, penalty = approximation.terms(noise_variance, linalg.clip_negative(conditional_variance))
        row_losses = 0.5 * jnp.log(2 * math.pi * variance) + 0.5 * squared_error / variance + penalty
        return -(weights * row_losses).sum(), weights / variance

    def compute_cotangent(terms: KernelTerms, mask: RowValues) -> tuple[KernelTerms, PyTree]:
        A, conditional_variance = whiten(inverse_cholesky, terms.Kuf, terms.Kff_diagonal)

        def differentiate_target(q_mean: Array, S: Square, residual: Array, noise: Array, weights: Any) -> PyTree:
            SA, error = S @ A, residual - q_mean @ A
            gradients, precision = eqx.filter_grad(compute_uncollapsed_objective, has_aux=True)(
                (approximation, noise, conditional_variance, mask if weights is None else weights),
                error**2 + (A * SA).sum(0),
            )
            grad_approximation, grad_noise, grad_conditional_variance, grad_weights = gradients
            shared = (jnp.outer(q_mean, error) - SA) * precision, grad_conditional_variance, grad_approximation
            return shared, (-error * precision, grad_noise, None if weights is None else grad_weights)

        shared, grad_target_terms = map_targets(differentiate_target, has_target_axis)(q.mean, q_covariance, *terms[2:])
        grad_A, grad_conditional_variance, grad_approximation = sum_targets(shared, has_target_axis)
        grad_A_through_variance = -2 * grad_conditional_variance * A
        grad_Kuf = linalg.matmul_upper(inverse_cholesky.T, grad_A + grad_A_through_variance)
        cotangent = KernelTerms(grad_Kuf, grad_conditional_variance, *grad_target_terms)
        return cotangent, (linalg.compute_lower_blocks(grad_A_through_variance, A), grad_approximation)

    return GradientRule(compute_cotangent, linalg.assemble_symmetric)


def make_homoscedastic_rule(
    approximation: AbstractTraceApproximation,
    inverse_cholesky: Square,
    q: OptimalVariationalDistribution,
    q_covariance: Array,
    statistics: SufficientStatistics,
) -> GradientRule:
    """Return the rule for one λ per target and one penalty coefficient w, at 2 n m² operations for all targets.

    The m × m factors are multiplied once, into L⁻ᵀ (w I − S) L⁻¹, where S is `q_covariance`, averaged over the targets
    in proportion to 1 / λ.
    """
    has_target_axis = q.mean.ndim == 2
    trace_weight, row_count = approximation.trace_weight, jnp.maximum(statistics.row_count, 1)
    precision_sum, S = jnp.asarray(statistics.precision_sum, jnp.float64), q_covariance
    if has_target_axis:
        S = jnp.tensordot(jax.nn.softmax(-statistics.log_variance_sum / row_count), q_covariance, 1)
    left_factor = linalg.matmul_upper(inverse_cholesky.T, linalg.add_diagonal(-S, trace_weight))
    precomputed_product = linalg.matmul_upper(inverse_cholesky.T, left_factor.T)
    representer_weights = q.mean @ inverse_cholesky
    # Σ E[(r − aᵀv)²] / λ, simplified by (I + precision_sum) mean = information_vector.
    squared_error = statistics.squared_residual_sum - (q.mean * (statistics.information_vector + q.mean)).sum(-1)
    squared_error += (q_covariance * precision_sum).sum((-2, -1))
    grad_log_noise_per_row = (0.5 * squared_error + statistics.penalty) / row_count - 0.5
    precision_sum = sum_targets(precision_sum, has_target_axis)

    def apply_precomputed(Kuf: CrossCovariance) -> tuple[CrossCovariance, Array]:
        return precomputed_product @ Kuf, representer_weights @ Kuf

    def apply_whitened(Kuf: CrossCovariance) -> tuple[CrossCovariance, Array]:
        A = linalg.matmul_lower(inverse_cholesky, Kuf)
        return left_factor @ A, q.mean @ A

    # The precomputed product has a rounding error of order eps · cond(L)², which the gradient scales by
    # 1 / noise_variance. If the estimate exceeds `_MAX_PRODUCT_ERROR`, compute L⁻¹ Kuf first.
    signal_to_noise = linalg.get_diagonal(precision_sum).sum() / row_count.max()
    largest_coefficient = jnp.abs(precomputed_product).max() + (representer_weights**2).max()
    error_estimate = math.ulp(1) * signal_to_noise * largest_coefficient / inverse_cholesky[0, 0] ** 2
    is_ill_conditioned = any_in_batch(jax.lax.stop_gradient(error_estimate) > _MAX_PRODUCT_ERROR)

    def compute_cotangent(terms: KernelTerms, mask: RowValues) -> tuple[KernelTerms, PyTree]:
        if terms.Kuf.size <= get_policy().max_branchless_elements:
            product, fitted = apply_whitened(terms.Kuf)
        else:
            product, fitted = jax.lax.cond(is_ill_conditioned, apply_whitened, apply_precomputed, terms.Kuf)
        error, precision = terms.residual - fitted, mask / terms.noise_variance
        total_precision = sum_targets(precision, has_target_axis)
        multiply = jnp.matmul if has_target_axis else jnp.outer
        cotangent = KernelTerms(
            Kuf=product * total_precision + multiply(representer_weights.T, error * precision),
            Kff_diagonal=-0.5 * trace_weight * total_precision,
            residual=-error * precision,
            noise_variance=grad_log_noise_per_row[..., None] * precision,
        )
        return cotangent, (None, approximation)  # With no array leaves, `approximation` is its own gradient.

    return GradientRule(compute_cotangent, lambda _: trace_weight * precision_sum)
