"""The collapsed objective, its gradient, and an upper bound on the log marginal likelihood.

Because q(v) is optimal, the objective has the gradient of the uncollapsed objective at fixed q:

    Σᵢ −½ log λᵢ − ((rᵢ − aᵢᵀ E[v])² + aᵢᵀ Cov[v] aᵢ) / 2λᵢ − penaltyᵢ.

That is a sum over rows. A first pass finds q, a second sums the gradient, and no row's terms are stored in between.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ... import _linalg as linalg
from ..._data.chunking import count_chunk_elements
from ..._data.memmap import AnyDataset
from ..._data.sharding import shard_map_rows
from ..._transforms.analytic_gradient import ChunkedTerms, ObjectiveInputs, attach_analytic_gradient
from ..._utils.device import get_chunk_size
from ..._utils.module import replace
from ..._utils.typing import InducingInputs, Scalar, Square
from ...kernels import AbstractKernel
from ...means import Mean
from .approximations import Approximation
from .gradients import make_general_rule, make_homoscedastic_rule, sum_targets
from .statistics import (
    OptimalVariationalDistribution,
    SufficientStatistics,
    accumulate_statistics,
    compute_optimal_distribution,
    is_homoscedastic,
    make_kernel_terms_fn,
    map_targets,
)


@shard_map_rows()
def compute_objective(
    kernel: AbstractKernel,
    mean: Mean,
    Z: InducingInputs,
    noise_variance: Array,
    target_scale: Array | None,
    data: AnyDataset,
    approximation: Approximation,
    jitter: float,
    chunk_size: int | None,
) -> Scalar:
    """Return log N(y | mean, Q + diag λ) − Σᵢ penaltyᵢ, summed over the targets y / `target_scale`."""
    chunk_size = chunk_size or get_chunk_size(len(Z))
    terms_fn = make_kernel_terms_fn(kernel, mean, Z, noise_variance, target_scale)
    terms = ChunkedTerms.from_closure(terms_fn, data, chunk_size)
    solve = map_targets(compute_optimal_distribution, target_scale is not None)
    return attach_analytic_gradient(
        lambda inputs: solve(_run_first_pass(jitter, inputs)[-1]).objective.sum(),
        functools.partial(_compute_value_and_gradient, jitter),
        ObjectiveInputs((kernel.gram(Z), approximation), terms),
        count_chunk_elements(len(data), len(Z), chunk_size),
    )


def _run_first_pass(jitter: float, inputs: ObjectiveInputs) -> tuple[Square, Scalar, SufficientStatistics]:
    (Kuu, approximation), terms = inputs
    inverse_cholesky, used_jitter = linalg.factorize(Kuu, jitter)
    statistics = accumulate_statistics(
        terms.compute_terms, inverse_cholesky, approximation, terms.data, terms.chunk_size
    )
    return inverse_cholesky, used_jitter, statistics


def _compute_value_and_gradient(
    jitter: float, inputs: ObjectiveInputs, needs_gradient: ObjectiveInputs
) -> tuple[Scalar, ObjectiveInputs]:
    (Kuu, approximation), terms = inputs
    inverse_cholesky, used_jitter, statistics = _run_first_pass(jitter, inputs)

    def solve_target(statistics: SufficientStatistics) -> tuple[OptimalVariationalDistribution, Square, Square]:
        q = compute_optimal_distribution(statistics, retry=False)
        q_covariance = linalg.compute_inverse(q.covariance_factor)
        return q, q_covariance, linalg.add_diagonal(q_covariance + jnp.outer(q.mean, q.mean), -1)

    has_target_axis = terms.data.num_targets is not None
    q, q_covariance, moment_terms = (
        jax.lax.map(solve_target, statistics) if has_target_axis else solve_target(statistics)
    )
    if is_homoscedastic(approximation, terms.data):
        rule = make_homoscedastic_rule(approximation, inverse_cholesky, q, q_covariance, statistics)
    else:
        rule = make_general_rule(approximation, inverse_cholesky, q, q_covariance)
    (blocks, grad_approximation), grad_terms = terms.accumulate_gradients(rule.compute_cotangent, needs_gradient.terms)
    whitening_cotangent = sum_targets(moment_terms, has_target_axis) + rule.compute_variance_term(blocks)
    grad_Kuu = linalg.compute_gram_cotangent(Kuu, used_jitter, inverse_cholesky, whitening_cotangent)
    return q.objective.sum(), ObjectiveInputs((grad_Kuu, grad_approximation), grad_terms)


def compute_bounds(statistics: SufficientStatistics) -> tuple[Scalar, Scalar]:
    """Return the lower bound and the upper bound of Titsias (2014), from the statistics of `VFE`.

    K − Q ⪯ c Σ for the noise covariance Σ and c = Σᵢ dᵢ / σᵢ². The quadratic form is therefore at least that with
    noise (1 + c) Σ, and the determinant is at least that of Q + Σ.
    """
    scale = 1 / (1 + 2 * statistics.penalty)
    information = statistics.information_vector
    inflated = replace(
        statistics, precision_sum=scale * statistics.precision_sum, information_vector=scale * information
    )
    q, inflated_q = compute_optimal_distribution(statistics), compute_optimal_distribution(inflated)
    quadratic_form = statistics.squared_residual_sum - q.mean @ information
    min_quadratic_form = scale * (statistics.squared_residual_sum - inflated_q.mean @ information)
    return q.objective, q.objective + statistics.penalty + 0.5 * (quadratic_form - min_quadratic_form)
