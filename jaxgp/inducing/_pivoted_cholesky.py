"""Initializers that select the pivots of a partial Cholesky factorization of the kernel matrix."""

import jax.numpy as jnp
from jaxtyping import Array

from .._data.dataset import Dataset
from .._data.validation import TableLike, get_feature_names, validate_inputs
from .._inference.conditional import PriorFactorization
from .._linalg import get_row_blocks
from .._utils.precision import float64
from .._utils.random import to_key
from .._utils.typing import InducingInputs, KeyLike, RowValues
from ..kernels import AbstractKernel
from ..kernels._base import validate_kernel
from ..means import Zero
from ._sampling import WeightedSampler, run_initializer, sample_candidates, select_sequentially

_JITTER = 1e-10


def greedy_variance(
    X: TableLike, num_inducing: int, kernel: AbstractKernel, *, key: KeyLike = None, mask: TableLike = None
) -> InducingInputs:
    """Repeatedly select the row of a random subset with the greatest conditional variance k(x, x) − Q(x, x).

    This favors outliers (Burt, Rasmussen and van der Wilk, 2020).

    Args:
        X: Inputs, (n, d) or (n,).
        num_inducing: The number of inducing inputs m.
        kernel: The prior covariance.
        key: A PRNG key or a seed; 0 by default.
        mask: False for rows to exclude.

    Returns:
        The inducing inputs, (m, d).
    """
    return run_initializer(_select_pivots, X, num_inducing, mask, to_key(key), validate_kernel(kernel), None, False)


def pivoted_cholesky(
    X: TableLike,
    num_inducing: int,
    kernel: AbstractKernel,
    *,
    key: KeyLike = None,
    mask: TableLike = None,
    given: TableLike = None,
) -> InducingInputs:
    """Repeatedly sample a row of a random subset in proportion to its conditional variance k(x, x) − Q(x, x).

    This is randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber, 2022).

    Args:
        X: Inputs, (n, d) or (n,).
        num_inducing: The number of inducing inputs m.
        kernel: The prior covariance.
        key: A PRNG key or a seed; 0 by default.
        mask: False for rows to exclude.
        given: Existing inducing inputs, which the new ones complement and do not include.

    Returns:
        The inducing inputs, (m, d).
    """
    existing = None if given is None else float64(validate_inputs(given, "given", feature_names=get_feature_names(X)))
    return run_initializer(_select_pivots, X, num_inducing, mask, to_key(key), validate_kernel(kernel), existing, True)


def _select_pivots(
    data: Dataset, num_inducing: int, key: Array, kernel: AbstractKernel, existing: Array | None, is_random: bool
) -> InducingInputs:
    data = sample_candidates(data, num_inducing, key)
    prior_variance = kernel.variances(data.X)
    # The factor is built in blocks of rows, so that a step reads few rows that are still zero.
    finished_blocks, conditional_variance = [], prior_variance
    if existing is not None:
        A, conditional_variance = PriorFactorization.from_inducing(kernel, Zero(), existing, _JITTER).whiten(data.X)
        finished_blocks.append(A)

    def add_pivot(variance: RowValues, block: Array, index: Array, step: Array) -> tuple[RowValues, Array]:
        nystrom_row = sum(rows[:, index] @ rows for rows in (*finished_blocks, block))
        covariance = kernel.cross(data.X[index][None], data.X)[0] - nystrom_row
        row = covariance / jnp.sqrt(jnp.maximum(variance[index], 0) + 1e-12 * prior_variance[index] + 1e-200)
        return variance - row**2, block.at[step].set(row)

    sampler = WeightedSampler.from_scores(conditional_variance, data.row_mask, key if is_random else None)
    pivots = []
    for start, stop in get_row_blocks(num_inducing):
        empty_block = jnp.zeros((stop - start, len(data)), jnp.float64)
        sampler, block, indices = select_sequentially(add_pivot, sampler, empty_block, stop - start)
        finished_blocks.append(block)
        pivots.append(indices)
    return data.X[jnp.concatenate(pivots)]
