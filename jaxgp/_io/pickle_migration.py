"""Reading pickles from jaxgp 0.6.0, which refer to classes by private module path and have version 1 fields."""

import dataclasses
import importlib
import os
import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._utils.module import Module
from .registry import (
    SAVED_NAMES,
    Fields,
    complete_fields,
    create_instance,
    find_saved_class,
    get_defaults,
    migrate_fields,
)

_PUBLIC_SUBMODULES = ("inducing", "kernels", "likelihoods", "means", "metrics", "objectives", "priors", "sklearn")

_TUPLE_FIELDS = {
    "Sums": ("outer", "inner", "squares", "log_variances", "penalty", "unexplained", "floored", "rows"),
    "Bounds": ("lower", "upper", "unexplained"),
}
"""The named tuples of 0.6.0, which were pickled by position, with their version 1 field names."""


def migrate_pickle(path: str | os.PathLike[str]) -> Any:
    """Load a pickle that was written with jaxgp 0.6.0. Pickle the result again to obtain a file for `pickle.load`.

    Like `pickle.load`, this can execute arbitrary code, so the file must come from a trusted source.

    Args:
        path: A file written by `pickle.dump` or `cloudpickle.dump`. It is not modified.

    Returns:
        The pickled object, with its jaxgp objects converted to the current classes and fields.

    Raises:
        pickle.UnpicklingError: If the file is not a pickle, was written by `joblib.dump`, or refers to a jaxgp
            name that has no current equivalent.
    """
    # JAX unpickles its own arrays in the default precision, which would round float64 to float32.
    with open(path, "rb") as file, jax.enable_x64(True):
        try:
            return _MigratingUnpickler(file).load()
        except (KeyError, EOFError) as error:  # The Python unpickler raises KeyError for an unknown opcode.
            raise pickle.UnpicklingError(f"{path} is truncated, compressed or not a pickle: {error!r}.") from error


class _BoundMethodPlaceholder:
    """Stands for a 0.6.0 bound method until its instance and function have been read."""


class _MigratingUnpickler(pickle._Unpickler):
    """Extends the Python unpickler, because the C one has no hook for the opcodes that create and fill objects."""

    stack: list[Any]
    memo: dict[int, Any]

    def find_class(self, module: str, name: str) -> Any:
        package, submodule, *_ = *module.split("."), ""
        if module == "joblib.numpy_pickle":
            raise pickle.UnpicklingError(
                "The file was written by joblib.dump. Load it with jaxgp 0.6.0 and write it with pickle.dump first."
            )
        if package != "jaxgp":
            return super().find_class(module, name)
        if name == "BoundMethod":
            return _BoundMethodPlaceholder
        prefix = f"{submodule}." if submodule in _PUBLIC_SUBMODULES else ""
        head, *attributes = name.split(".")
        if attributes:  # A method, whose defining class may be private. `_load_build` looks it up by name.
            return attributes[-1]
        public_module = importlib.import_module(f"jaxgp.{prefix}".rstrip("."))
        member = find_saved_class(prefix + head, 1) or getattr(public_module, head, None)
        if member is None:
            raise pickle.UnpicklingError(f"The pickle refers to {module}.{name}, which has no current equivalent.")
        return member

    def _load_newobj(self) -> None:
        cls, arguments = self.stack[-2:]
        tuple_fields = {find_saved_class(name, 1): names for name, names in _TUPLE_FIELDS.items()}
        if cls in tuple_fields:
            self.stack[-2:] = [create_instance(cls, dict(zip(tuple_fields[cls], arguments, strict=True)), 1)]
            return
        self.stack[-2:] = [instance := cls.__new__(cls, *arguments)]
        if cls in SAVED_NAMES:  # No BUILD opcode follows an object that had no fields in 0.6.0.
            vars(instance).update(get_defaults(cls))

    def _load_build(self) -> None:
        instance, state = self.stack[-2:]
        if isinstance(instance, _BoundMethodPlaceholder):
            function = state["__func__"]
            method = getattr(state["__self__"], function if isinstance(function, str) else function.__name__)
            self.memo.update({key: method for key, value in self.memo.items() if value is instance})
            self.stack[-2:] = [method]
            return
        if (type(instance) in SAVED_NAMES or isinstance(instance, Module)) and isinstance(state, dict):
            self.stack[-1] = _migrate_state(type(instance), state)
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)  # type: ignore[arg-type]

    dispatch = pickle._Unpickler.dispatch | {pickle.NEWOBJ[0]: _load_newobj, pickle.BUILD[0]: _load_build}  # type: ignore[assignment]


def _migrate_state(cls: type, state: Fields) -> Fields:
    """The current fields of `cls`, with the NumPy arrays that 0.6.0 pickled converted back to JAX arrays."""

    def convert_leaf(leaf: Any) -> Any:
        is_numeric_array = isinstance(leaf, np.ndarray) and (
            jnp.issubdtype(leaf.dtype, np.number) or leaf.dtype == bool
        )
        return jnp.asarray(leaf, leaf.dtype) if is_numeric_array else leaf

    static_names = {field.name for field in dataclasses.fields(cls) if field.metadata.get("static")}
    state = {
        name: value if name in static_names else jax.tree.map(convert_leaf, value) for name, value in state.items()
    }
    state = migrate_fields(cls, state, 1)
    return complete_fields(cls, state) if cls in SAVED_NAMES else state
