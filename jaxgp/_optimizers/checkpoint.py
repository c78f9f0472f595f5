"""Saving the state of a minimization, and resuming it only in an identical run."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from .._io.npz import read_arrays, write_arrays
from .._utils.typing import Scalar
from .fingerprint import hash_function, hash_tree, to_numpy
from .hosts import all_gather, is_primary_host
from .loop import LoopState, MinimizationProblem, Solver
from .optax_adapter import init_optimizer, update_optimizer

PathLike = str | os.PathLike[str]


class CheckpointSpec(NamedTuple):
    """The path of a checkpoint, and the inputs of the run as the user gave them."""

    path: PathLike
    data: PyTree
    settings: Mapping[str, object]
    """Scalars or small arrays, by parameter name."""


class Checkpoint:
    """The checkpoint file of one run. Every host of the run must construct it and call `restore`."""

    def __init__(
        self, spec: CheckpointSpec, problem: MinimizationProblem, solver: Solver, initial_state: LoopState
    ) -> None:
        parameters = initial_state.iterate.parameters
        self.path = os.fspath(spec.path)
        self.initial_state = initial_state
        self.identity: dict[str, Any] = {
            "data": hash_tree(spec.data),
            "model": hash_tree(problem.combine_parameters(parameters)),
            "optimizer": _hash_optimizer(solver, initial_state),
            "loss": _hash_loss(problem, initial_state),
            "settings": {name: np.asarray(value).tolist() for name, value in spec.settings.items()},
        }

    def save(self, state: LoopState, history: list[float]) -> None:
        if is_primary_host(state.step):
            arrays = {f"state_{index}": to_numpy(leaf) for index, leaf in enumerate(jax.tree.leaves(state))}
            identity = np.frombuffer(json.dumps(self.identity).encode(), np.uint8)
            write_arrays(self.path, {"identity": identity, "history": np.array(history, np.float64), **arrays})

    def restore(self) -> tuple[LoopState, list[float]] | None:
        """Return the saved state and loss history, or None if the file does not exist.

        Raises:
            ValueError: If the file belongs to another run, or the hosts do not read the same file.
        """
        arrays = read_arrays(self.path) if os.path.exists(self.path) else None
        saved_step = -1 if arrays is None else len(arrays.get("history", ()))
        if (all_gather(np.array(saved_step, np.int32), self.initial_state.step) != saved_step).any():
            raise ValueError(f"checkpoint={self.path!r} differs between hosts. Use a path on a shared file system.")
        if arrays is None:
            return None
        leaves, structure = jax.tree.flatten(self.initial_state)
        if mismatch := self._describe_mismatch(arrays, leaves):
            raise ValueError(
                f"checkpoint={self.path!r} is not a checkpoint of this run: {mismatch}. "
                "Delete the file, or pass another path."
            )
        restored = [_to_device(arrays[f"state_{index}"], leaf) for index, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, restored), arrays["history"].tolist()

    def _describe_mismatch(self, arrays: dict[str, np.ndarray], leaves: list[Array]) -> str | None:
        if "identity" not in arrays:
            return "another program or another version of jaxgp wrote it"
        saved = json.loads(arrays["identity"].tobytes())
        changed = {name for name, value in self.identity.items() if saved.get(name) != value}
        # The traced optimizer depends on the model's shapes, and the traced loss on every other input.
        if "model" in changed:
            changed.discard("optimizer")
        descriptions = [f"different {name}" for name in ("data", "model", "optimizer") if name in changed]
        if "settings" in changed:
            values = [
                f"{name}={value}, saved {saved['settings'].get(name)}"
                for name, value in self.identity["settings"].items()
                if saved["settings"].get(name) != value
            ]
            descriptions.append(f"different settings ({'; '.join(values)})")
        if descriptions:
            return f"this run has {' and '.join(descriptions)}"
        if changed:
            return "the loss differs (a function in the model, data in a closure, the devices, or a library version)"
        saved_shapes = [array.shape for name, array in arrays.items() if name.startswith("state_")]
        if saved_shapes != [to_numpy(leaf).shape for leaf in leaves]:
            return "another version of jaxgp wrote it"
        return None


def _hash_optimizer(solver: Solver, state: LoopState) -> str:
    """Hash the traced `init` and `update`, which include every learning-rate schedule in full."""

    def apply_optimizer(parameters: PyTree, gradients: PyTree, optimizer_state: PyTree, loss: Scalar) -> PyTree:
        update = update_optimizer(solver.optimizer, gradients, optimizer_state, parameters, loss, lambda _: loss)
        return init_optimizer(solver.optimizer, parameters), update

    iterate = state.iterate
    digest = hash_function(
        apply_optimizer, iterate.parameters, iterate.direction, iterate.optimizer_state, iterate.search.loss
    )
    return digest + hash_tree(solver.line_search)


def _hash_loss(problem: MinimizationProblem, state: LoopState) -> str:
    """Hash the traced loss, which includes the arrays that it closes over."""
    arrays, static = eqx.partition(problem, eqx.is_array)

    def compute_loss(arrays: MinimizationProblem, parameters: PyTree, step: Array) -> Scalar:
        return eqx.combine(arrays, static).compute_loss(parameters, step)

    return hash_function(compute_loss, arrays, state.iterate.parameters, state.step)


def _to_device(saved: np.ndarray, template: Array) -> Array:
    if jnp.issubdtype(template.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(saved), impl=jax.random.key_impl(template))
    return jnp.asarray(saved.view(template.dtype), template.dtype)  # NumPy stores bfloat16 as raw bytes.
