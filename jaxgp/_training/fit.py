"""Fitting a model to data."""

import os
from typing import Any, NamedTuple, Unpack

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray

from .._data.dataset import RowArguments, compute_total_weight
from .._data.memmap import AnyDataset
from .._data.padding import pad_to_bucket
from .._data.validation import TableLike, validate_integer
from .._models.base import AbstractModel
from .._models.exact import ExactGP
from .._optimizers.checkpoint import CheckpointSpec, PathLike
from .._optimizers.fingerprint import to_numpy
from .._optimizers.interrupts import defer_interrupts
from .._optimizers.lbfgs import LBFGS
from .._optimizers.loop import PlateauDecay, Solver, make_solver
from .._optimizers.minimize import Minimum, make_problem, mark_interrupted, solve
from .._optimizers.natural_gradient import natural_gradient
from .._parameters.parameter import widen_parameters
from .._parameters.tree_utils import log_prior
from .._transforms.chunked_vmap import with_chunked_vmap
from .._utils.device import select_policy
from .._utils.jit import compile_in_background, jit_compile
from .._utils.module import replace
from .._utils.precision import float64, is_traced
from .._utils.random import to_key
from .._utils.typing import KeyLike, Scalar
from .diagnostics import evaluate_fitted_model
from .minibatches import make_minibatches
from .restarts import run_restarts
from .result import FitResult, compute_averaged_posterior, warn_if_degenerate
from .stages import run_stages

_FULL_BATCH_OPTIMIZER = LBFGS(natural=True)
_MINIBATCH_OPTIMIZER = PlateauDecay(natural_gradient(0.2, optax.adam(0.03, b2=0.95)), factor=0.5)


class _Settings(NamedTuple):
    """The validated arguments of `fit`."""

    max_steps: int
    batch_size: int | None
    tolerance: Scalar
    patience: int
    restarts: int
    progress: bool | None
    checkpoint: PathLike | None


def fit(
    model: AbstractModel,
    X: TableLike,
    y: TableLike,
    *,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    key: KeyLike = None,
    restarts: int = 0,
    tolerance: float = 1e-4,
    patience: int = 20,
    progress: bool | None = None,
    checkpoint: PathLike | None = None,
    **rows: Unpack[RowArguments],
) -> FitResult:
    """Maximize a model's objective plus its log prior over every parameter that is not frozen.

    It works under `jit` and `vmap`. A direct call shows progress; there Ctrl-C returns the best fit so far,
    and a second Ctrl-C raises `KeyboardInterrupt`.

    Args:
        model: The initial model, usually from `from_data`.
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        optimizer: An optax transformation, except `lookahead`, `sam` and `sophia`. The default is L-BFGS. With
            minibatches it is natural gradients for q and Adam for the rest, with the step halved at each plateau.
        max_steps: The maximum number of steps: by default 1,000, or 10,000 for a `VariationalGP`.
        batch_size: The number of rows in a minibatch, for a `VariationalGP`. By default each step uses all rows.
        key: A PRNG key or a seed, for minibatches and restarts; 0 by default.
        rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.
        restarts: The number of additional fits from randomly perturbed parameters. The lowest loss is returned.
        tolerance: Converge when the loss changes by at most this many nats per row in `patience` steps.
            See `minimize`.
        patience: The number of steps in the convergence window. With minibatches the window is `5 * patience`
            steps rounded to whole epochs, and at most `50 * patience`.
        progress: Whether to show a progress bar. By default, long runs in a terminal or a notebook show one.
        checkpoint: A file to save the state to every ten seconds, and to resume from if it exists.

    Returns:
        The fitted model, its posterior, the loss history, the termination status and diagnostics.

    Raises:
        TypeError: If `model` is not a jaxgp model, or `optimizer` is not a supported optax transformation.
        ValueError: If the data or a setting is invalid, or `checkpoint` belongs to another run.
    """
    if not isinstance(model, AbstractModel):
        raise TypeError(f"fit takes a jaxgp model, not {type(model).__name__}. gp.minimize takes any pytree and loss.")
    if batch_size is not None and not model.supports_minibatches:
        raise ValueError(
            f"batch_size={batch_size}, but the objective of {type(model).__name__} is not a sum over rows, "
            "so minibatches would bias it. Omit batch_size, or use gp.VariationalGP."
        )
    model, data = widen_parameters(model).bind_data(X, y, **rows)
    if batch_size is not None and (batch_size := validate_integer(batch_size, "batch_size")) >= len(data):
        batch_size = None
    if max_steps is None:
        max_steps = model.default_max_steps
    settings = _Settings(
        max_steps=validate_integer(max_steps, "max_steps", minimum=0),
        batch_size=batch_size,
        tolerance=float64(tolerance),
        patience=validate_integer(patience, "patience"),
        restarts=validate_integer(restarts, "restarts", minimum=0),
        progress=progress,
        checkpoint=checkpoint,
    )
    default_optimizer = _FULL_BATCH_OPTIMIZER if batch_size is None else _MINIBATCH_OPTIMIZER
    solver = make_solver(
        default_optimizer if optimizer is None else optimizer,
        settings.max_steps,
        tolerance * compute_total_weight(data),
        _get_window_size(settings, len(data)),
        stochastic=batch_size is not None,
    )
    key = to_key(key)
    if is_traced((model, data, key)):
        return _fit_traced(model, data, key, solver, settings)
    data = pad_to_bucket(data)
    with (
        defer_interrupts() as interrupt,
        select_policy((model, data, solver), model.get_peak_element_count(data), len(data)),
    ):
        compile_in_background(evaluate_fitted_model, model, data)
        result = _fit(model, data, key, solver, settings)
        warn_if_degenerate(result)
        if not is_traced(result) and interrupt.poll(result.steps):
            return mark_interrupted(result)
        return result


