"""Compilation of the package's entry points, with a bounded cache of programs."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from .device import find_committed_device, get_policy
from .module import check_modules_float64
from .precision import is_traced, is_tracing, numerical_defaults, preserve_float64

P = ParamSpec("P")
T = TypeVar("T")

_MAX_CACHED_PROGRAMS = 192
"""An executable holds up to about 150 memory maps, and Linux aborts a process that has 65,530."""

_compiler_thread = concurrent.futures.ThreadPoolExecutor(1, "jaxgp-compile")


@jax.tree_util.register_static
class StaticStructure(NamedTuple):
    """A pytree without its arrays."""

    structure: PyTreeDef
    static_leaves: tuple[Any, ...]
    """None in the position of each array."""

    def combine(self, arrays: list[Any]) -> PyTree:
        remaining = iter(arrays)
        return self.structure.unflatten([next(remaining) if leaf is None else leaf for leaf in self.static_leaves])


def split_arrays(tree: PyTree) -> tuple[list[Any], StaticStructure]:
    """Return the array leaves of `tree`, with NumPy float64 converted so that `jit` keeps it, and the remainder."""
    leaves, structure = jax.tree.flatten(tree)
    static_leaves = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
    return [preserve_float64(leaf) for leaf in leaves if eqx.is_array(leaf)], StaticStructure(structure, static_leaves)


class _Program:
    """One function, jitted for one signature. JAX frees the executable when this object is evicted.

    `eqx.filter_jit` shares one `jax.jit` among all signatures, so it would keep every executable.
    """

    def __init__(self, fn: Callable[..., Any], static: StaticStructure, compiler_options: dict[str, Any]) -> None:
        def call_on_arrays(arrays: list[Any]) -> tuple[list[Any], StaticStructure]:
            args, kwargs = static.combine(arrays)
            check_modules_float64((args, kwargs))
            with numerical_defaults():
                return split_arrays(fn(*args, **kwargs))

        call_on_arrays.__name__ = fn.__name__
        self.jitted = jax.jit(call_on_arrays, compiler_options=compiler_options or None)
        self.compilation: concurrent.futures.Future[Any] | None = None


@functools.lru_cache(_MAX_CACHED_PROGRAMS)
def _get_cached_program(
    fn: Callable[..., Any], static: StaticStructure, types: tuple[Any, ...], compiler_options: tuple[Any, ...]
) -> _Program:
    return _Program(fn, static, dict(compiler_options))


def _get_program(fn: Callable[..., Any], arrays: list[Any], static: StaticStructure) -> _Program:
    types = *((array.shape, array.dtype) for array in arrays), *map(type, static.static_leaves)
    # JAX accepts compiler options only for the outermost `jit`.
    options = () if is_traced(arrays) or is_tracing() else get_policy().compiler_options
    return _get_cached_program(fn, static, types, options)


def jit_compile(fn: Callable[P, T]) -> Callable[P, T]:
    """Jit `fn` with array leaves traced and all others static, as `eqx.filter_jit` does.

    It is traced under `numerical_defaults`, and with the policy of the device that holds its arguments. NumPy
    float64 arguments keep their precision, and narrowed posteriors are refused.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        arrays, static = split_arrays((args, kwargs))
        with jax.default_device(find_committed_device(arrays) or jax.default_device.value):
            program = _get_program(fn, arrays, static)
            if program.compilation is not None:
                program.compilation.exception()  # Waits. If it failed, the call compiles again and reports why.
            output_arrays, output_static = program.jitted(arrays)
        if not is_traced(output_arrays):  # The caller may change a memory-mapped input as soon as this returns.
            jax.block_until_ready(output_arrays[:1])
        output: T = output_static.combine(output_arrays)
        return output

    return call


def compile_in_background(fn: Callable[..., Any], *args: Any) -> None:
    """Start to compile the `jit_compile` function `fn` for arguments like `args`, so that a later call need not.

    Tracing happens on this thread, which has the caller's JAX configuration.
    """
    arrays, static = split_arrays((args, {}))
    if is_tracing() or find_committed_device(arrays):
        return
    program = _get_program(fn.__wrapped__, arrays, static)  # type: ignore[attr-defined]
    if program.compilation is None and not is_traced((arrays, (traced := program.jitted.trace(arrays)).jaxpr.consts)):
        program.compilation = _compiler_thread.submit(traced.lower().compile)
