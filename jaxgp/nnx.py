"""GPs inside Flax NNX modules. Needs the `nnx` extra: `pip install jaxgp[nnx]`."""

from typing import Any

import equinox as eqx
import jax
from flax import nnx
from jaxtyping import Array, PyTree

from ._parameters.tree_utils import partition
from ._utils.jit import split_arrays

__all__ = ["Fixed", "GPModule"]


class Fixed(nnx.Variable[Array]):
    """An array of a GP that is checkpointed but not trained: a frozen value, a scale, a bound or a prior's argument."""


class GPModule(nnx.Module):
    """An NNX module that holds a jaxgp model, layer or kernel, or any pytree of them.

    The leaves that `gp.partition` calls trainable become `nnx.Param`, and all other arrays become `Fixed`, so neither
    gradients nor weight decay change them. Call the GP through `model`: `self.head.model.objective(features, y)`.

    Args:
        model: The GP, with its initial values.

    Attributes:
        leaves: The variables by path, such as `"kernel.lengthscale.raw"`.

    Raises:
        TypeError: If `model` has no arrays, as a class does not.
    """

    def __init__(self, model: PyTree) -> None:
        arrays, structure = split_arrays(model)
        if not arrays:
            raise TypeError(f"model must be an instance such as gp.VariationalGP(kernel, inducing), got {model!r}.")
        paths, trainable_paths = _get_array_paths(model), _get_array_paths(partition(model)[0])
        self.leaves: nnx.Dict[nnx.Variable[Array]] = nnx.Dict()
        for path, array in zip(paths, arrays, strict=True):
            self.leaves[path] = nnx.Param(array) if path in trainable_paths else Fixed(array)
        self._paths, self._structure = nnx.static(paths), nnx.static(structure)

    @property
    def model(self) -> Any:
        """The GP with the current values of the variables."""
        return self._structure.combine([self.leaves[path][...] for path in self._paths])


def _get_array_paths(tree: PyTree) -> tuple[str, ...]:
    items = jax.tree.leaves_with_path(tree)
    return tuple(jax.tree_util.keystr(path, simple=True, separator=".") for path, leaf in items if eqx.is_array(leaf))