def _get_window_size(settings: _Settings, row_count: int) -> int:
    if settings.batch_size is None:
        return settings.patience
    # Most of the sampling noise cancels over whole epochs.
    steps_per_epoch = row_count / settings.batch_size
    epoch_count = max(1, round(5 * settings.patience / steps_per_epoch))
    return min(round(steps_per_epoch * epoch_count), 50 * settings.patience)


@jit_compile
def _fit_traced(
    model: AbstractModel, data: AnyDataset, key: PRNGKeyArray, solver: Solver, settings: _Settings
) -> FitResult:
    # Chunking the whole fit lets each chunk of a vmapped batch stop as soon as its own fits have.
    return with_chunked_vmap(lambda: _fit(model, data, key, solver, settings), model.get_peak_element_count(data))


def _fit(model: AbstractModel, data: AnyDataset, key: PRNGKeyArray, solver: Solver, settings: _Settings) -> FitResult:
    stochastic = settings.batch_size is not None
    minibatches = None if settings.batch_size is None else make_minibatches(data, settings.batch_size, key)

    def run_from_initial_model(initial_model: AbstractModel, restart_index: int) -> Minimum:
        def run_stage(model: AbstractModel, solver: Solver, stage_index: int) -> Minimum:
            arguments = (minibatches, data.valid_row_count) if stochastic else (model.prepare_stage(data), None)
            problem, parameters = make_problem(_compute_loss, model, arguments, stochastic)
            checkpoint = _make_checkpoint_spec(settings, data, key, restart_index, stage_index)
            return solve(problem, solver, parameters, settings.max_steps, settings.progress, checkpoint)

        result = run_stages(run_stage, initial_model, solver)
        if stochastic:
            return replace(result, loss=_average_recent_losses(result, solver.termination.window_size))
        if settings.restarts and model.stage_count > 1:  # The last stages of two restarts have different objectives.
            return replace(result, loss=evaluate_fitted_model(result.model, data)[0])
        return result

    best = run_restarts(run_from_initial_model, model, key, settings.restarts, model.get_peak_element_count(data))
    loss, posterior, floored, diagnostics = evaluate_fitted_model(best.model, data)
    loss = best.loss if loss is None else loss
    if isinstance(model, ExactGP) and model.num_hyperparameter_samples:
        posterior = compute_averaged_posterior(best.model, data, key, model.num_hyperparameter_samples)
    return FitResult(best.model, loss, best.history, best.steps, best.status_code, posterior, floored, diagnostics)


def _make_checkpoint_spec(
    settings: _Settings, data: AnyDataset, key: PRNGKeyArray, restart_index: int, stage_index: int
) -> CheckpointSpec | None:
    if settings.checkpoint is None:
        return None
    values = {name: getattr(settings, name) for name in ("max_steps", "batch_size", "tolerance", "patience")}
    uses_key = settings.batch_size is not None or restart_index > 0
    values["key"] = to_numpy(key) if uses_key and not is_traced(key) else None
    suffix = (f".{restart_index}" if restart_index else "") + (f".stage{stage_index}" if stage_index else "")
    return CheckpointSpec(os.fspath(settings.checkpoint) + suffix, data, values)


def _average_recent_losses(result: Minimum, window_size: Int[Array, ""]) -> Scalar:
    """The loss of one minibatch is too noisy to report or to compare between restarts."""
    # On the device, a direct call would compile for each length of the history.
    xp: Any = jnp if is_traced(result) else np
    history, steps, last_loss = (xp.asarray(leaf, leaf.dtype) for leaf in (result.history, result.steps, result.loss))
    is_recent = xp.isfinite(history) & (xp.arange(len(history)) >= steps - xp.asarray(window_size))
    mean = xp.where(is_recent, history, 0).sum() / xp.maximum(is_recent.sum(), 1)
    return float64(xp.where(is_recent.any(), mean, last_loss))


def _compute_loss(
    model: AbstractModel, data: Any, num_data: Scalar | None, step: Int[Array, ""] | None = None
) -> Scalar:
    if num_data is None:
        return -model.compute_stage_objective(data) - log_prior(model)
    return -model.estimate_objective(data[step], num_data) - log_prior(model)
