"""Draws of the hyperparameters, by importance sampling from a Laplace approximation of their posterior."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._data.memmap import AnyDataset
from .._models.base import AbstractModel
from .._parameters.tree_utils import freeze, partition
from .._transforms.members import map_members
from .._utils.jit import jit_compile
from .._utils.precision import float64
from .._utils.random import sample_normal
from .._utils.typing import Scalar
from .density import compute_log_density

_PROPOSALS_PER_SAMPLE = 8
_DIFFERENCE_STEP = 0.05
_MAX_STD = 2.0
"""Of the proposal in unconstrained coordinates, where the density is flat or not concave."""
_PROPOSAL_INFLATION = 1.1


@jit_compile
def sample_models(model: AbstractModel, data: AnyDataset, key: PRNGKeyArray, sample_count: int) -> AbstractModel:
    """Return `sample_count` stacked models with equal weights. `model` must be near a mode of the density."""
    if model.get_inducing_parameter() is not None:
        model = freeze(model, lambda model: model.get_inducing_parameter())
    trainable, fixed = partition(model)
    position, unravel = ravel_pytree(trainable)

    def build_model(position: Float[Array, " p"]) -> AbstractModel:
        return eqx.combine(unravel(position), fixed)

    def log_density(position: Float[Array, " p"]) -> Scalar:
        return compute_log_density(build_model(position), data)

    # Differences of gradients compile in a fraction of the time that second derivatives take.
    steps = float64(_DIFFERENCE_STEP * np.vstack([np.zeros(len(position)), np.eye(len(position))]))
    gradients = jax.lax.map(jax.grad(log_density), position + steps)
    curvatures, directions = jnp.linalg.eigh((gradients[0] - gradients[1:]) / _DIFFERENCE_STEP)
    factor = directions * jax.lax.rsqrt(jnp.maximum(curvatures, _MAX_STD**-2))
    # The Jacobian moves the mode away from the fit's.
    mode = position + factor @ jnp.clip(gradients[0] @ factor, -2, 2)

    normals = sample_normal(key, (_PROPOSALS_PER_SAMPLE * sample_count // 2, len(position)))
    normals = jnp.vstack([normals, -normals])
    proposals = mode + _PROPOSAL_INFLATION * normals @ factor.T
    log_weights = jax.lax.map(log_density, proposals) + 0.5 * (normals**2).sum(1)
    return map_members(build_model, proposals[_resample(log_weights, sample_count)])


def _resample(log_weights: Float[Array, " proposals"], sample_count: int) -> Int[Array, " samples"]:
    """Resample systematically, with weights truncated so that no single proposal dominates (Ionides, 2008)."""
    weights = jax.nn.softmax(jnp.where(jnp.isnan(log_weights), -jnp.inf, log_weights))
    totals = jnp.cumsum(jnp.minimum(weights, 1 / math.sqrt(len(weights))))
    levels = totals[-1] * float64((np.arange(sample_count) + 0.5) / sample_count)
    return jnp.searchsorted(totals, levels, method="compare_all")
