"""The Vecchia objective: a collapsed objective of each row's conditional on its nearest predecessors.

As in `collapsed.objective`, the gradient is that of a sum over rows at the optimal q(v). Without inducing inputs
there is no q, so one pass gives both the value and the gradient.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ... import _linalg as linalg
from ..._data.chunking import reduce_chunks
from ..._data.dataset import Dataset
from ..._data.memmap import AnyDataset
from ..._data.sharding import shard_map_rows
from ..._transforms.analytic_gradient import ChunkedTerms, ObjectiveInputs, attach_analytic_gradient
from ..._utils.precision import float64
from ..._utils.typing import RowValues, Scalar
from ..collapsed.statistics import OptimalVariationalDistribution, SufficientStatistics, compute_optimal_distribution
from .conditionals import Conditionals, ConditionedRows, VecchiaPrior


@shard_map_rows()
def compute_distribution(rows: ConditionedRows, prior: VecchiaPrior, data: Dataset) -> OptimalVariationalDistribution:
    """Return q(v) given the conditionals of `rows` on the training `data`, and their log density."""
    return _solve(lambda chunk: prior.compute_conditionals(chunk, data), rows, prior.get_chunk_size(rows))


@shard_map_rows()
def compute_objective(rows: ConditionedRows, prior: VecchiaPrior, data: Dataset) -> Scalar:
    """Return the `objective` of `compute_distribution`, with an analytic gradient."""
    chunk_size = prior.get_chunk_size(rows)
    terms = ChunkedTerms.from_closure(lambda chunk: prior.compute_conditionals(chunk, data), rows, chunk_size)
    has_inducing_inputs = len(prior.inducing_inputs) > 0

    def solve(inputs: ObjectiveInputs) -> OptimalVariationalDistribution:
        return _solve(inputs.terms.compute_terms, inputs.terms.data, chunk_size)

    def compute_value_and_gradient(
        inputs: ObjectiveInputs, needs_gradient: ObjectiveInputs
    ) -> tuple[Scalar, ObjectiveInputs]:
        q = solve(inputs) if has_inducing_inputs else None

        def compute_cotangent(conditionals: Conditionals, mask: RowValues) -> tuple[Conditionals, Scalar]:
            return jax.value_and_grad(_compute_expected_log_density)(conditionals, mask, q)[::-1]

        total, grad_terms = inputs.terms.accumulate_gradients(compute_cotangent, needs_gradient.terms)
        return total if q is None else q.objective, ObjectiveInputs(None, grad_terms)

    return attach_analytic_gradient(
        lambda inputs: solve(inputs).objective,
        compute_value_and_gradient,
        ObjectiveInputs(None, terms),
        min(len(rows), chunk_size) * prior.count_row_elements(rows.neighbors.shape[1]),
    )


def _solve(
    conditionals_fn: Callable[[Dataset], Conditionals], rows: AnyDataset, chunk_size: int
) -> OptimalVariationalDistribution:
    def process_chunk(chunk: Dataset) -> tuple[SufficientStatistics, None]:
        A, residual, variance, _, weights = conditionals_fn(chunk)
        mask, zero = chunk.row_mask * weights, float64(0)
        precision = mask / variance
        return SufficientStatistics(
            precision_sum=(A * precision) @ A.T,
            information_vector=A @ (precision * residual),
            squared_residual_sum=precision @ residual**2,
            log_variance_sum=mask @ jnp.log(2 * math.pi * variance),
            penalty=zero,
            conditional_variance_sum=zero,
            clipped_variance_count=zero,
            row_count=mask.sum(),
        ), None

    statistics, _ = reduce_chunks(process_chunk, rows, chunk_size)
    if len(statistics.information_vector):
        return compute_optimal_distribution(statistics)
    objective = -0.5 * (statistics.log_variance_sum + statistics.squared_residual_sum)
    return OptimalVariationalDistribution(statistics.information_vector, linalg.eye(0), objective)


def _compute_expected_log_density(
    conditionals: Conditionals, mask: RowValues, q: OptimalVariationalDistribution | None
) -> Scalar:
    """Return Σᵢ E[log N(r̃ᵢ | ãᵢᵀ v, λᵢ)] under `q`."""
    A, residual, variance, _, weights = conditionals
    squared_error = residual**2
    if q is not None:
        squared_error = (residual - q.mean @ A) ** 2 + linalg.compute_squared_norms(q.covariance_factor, A)
    return -0.5 * (mask * weights) @ (jnp.log(2 * math.pi * variance) + squared_error / variance)
