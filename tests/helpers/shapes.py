"""A run-time checker for jaxtyping annotations alone: `pytest --jaxtyping-packages=jaxgp,helpers.check_shapes`.

mypy checks the other annotations. A general checker would also replace the package's own errors for invalid arguments.
"""

import functools
import inspect
import types
import typing

import jax
from jaxtyping import AbstractArray


def matches_shape(value, annotation):
    """Return False if `value` is a JAX array, or a tuple of them, that contradicts a jaxtyping `annotation`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple and isinstance(value, tuple) and len(value) == len(arguments) and ... not in arguments:
        return all(map(matches_shape, value, arguments))
    if origin in (typing.Union, types.UnionType):
        return any(matches_shape(value, option) for option in arguments if option is not types.NoneType)
    is_array_annotation = isinstance(annotation, type) and issubclass(annotation, AbstractArray)
    return isinstance(value, annotation) if is_array_annotation and isinstance(value, jax.Array) else True


def check_shapes(function):
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if not matches_shape(value, signature.parameters[name].annotation):
                raise TypeError(f"{name} does not match {signature.parameters[name].annotation}")
        result = function(*args, **kwargs)
        if not matches_shape(result, signature.return_annotation):
            raise TypeError(f"the result does not match {signature.return_annotation}")
        return result

    return call
