"""Kernel classes as operands of `+` and `*`, and the record of which constructor arguments were omitted."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx

from .._parameters.parameter import Parameter
from .._utils.module import replace

if TYPE_CHECKING:
    from abc import ABCMeta as ModuleMetaclass
else:
    ModuleMetaclass = type(eqx.Module)


class KernelMetaclass(ModuleMetaclass):
    """In an expression, a class stands for its instance with default arguments: `RBF + Periodic.on(0)`."""

    __module__ = "jaxgp.kernels"  # cloudpickle stores this path with a user's subclass.

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """Construct a kernel, and set `is_default` on each parameter whose argument of the same name was omitted."""
        kernel = super().__call__(*args, **kwargs)
        signature = _get_signature(cls)
        for name in signature.parameters.keys() - signature.bind_partial(*args, **kwargs).arguments.keys():
            if isinstance(parameter := vars(kernel).get(name), Parameter):
                object.__setattr__(kernel, name, replace(parameter, is_default=True))
        return kernel

    def __getattribute__(cls, name: str) -> Any:
        value = super().__getattribute__(name)
        return _accept_class(cls, value) if name == "on" else value

    def __add__(cls, other: Any) -> Any:
        return cls() + other

    def __radd__(cls, other: Any) -> Any:
        return other + cls()

    def __mul__(cls, other: Any) -> Any:
        return cls() * other

    def __rmul__(cls, other: Any) -> Any:
        return other * cls()


def _accept_class(cls: type, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any) -> Any:
        return method(*args) if args and isinstance(args[0], cls) else method(cls(), *args)

    return call


_get_signature = functools.lru_cache(256)(inspect.signature)
