"""Selecting the number of inducing inputs by doubling it."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.dataset import RowArguments
from .._data.memmap import sample_in_memory
from .._data.validation import TableLike, validate_integer
from .._models.sparse import SparseGP
from .._optimizers.checkpoint import PathLike
from .._optimizers.interrupts import defer_interrupts
from .._optimizers.minimize import mark_interrupted
from .._optimizers.status import Status
from .._parameters.parameter import Parameter
from .._utils.module import replace
from .._utils.precision import float64
from .._utils.random import to_key
from .._utils.typing import KeyLike
from ..inducing import pivoted_cholesky
from .fit import fit
from .result import FitResult


def grow(
    model: SparseGP,
    X: TableLike,
    y: TableLike,
    *,
    max_inducing: int = 1024,
    min_gain: float = 0.01,
    key: KeyLike = None,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> list[FitResult]:
    """Fit, double the inducing inputs, and refit from that result, until the objective stops improving.

    New inducing inputs are selected by pivoted Cholesky factorization of the conditional covariance.
    Shapes change between fits, so this function cannot run under `jit`.

    Args:
        model: The initial model. Its objective should be a lower bound: `VFE` or `TightVFE`.
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, 1).
        max_inducing: The maximum number of inducing inputs.
        min_gain: Stop when doubling improves the objective by less than this many nats per row.
        key: A PRNG key or a seed; 0 by default.
        checkpoint: As for `fit`, with one file for each number of inducing inputs.
        options: Keyword arguments for `fit`, such as `noise=` and `mask=`.

    Returns:
        Every fit, in order of size. A fit that failed or was interrupted is the last.

    Raises:
        TypeError: If `model` is not a `SparseGP`.
    """
    if not isinstance(model, SparseGP):
        raise TypeError(f"grow takes a SparseGP, not {type(model).__name__}.")
    _, data = model.bind_data(X, y, **{name: options.get(name) for name in RowArguments.__annotations__})
    valid_row_count = int(data.valid_row_count)
    max_inducing = min(validate_integer(max_inducing, "max_inducing"), valid_row_count)
    key = to_key(key)
    candidates = sample_in_memory(data, key)
    results: list[FitResult] = []
    with defer_interrupts() as interrupt:
        while True:
            num_inducing = model.inducing.shape[0]
            path = None if checkpoint is None else f"{os.fspath(checkpoint)}.{num_inducing}"
            result = fit(model, X, y, key=key, checkpoint=path, **options)
            has_converged = (
                bool(results) and (float(results[-1].loss) - float(result.loss)) / valid_row_count < min_gain
            )
            results.append(result)
            is_last = num_inducing >= max_inducing or has_converged
            is_last |= result.status in (Status.FAILED, Status.INTERRUPTED)
            if not is_last:
                new_inputs = pivoted_cholesky(
                    candidates.X,
                    min(num_inducing, max_inducing - num_inducing),
                    result.model.kernel,
                    key=jax.random.fold_in(key, num_inducing),
                    mask=candidates.mask,
                    given=result.model.inducing.value,
                )
                model = replace(result.model, inducing=_append_inducing(result.model.inducing, float64(new_inputs)))
            if interrupt.poll(result.steps):
                return [*results[:-1], mark_interrupted(result)]
            if is_last:
                return results


def _append_inducing(inducing: Parameter, new_inputs: Float[Array, "k d"]) -> Parameter:
    lower, upper = (None if bound is None else bound[0] for bound in inducing.bounds)
    value = jnp.concatenate([inducing.value, new_inputs])
    return Parameter(
        value, lower=lower, upper=upper, scale=inducing.scale[0], frozen=inducing.frozen, prior=inducing.prior
    )
