"""The posterior density of a model's parameters, for samplers and optimizers from other libraries."""

from collections.abc import Callable
from typing import TypeVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._data.dataset import RowArguments
from .._data.memmap import AnyDataset
from .._data.validation import TableLike
from .._models.base import AbstractModel
from .._parameters.parameter import widen_parameters
from .._parameters.tree_utils import get_parameters, log_prior, partition
from .._utils.jit import jit_compile
from .._utils.typing import Scalar

ModelT = TypeVar("ModelT", bound=AbstractModel)
Position = dict[str, Array]


def make_log_density(
    model: ModelT, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]
) -> tuple[Callable[[Position], Scalar], Position, Callable[[Position], ModelT]]:
    """Return the log posterior of the unconstrained parameters: objective + log prior + Σ log |d value / d raw|.

    Every trainable value is included. One without a prior has a flat density in natural units, which is often
    improper, so give it a prior or freeze it. Freeze inducing inputs in particular.

    Args:
        model: The model, whose current values give `position`.
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

    Returns:
        `(log_density, position, build_model)`. `position` maps each trainable leaf's path to an array of the program's
        default dtype. `log_density(position)` computes in float64 and returns that dtype, and `build_model(position)`
        returns the model with those values.

    Raises:
        ValueError: If the shapes disagree, or an unmasked value is not finite.
    """
    model, data = widen_parameters(model).bind_data(X, y, **rows)
    trainable, fixed = partition(model)
    items, structure = jax.tree.flatten_with_path(trainable)
    leaves = {jax.tree_util.keystr(path).lstrip(".").removesuffix(".raw"): leaf for path, leaf in items}

    def build_model(position: Position) -> ModelT:
        values = [jnp.asarray(position[name], leaf.dtype) for name, leaf in leaves.items()]
        return eqx.combine(jax.tree.unflatten(structure, values), fixed)

    def log_density(position: Position) -> Scalar:
        return compute_log_density(build_model(position), data).astype(jnp.result_type(*position.values()))

    dtype = jnp.zeros(()).dtype
    return log_density, {name: leaf.astype(dtype) for name, leaf in leaves.items()}, build_model


@jit_compile
def compute_log_density(model: AbstractModel, data: AnyDataset) -> Scalar:
    log_jacobian = sum(parameter.log_jacobian for parameter in get_parameters(model) if not parameter.frozen)
    return model.compute_objective(data) + log_prior(model) + log_jacobian
