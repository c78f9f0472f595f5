"""Natural gradients for a variational distribution, as an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from .._utils.precision import float64
from .natural_parameters import combine_natural, compute_natural_updates, partition_natural


class NaturalGradientState(NamedTuple):
    step: Int[Array, ""]
    rest_state: PyTree


def natural_gradient(
    step_size: optax.ScalarOrSchedule = 0.1, rest: optax.GradientTransformation | None = None
) -> optax.GradientTransformationExtraArgs:
    """Take natural-gradient steps for q in every `VariationalGP` of a pytree, and use `rest` for other parameters.

    The natural parameters θ of q change by `-step_size` · ∂loss/∂η, where η are its expectation parameters
    (Salimbeni, Eleftheriadis and Hensman, Natural Gradients in Practice, 2018). The loss must be the negative
    ELBO summed over rows. With a Gaussian likelihood and all rows, one step of size 1 reaches the optimal q.

    Args:
        step_size: A number of at most 1, or an optax schedule.
        rest: An optax transformation, which receives the extra arguments of `update`. Its `grad` and `value_fn`
            are restricted to its own parameters. By default the other parameters stay constant.

    Returns:
        An optax transformation, whose `update` requires `params`.
    """
    rest_optimizer = optax.with_extra_args_support(optax.set_to_zero() if rest is None else rest)

    def init(params: PyTree) -> NaturalGradientState:
        return NaturalGradientState(jnp.int32(0), rest_optimizer.init(partition_natural(params)[0]))

    def update(
        gradients: PyTree, state: NaturalGradientState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, NaturalGradientState]:
        if params is None:
            raise ValueError("natural_gradient requires `params`: call optimizer.update(gradients, state, params).")
        euclidean, natural = partition_natural(params)
        euclidean_gradients, natural_gradients = partition_natural(gradients)
        if "grad" in extra_args:
            extra_args["grad"] = partition_natural(extra_args["grad"])[0]
        if (value_fn := extra_args.get("value_fn")) is not None:
            extra_args["value_fn"] = _restrict_to_euclidean(value_fn, natural)
        updates, rest_state = rest_optimizer.update(euclidean_gradients, state.rest_state, euclidean, **extra_args)
        current_step_size = float64(step_size(state.step) if callable(step_size) else step_size)
        natural_updates = compute_natural_updates(natural, natural_gradients, current_step_size)
        return combine_natural(updates, natural_updates), NaturalGradientState(state.step + 1, rest_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _restrict_to_euclidean(value_fn: Callable[..., Array], natural: PyTree) -> Callable[..., Array]:
    @functools.wraps(value_fn)  # optax reads the signature to select the extra arguments that it passes on.
    def restricted_value_fn(euclidean: PyTree, **keywords: Any) -> Array:
        return value_fn(combine_natural(euclidean, natural), **keywords)

    return restricted_value_fn
