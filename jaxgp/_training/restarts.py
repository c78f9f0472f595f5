"""Random restarts: fitting from perturbed initial parameters and selecting the lowest loss."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from .._models.base import AbstractModel
from .._optimizers.minimize import Minimum
from .._optimizers.status import Status
from .._parameters.tree_utils import is_parameter, is_parameter_or_frozen
from .._transforms.chunked_vmap import with_chunked_vmap
from .._utils.compat import argmin
from .._utils.jit import jit_compile
from .._utils.module import replace
from .._utils.precision import is_traced
from .._utils.random import sample_normal

_PERTURBATION_STD = 1.0
"""In unconstrained coordinates: about a factor of e in a positive parameter."""
_INDUCING_PERTURBATION_STD = 0.1


def run_restarts(
    run: Callable[[AbstractModel, int], Minimum],
    model: AbstractModel,
    key: PRNGKeyArray,
    restarts: int,
    peak_element_count: int,
) -> Minimum:
    """Return the best `run(initial_model, restart_index)`: sequentially in a direct call, and batched when traced."""
    best = latest = run(model, 0)
    if restarts and is_traced(best):
        # The batch repeats restart 0, so the call above is dead code and the loop compiles once.
        def run_restart(index: Int[Array, ""]) -> Minimum:
            return with_chunked_vmap(lambda: run(_perturb_parameters(model, key, index), 0), peak_element_count)

        results = eqx.filter_vmap(run_restart)(jnp.arange(restarts + 1, dtype=jnp.int32))
        return jax.tree.map(lambda leaf: leaf[argmin(results.loss)] if eqx.is_array(leaf) else leaf, results)
    for index in range(1, restarts + 1):
        if latest.status == Status.INTERRUPTED:
            break
        latest = run(_perturb_parameters(model, key, np.int32(index)), index)
        if float(latest.loss) < float(best.loss):
            best = latest
    return best


@jit_compile
def _perturb_parameters(
    model: AbstractModel, key: PRNGKeyArray, restart_index: np.int32 | Int[Array, ""]
) -> AbstractModel:
    """Add Gaussian noise to each trainable `Parameter`, unless `restart_index` is 0."""
    nodes, structure = jax.tree.flatten(model, is_parameter_or_frozen)
    inducing = model.get_inducing_parameter()

    def perturb_node(node: PyTree, key: PRNGKeyArray) -> PyTree:
        if not is_parameter(node) or node.frozen:
            return node
        std = _INDUCING_PERTURBATION_STD if node is inducing else _PERTURBATION_STD
        perturbed = node.raw + std * sample_normal(key, node.shape)
        return replace(node, raw=jnp.where(restart_index > 0, perturbed, node.raw))

    keys = jax.random.split(jax.random.fold_in(key, restart_index), len(nodes))
    return jax.tree.unflatten(structure, map(perturb_node, nodes, keys))
