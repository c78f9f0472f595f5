"""Reconstruction of a tree from its JSON description, its arrays and the templates in `like`."""

import functools
import inspect
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .registry import SAVED_NAMES, create_instance, find_saved_class, get_field_names, get_fields
from .serialization import (
    COLLECTION_TYPES,
    CONSTRUCTOR_ARGUMENTS,
    Templates,
    add_template,
    collect_templates,
    get_class_template_name,
    get_template_name,
)

_BUILTIN_TYPES = {cls.__name__: cls for cls in CONSTRUCTOR_ARGUMENTS}


class Deserializer:
    """The inverse of `Serializer`, for a description in format `version`."""

    def __init__(self, arrays: dict[str, np.ndarray], version: int, like: Any) -> None:
        self._arrays = arrays
        self._version = version
        self._templates = _collect_version_1_templates(like) if version == 1 else collect_templates(like)

    def deserialize(self, description: Any) -> Any:
        """The object that `description` represents."""
        if not isinstance(description, dict):
            return description
        match description:
            case {"array": key, "dtype": name}:
                values, kind = self._arrays[key].view(name), description.get("kind", "jax")
                return jnp.asarray(values, values.dtype) if kind == "jax" else values if kind == "numpy" else values[()]
            case {"dtype": name}:
                return np.dtype(name)
            case {"key": data, "implementation": implementation}:
                return jax.random.wrap_key_data(self.deserialize(data), impl=implementation)
            case {"builtin": name, "arguments": arguments}:
                return _BUILTIN_TYPES[name](*map(self.deserialize, arguments))
            case {"type": reference}:
                return self._find_class(reference)
            case {"fields": fields}:
                return create_instance(self._find_class(description), self._deserialize_values(fields), self._version)
            case {"state": state}:
                return _create_plain_object(self._find_class(description), self._deserialize_values(state))
            case {"partial": attributes}:
                parts = self._deserialize_values(attributes)
                return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
            case {"method": name, "self": instance}:
                return _bind_method(self.deserialize(instance), name)
            case {"template": name, "index": index, "keys": keys, "leaves": leaves}:
                return _unflatten_node(name, self._find_template(name, index), keys, self._deserialize_all(leaves))
            case {"template": name, "index": index}:
                return self._find_template(name, index)
            case {"opaque": name, "which": index, "numbers": leaves}:  # The version 1 form of a template.
                return _unflatten_version_1_node(name, self._find_template(name, index), self._deserialize_all(leaves))
        ((name, items),) = description.items()
        return COLLECTION_TYPES[name](self._deserialize_all(items))

    def _deserialize_all(self, descriptions: list[Any]) -> list[Any]:
        return [self.deserialize(description) for description in descriptions]

    def _deserialize_values(self, descriptions: dict[str, Any]) -> dict[str, Any]:
        return {name: self.deserialize(description) for name, description in descriptions.items()}

    def _find_class(self, reference: dict[str, Any]) -> type:
        name = reference["class"]
        return find_saved_class(name, self._version) or self._find_template(name, reference.get("index", 0))

    def _find_template(self, name: str, index: int) -> Any:
        entries = self._templates.get(name, [])
        if index >= len(entries):
            raise ValueError(
                f"The file refers to {'another ' * (index > 0)}{name}, which is not part of jaxgp. "
                "Pass gp.load(path, like=...) a model, or any other object, that contains it."
            )
        return entries[index]


def _create_plain_object(cls: Any, state: dict[str, Any]) -> Any:
    instance = cls.__new__(cls)
    if hasattr(cls, "__setstate__"):
        instance.__setstate__(state)
    else:
        vars(instance).update(state)
    return instance


def _bind_method(instance: Any, name: str) -> Any:
    if not inspect.isfunction(getattr(type(instance), name, None)):
        raise ValueError(f"The file refers to the method {type(instance).__name__}.{name}, which does not exist.")
    return getattr(instance, name)


def _unflatten_node(name: str, structure: Any, saved_keys: list[str], children: list[Any]) -> Any:
    if structure.num_leaves == len(children):
        node = structure.unflatten(children)
        paths, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if [jax.tree_util.keystr(path) for path, _ in paths] == saved_keys:
            return node
    raise ValueError(f"The {name} in `like` has structure {structure}, but the saved one has children {saved_keys}.")


def _unflatten_version_1_node(name: str, template: tuple[Any, list[Any]], numeric_leaves: list[Any]) -> Any:
    structure, static_leaves = template
    expected_count = static_leaves.count(None)
    if expected_count != len(numeric_leaves):
        raise ValueError(
            f"The {name} in `like` has {expected_count} numeric leaves, but the saved one has {len(numeric_leaves)}."
        )
    remaining = iter(numeric_leaves)
    return structure.unflatten([next(remaining) if leaf is None else leaf for leaf in static_leaves])


def _collect_version_1_templates(tree: Any) -> Templates:
    """In version 1, each object other than a module or container is one template, without its numeric leaves."""
    templates: Templates = {}

    def is_numeric(leaf: Any) -> bool:
        return eqx.is_array(leaf) or isinstance(leaf, int | float)

    def visit(node: Any, field: str) -> None:
        cls = type(node)
        if isinstance(node, type):
            add_template(templates, get_class_template_name(node), node)
        if (isinstance(node, eqx.Module | tuple) or cls in SAVED_NAMES) and get_field_names(cls) is not None:
            add_template(templates, get_class_template_name(cls), cls)
            for name, value in get_fields(node).items():
                visit(value, name)
        elif cls in (tuple, list, dict):
            for item in node.items() if cls is dict else node:
                visit(item, field)
        elif not (node is None or is_numeric(node) or isinstance(node, str | np.dtype)):
            leaves, structure = jax.tree.flatten(node)
            static_leaves = [None if is_numeric(leaf) else leaf for leaf in leaves]
            add_template(templates, get_template_name(node, field), (structure, static_leaves))

    visit(tree, "")
    return templates
