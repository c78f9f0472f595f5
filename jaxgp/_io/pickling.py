"""Pickling by saved name and format version, so that a pickle refers to no private module."""

import copyreg
import sys
from typing import Any

from .._utils.module import unwrap_arrays, wrap_arrays
from .registry import FORMAT_VERSION, SAVED_NAMES, Fields, check_version, create_instance, find_saved_class, get_fields


def configure_pickling(*public_module_names: str) -> None:
    """Register the reducer of each saved class, and set `__module__` of the classes that the named modules export.

    `copyreg` matches exact types, so user-defined subclasses keep the default protocol. A class is itself pickled
    by `__module__`, for example in `GPRegressor(kernel=RBF)` or as the base of a class that cloudpickle serializes.
    """
    for cls in SAVED_NAMES:
        copyreg.pickle(cls, _reduce_object)
    for module in (sys.modules[name] for name in public_module_names):
        for name in module.__all__:
            if isinstance(member := getattr(module, name), type):
                member.__module__ = module.__name__


def _reduce_object(instance: Any) -> tuple[Any, ...]:
    return _restore_object, (FORMAT_VERSION, SAVED_NAMES[type(instance)], wrap_arrays(get_fields(instance)))


def _restore_object(version: int, name: str, fields: Fields) -> Any:
    """Pickles call this as `jaxgp._restore_object`, so its name and signature are part of the format."""
    check_version(version, "The pickle")
    cls = find_saved_class(name, version)
    if cls is None:
        raise ValueError(f"The pickle refers to the class {name}, which this jaxgp does not define. Upgrade jaxgp.")
    return create_instance(cls, unwrap_arrays(fields), version)


_restore_object.__module__ = "jaxgp"
