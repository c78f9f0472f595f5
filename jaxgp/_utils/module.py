"""What this package adds to equinox's modules: hashing, pickling and replacement of fields."""

import dataclasses
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .precision import check_float64

T = TypeVar("T")


class Module(eqx.Module):
    """An equinox module that can be pickled in float64, and that `jax.jit` accepts along with its methods."""

    requires_float64: ClassVar[bool] = False
    """Whether `jit_compile` refuses an instance in which an array of one of the package's classes is not float64."""
    any_precision_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that are exempt from that check."""

    def __init_subclass__(cls, init: bool = True) -> None:
        """Accept `init=False`, which tells type checkers that a subclass inherits its constructor."""
        super().__init_subclass__()

    if not TYPE_CHECKING:  # A type checker would take this to allow any attribute.

        def __getattribute__(self, name: str) -> Any:
            value = object.__getattribute__(self, name)
            is_method = isinstance(value, types.MethodType) and value.__self__ is self and not name.startswith("__")
            return BoundMethod(value.__func__, self) if is_method else value

    def __eq__(self, other: object) -> Any:
        # `jax.jit` compares the callables that it compiles, also inside a trace, where it needs a concrete result.
        with jax.ensure_compile_time_eval():
            return self is other or super().__eq__(other)

    def __hash__(self) -> int:
        """Hash only what equal modules share and arrays can provide: the class and the shapes of the leaves."""
        return hash((type(self), *(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(self))))

    def __getstate__(self) -> dict[str, Any]:
        """For user-defined subclasses. Registered classes are pickled by `_io.pickling`."""
        return wrap_arrays(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(unwrap_arrays(state))


class _ModuleWithMethod(eqx.Module):
    def method(self) -> None:
        """Exposes equinox's class of bound methods, which has no public name."""


class BoundMethod(type(_ModuleWithMethod().method)):  # type: ignore[misc]
    """A method as a pytree that holds its instance. Like Python's own, it is hashable and compares by identity."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundMethod) and self.__wrapped__ == other.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name, because the function's own path is private."""
        return getattr, (self.__self__, self.__func__.__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class _PicklableArray:
    """Pickles a JAX array with its dtype. JAX's own protocol rounds float64 to float32 when x64 is off."""

    array: jax.Array

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_array, (np.asarray(self.array),)

    def __deepcopy__(self, memo: dict[int, Any]) -> jax.Array:
        return self.array.copy()


def _restore_array(values: np.ndarray) -> jax.Array:
    """Pickles call this as `jaxgp._restore_array`, so its name and signature are part of the format."""
    return jnp.asarray(values, values.dtype)


_restore_array.__module__ = "jaxgp"


def wrap_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    """Wrap the JAX arrays in `fields` for pickling. Nested `Module`s wrap their own."""

    def wrap(leaf: Any) -> Any:
        is_numeric = isinstance(leaf, jax.Array) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
        return _PicklableArray(leaf) if is_numeric else leaf

    return _map_field_leaves(wrap, fields)


def unwrap_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    """Invert `wrap_arrays`. Only `copy.copy` passes the wrappers through unchanged."""
    return _map_field_leaves(lambda leaf: leaf.array if isinstance(leaf, _PicklableArray) else leaf, fields)


def _map_field_leaves(function: Callable[[Any], Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Fields in which no leaf changes are not rebuilt, which preserves their identity and dict order."""

    def map_leaves(tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(tree, is_leaf=lambda node: isinstance(node, Module))
        results = [function(leaf) for leaf in leaves]
        return tree if all(map(operator.is_, leaves, results)) else jax.tree.unflatten(structure, results)

    return {name: map_leaves(value) for name, value in fields.items()}


def replace(module: T, **changes: Any) -> T:
    """Return a copy of `module` with some fields changed, including static ones, without calling `__init__`."""
    return copy_fields(type(module), module, **changes)


def copy_fields(cls: type[T], source: object, /, **changes: Any) -> T:
    """Create a `cls` whose fields are `changes`, or else the attributes of `source`, without calling `__init__`."""
    copy = object.__new__(cls)
    for field in dataclasses.fields(cls):  # type: ignore[arg-type]
        object.__setattr__(copy, field.name, changes.pop(field.name, getattr(source, field.name)))
    assert not changes, f"{cls.__name__} has no fields {list(changes)}"
    return copy


def check_modules_float64(tree: PyTree, is_required: bool = False) -> None:
    """Raise a TypeError if a module in `tree` sets `requires_float64` and holds a narrowed array at any depth.

    The arrays of classes from outside the package, such as a network or a custom kernel, may have any dtype.
    """
    for module in jax.tree.leaves(tree, lambda node: isinstance(node, Module)):
        if not isinstance(module, Module):
            continue
        cls, is_checked = type(module), is_required or module.requires_float64
        for name, value in vars(module).items():
            if is_checked and cls.__module__.partition(".")[0] == "jaxgp" and name not in cls.any_precision_fields:
                check_float64(value, f"{cls.__name__}.{name}")
            check_modules_float64(value, is_checked)
