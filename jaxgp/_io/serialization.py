"""Conversion of a tree to a JSON description and a dict of arrays. Values that cannot be restored are rejected."""

import collections
import copyreg
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from .registry import SAVED_NAMES, get_field_names, get_fields

Templates = dict[str, list[Any]]
"""Classes, functions and pytree structures from outside jaxgp, by name. Those that share a name are in tree order."""

COLLECTION_TYPES = {cls.__name__: cls for cls in (tuple, list, set, frozenset, bytes, dict, collections.OrderedDict)}
"""Types that are constructed from an iterable of their items."""

CONSTRUCTOR_ARGUMENTS: dict[type, Callable[[Any], tuple[object, ...]]] = {
    slice: operator.attrgetter("start", "stop", "step"),
    range: operator.attrgetter("start", "stop", "step"),
    complex: operator.attrgetter("real", "imag"),
    operator.itemgetter: lambda getter: getter.__reduce__()[1],
}
"""Types that are constructed from positional arguments, with the function that extracts them."""


class Serializer:
    """Describes a tree as JSON, and collects its `arrays` and the `templates` that the description refers to."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.templates: Templates = {}
        self._ancestor_ids: set[int] = set()

    def serialize(self, node: Any, path: str, field: str = "") -> Any:
        """Describe `node`, which is at `path` in the tree. `field` is the name of the innermost enclosing field."""
        if node is None or type(node) in (bool, int, float, str):
            return node
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            return self._serialize_array(node, path)
        if isinstance(node, np.dtype):
            name = _find_dtype_name(node)
            return {"dtype": name} if name else self._reject(path, f"dtype {node} is not supported")
        if isinstance(node, type):
            return {"type": self._serialize_class(node)}
        if id(node) in self._ancestor_ids:
            return self._reject(path, "it contains a reference to itself")
        self._ancestor_ids.add(id(node))
        description = self._serialize_object(node, path, field)
        self._ancestor_ids.remove(id(node))
        return description

    def _serialize_object(self, node: Any, path: str, field: str) -> Any:
        def serialize_items(items: Iterable[Any]) -> list[Any]:
            return [self.serialize(item, f"{path}[{index}]", field) for index, item in enumerate(items)]

        def serialize_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
            return {name: self.serialize(value, f"{path}.{name}", name) for name, value in attributes.items()}

        cls = type(node)
        if cls in (dict, collections.OrderedDict):
            items = [
                {"tuple": [self.serialize(part, f"{path}[{key!r}]", field) for part in (key, value)]}
                for key, value in node.items()
            ]
            return {cls.__name__: items}
        if cls in COLLECTION_TYPES.values():
            return {cls.__name__: serialize_items(node)}
        if cls in CONSTRUCTOR_ARGUMENTS:
            return {"builtin": cls.__name__, "arguments": serialize_items(CONSTRUCTOR_ARGUMENTS[cls](node))}
        if cls is functools.partial:
            return {"partial": serialize_attributes({"func": node.func, "args": node.args, "keywords": node.keywords})}
        if _is_bound_method(node):
            return {"method": node.__func__.__name__, "self": self.serialize(node.__self__, f"{path}.__self__", field)}
        if _is_saved_by_fields(node):
            return self._serialize_class(cls) | {"fields": serialize_attributes(get_fields(node))}
        if _is_pytree_node(node):
            children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
            keys = [jax.tree_util.keystr(key) for key, _ in children]
            template = self._add_template(get_template_name(node, field), structure)
            leaves = [self.serialize(child, path + key, field) for key, (_, child) in zip(keys, children, strict=True)]
            return template | {"keys": keys, "leaves": leaves}
        state = None if _is_function(node) else _get_plain_state(node)
        if state:
            return self._serialize_class(cls) | {"state": serialize_attributes(state)}
        if _is_function(node) or isinstance(node, jax.tree_util.PyTreeDef | inspect.Signature) or state == {}:
            return self._add_template(get_template_name(node, field), node)
        return self._reject(path, f"type {cls.__module__}.{cls.__qualname__} is not supported")

    def _serialize_array(self, array: Any, path: str) -> Any:
        if isinstance(array, jax.core.Tracer):
            return self._reject(path, "it is a tracer; call gp.save outside jit, grad and vmap")
        if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            implementation = jax.random.key_impl(array)
            if not isinstance(implementation, str):
                return self._reject(path, f"PRNG implementation {implementation} is not supported")
            return {"key": self._serialize_array(jax.random.key_data(array), path), "implementation": implementation}
        if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
            return self._reject(path, f"the array subclass {type(array).__name__} is not supported")
        values = np.asarray(array)
        dtype_name = _find_dtype_name(values.dtype)
        if dtype_name is None:
            return self._reject(path, f"dtype {values.dtype} is not supported")
        key = str(len(self.arrays))
        # The `.npy` header cannot represent extension dtypes such as bfloat16, so they are stored as raw bytes.
        self.arrays[key] = values.view(f"V{values.itemsize}") if values.dtype.isbuiltin == 2 else values
        kind = "jax" if isinstance(array, jax.Array) else "numpy" if isinstance(array, np.ndarray) else "scalar"
        return {"array": key, "dtype": dtype_name, "kind": kind}

    def _serialize_class(self, cls: type) -> dict[str, Any]:
        if cls in SAVED_NAMES:
            return {"class": SAVED_NAMES[cls]}
        name = get_class_template_name(cls)
        return {"class": name, "index": add_template(self.templates, name, cls)}

    def _add_template(self, name: str, template: Any) -> dict[str, Any]:
        return {"template": name, "index": add_template(self.templates, name, template)}

    def _reject(self, path: str, reason: str) -> Any:
        raise TypeError(f"gp.save cannot store {path}: {reason}. Convert or remove that value.")


class _TemplateCollector(Serializer):
    """Traverses a tree in the order of `Serializer`, but skips arrays and unsupported values."""

    def _serialize_array(self, array: Any, path: str) -> None:
        return None

    def _reject(self, path: str, reason: str) -> None:
        return None


def collect_templates(tree: Any) -> Templates:
    """The templates that a description of `tree` would refer to."""
    collector = _TemplateCollector()
    collector.serialize(tree, "like")
    return collector.templates


def add_template(templates: Templates, name: str, template: Any) -> int:
    """Insert `template` under `name` unless it is present, and return its index."""
    entries = templates.setdefault(name, [])
    if template not in entries:
        entries.append(template)
    return entries.index(template)


def get_class_template_name(cls: type) -> str:
    return f"class {cls.__name__}"


def get_template_name(node: Any, field: str) -> str:
    return f"{field or 'object'} {getattr(node, '__name__', type(node).__name__)}"


def _find_dtype_name(dtype: np.dtype) -> str | None:
    """A string that `np.dtype` parses to `dtype`, or None for object and structured dtypes."""
    if dtype.hasobject or dtype.names is not None or dtype.subdtype is not None:
        return None
    return dtype.name if dtype.isnative and (dtype.isbuiltin == 2 or dtype.kind in "biufc") else dtype.str


def _is_function(node: Any) -> bool:
    """Whether `node` is a function, including ufuncs and the results of `jax.jit` and `jax.custom_jvp`."""
    return callable(node) and hasattr(node, "__name__")


def _is_bound_method(node: Any) -> bool:
    """Whether `node` is a Python or Equinox bound method that attribute lookup on its instance reproduces."""
    function = getattr(node, "__func__", None)
    return inspect.isfunction(function) and getattr(type(node.__self__), function.__name__, None) is function


def _is_pytree_node(node: Any) -> bool:
    return jax.tree_util.is_tree_node(type(node))


def _is_saved_by_fields(node: Any) -> bool:
    if type(node) in SAVED_NAMES:
        return True
    if get_field_names(type(node)) is None or _is_function(node):
        return False
    # Any other dataclass may have attributes that are not fields.
    return isinstance(node, enum.Enum) or _is_pytree_node(node) or not hasattr(node, "__dict__")


def _get_plain_state(node: Any) -> dict[str, Any] | None:
    """The attributes of an object that consists of its class and a dict of attributes, or None for other objects."""
    try:
        constructor, arguments, state, *iterators = node.__reduce_ex__(2)
    except (TypeError, ValueError):  # It is not picklable, or it is reduced to a constructor call with no state.
        return None
    if constructor is not copyreg.__newobj__ or len(arguments) != 1 or any(iterators):  # type: ignore[attr-defined]
        return None
    state = {} if state is None else state
    return state if type(state) is dict and all(type(name) is str for name in state) else None
