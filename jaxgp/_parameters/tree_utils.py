"""Values, freezing, bounds and priors, on any pytree that holds parameters."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._data.validation import TableLike, to_numeric_array
from .._utils.jit import jit_compile
from .._utils.module import replace
from .._utils.precision import float64
from .parameter import Parameter, Prior, set_raw_scale

Tree = TypeVar("Tree")
Where = Callable[[Any], Any]


class Frozen(eqx.Module):
    """A proxy for a module, such as a network layer, that excludes its plain arrays from training."""

    module: Any

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(_stop_gradients(self.module), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _stop_gradients(self.module)(*args, **kwargs)


def _stop_gradients(module: Any) -> Any:
    arrays, static = eqx.partition(module, eqx.is_inexact_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), static)


def is_parameter(node: Any) -> bool:
    return isinstance(node, Parameter)


def is_parameter_or_frozen(node: Any) -> bool:
    """Return whether `node` is a `Parameter` or `Frozen`, which determine the trainability of their own leaves."""
    return isinstance(node, Parameter | Frozen)


def partition(tree: PyTree) -> tuple[PyTree, PyTree]:
    """Split a pytree into its trainable and fixed leaves.

    Pass only `trainable` to an optimizer, so that weight decay cannot change frozen values, scales, bounds or priors.
    Floating-point arrays outside a `Parameter` are trainable.

    Args:
        tree: Any pytree.

    Returns:
        `(trainable, fixed)`, each with None for the other's leaves. `eqx.combine` restores `tree`.
    """

    def get_filter_spec(node: Any) -> PyTree:
        if not is_parameter_or_frozen(node):
            return eqx.is_inexact_array(node)
        spec = jax.tree.map(lambda _: False, node)
        return replace(spec, raw=True) if is_parameter(node) and not node.frozen and node.raw is not None else spec

    return eqx.partition(tree, jax.tree.map(get_filter_spec, tree, is_leaf=is_parameter_or_frozen))


def freeze(model: Tree, where: Where = lambda model: model) -> Tree:
    """Exclude part of a model from training: `gp.freeze(model, lambda m: m.inducing)`.

    Args:
        model: Any pytree.
        where: A function of `model` that selects parameters, modules such as a kernel or a network, or a tuple
            of these. Defaults to the whole model.

    Returns:
        A copy of `model` with the selection frozen.

    Raises:
        TypeError: If `where` selects a plain array.
    """

    def freeze_node(node: Any) -> Any:
        if is_parameter_or_frozen(node):
            return replace(node, frozen=True, is_default=False) if is_parameter(node) else node
        if eqx.is_inexact_array(node):
            raise TypeError("A plain array cannot be frozen. Select the module that holds it, or use gp.Parameter.")
        if jax.tree_util.all_leaves([node]):
            return node

        def is_submodule(other: Any) -> bool:
            return other is not node and isinstance(other, eqx.Module)

        if isinstance(node, eqx.Module) and any(map(eqx.is_inexact_array, jax.tree.leaves(node, is_submodule))):
            return Frozen(node)
        return jax.tree.map(freeze_node, node, is_leaf=is_submodule)

    return eqx.tree_at(where, model, replace_fn=freeze_node)


def with_prior(model: Tree, where: Where, prior: Prior) -> Tree:
    """Set the prior of the selected parameters.

    The prior is a density of the constrained value, with no Jacobian term.

    Args:
        model: Any pytree.
        where: A function of `model` that selects parameters, modules that contain them, or a tuple of these.
        prior: An object with a `log_prob` method.

    Returns:
        A copy of `model` with the prior set.

    Raises:
        TypeError: If `prior` has no `log_prob`, or `where` selects no parameters.
    """
    if not hasattr(prior, "log_prob"):
        raise TypeError(f"prior must have a log_prob method, got {type(prior).__name__}.")
    return _map_selection(model, where, lambda parameter: replace(parameter, prior=prior))


def with_bounds(model: Tree, where: Where, lower: TableLike = None, upper: TableLike = None) -> Tree:
    """Set the bounds of the selected parameters, and keep their values.

    Args:
        model: Any pytree.
        where: A function of `model` that selects parameters, modules that contain them, or a tuple of these.
        lower: The lower bound. None keeps the current one, so a positive parameter stays positive.
        upper: The upper bound. None keeps the current one.

    Returns:
        A copy of `model` with the bounds set.

    Raises:
        TypeError: If `where` selects no parameters.
        ValueError: If a current value is not strictly inside the bounds.
    """

    def apply_bounds(parameter: Parameter) -> Parameter:
        old_lower, old_upper = parameter.bounds
        bounds = old_lower if lower is None else lower, old_upper if upper is None else upper
        return _rebuild_parameter(parameter, parameter.value, *bounds)

    return _map_selection(model, where, apply_bounds)


def set_value(tree: Tree, where: Where, value: TableLike) -> Tree:
    """Set the selected parameters in natural units: `gp.set_value(model, lambda m: m.kernel.lengthscale, 2.0)`.

    Their bounds, priors and frozen state are kept.

    Args:
        tree: Any pytree.
        where: A function of `tree` that selects parameters, modules that contain them, or a tuple of these.
        value: The new value. A scalar sets every entry of a parameter, and a scalar parameter takes any shape.

    Returns:
        A copy of `tree` with the value set.

    Raises:
        TypeError: If `where` selects no parameters.
        ValueError: If `value` has another shape than a parameter, or is not strictly inside its bounds.
    """
    array = to_numeric_array(value, "value")

    def apply_value(parameter: Parameter) -> Parameter:
        if array.shape and parameter.shape not in ((), array.shape):
            raise ValueError(f"value has shape {array.shape}, but the selected parameter has shape {parameter.shape}.")
        broadcast = jnp.broadcast_to(float64(array), array.shape or parameter.shape)
        return _rebuild_parameter(parameter, broadcast, *parameter.bounds)

    return _map_selection(tree, where, apply_value)


def _rebuild_parameter(parameter: Parameter, value: TableLike, lower: TableLike, upper: TableLike) -> Parameter:
    rebuilt = Parameter(
        value,
        lower=lower,
        upper=upper,
        scale=jnp.abs(parameter.scale),
        frozen=parameter.frozen,
        prior=parameter.prior,
        name="The selected parameter",
    )
    return set_raw_scale(rebuilt, parameter.raw_scale)


def map_parameters(transform: Callable[[Parameter], Any], tree: Tree) -> Tree:
    """Apply `transform` to every `Parameter` in `tree`."""
    return jax.tree.map(lambda leaf: transform(leaf) if is_parameter(leaf) else leaf, tree, is_leaf=is_parameter)


def get_parameters(tree: PyTree) -> list[Parameter]:
    return list(filter(is_parameter, jax.tree.leaves(tree, is_parameter)))


def _map_selection(model: Tree, where: Where, transform: Callable[[Parameter], Parameter]) -> Tree:
    def transform_subtree(node: Any) -> Any:
        if not get_parameters(node):
            raise TypeError("`where` must select parameters, as in `lambda m: m.kernel.lengthscale`.")
        return map_parameters(transform, node)

    return eqx.tree_at(where, model, replace_fn=transform_subtree)


@jit_compile
def log_prior(model: PyTree) -> Float[Array, ""]:
    """Sum the log prior densities of all parameters.

    Args:
        model: Any pytree.

    Returns:
        Σ prior.log_prob(value), which is 0 if no parameter has a prior.
    """
    return sum((jnp.sum(p.prior.log_prob(p.value)) for p in get_parameters(model) if p.prior is not None), float64(0))
