"""Float64 arithmetic inside programs whose default is float32.

The flag set here allows float64 arrays on request, and changes no default dtype. Code in this package must therefore
run under `jit`, and give a dtype to each constant that it does not just add or multiply: `jnp.eye(m)`, `jnp.sqrt(5.0)`
and the branches of `jnp.where` would all be float32.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, Float, PyTree

jax.config.update("jax_explicit_x64_dtypes", "allow")

_ALIGNMENT_BYTES = 64


def float64(value: Any) -> Float[Array, "..."]:
    """Return `value` as a float64 JAX array, whatever the default dtype, that shares no memory with a NumPy input."""
    if isinstance(value, jax.Array):
        return value if value.dtype == np.float64 and not value.weak_type else jnp.asarray(value, jnp.float64)
    # JAX reads host memory after the call returns, so it gets a private copy. It adopts an aligned one as it is.
    value = np.asarray(value)
    buffer = np.empty(value.size + _ALIGNMENT_BYTES // 8)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES // 8
    copy = buffer[start : start + value.size].reshape(value.shape)
    copy[...] = value
    return jnp.asarray(copy, jnp.float64)


def preserve_float64(leaf: Any) -> Any:
    """Convert a NumPy float64 leaf to a JAX array, because with x64 off `jit` would round it to float32."""
    return float64(leaf) if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype == np.float64 else leaf


def is_narrow_float(value: Any) -> bool:
    """Return whether `value` is a floating-point array of at most 32 bits."""
    return eqx.is_array(value) and jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 8


def check_float64(value: Any, name: str) -> None:
    """Raise a TypeError if `value`, which the package stored as float64, has been rounded to a narrower dtype."""
    if is_narrow_float(value):
        raise TypeError(
            f"{name} has dtype {value.dtype}, but jaxgp stored it as float64, so results would be wrong. "
            "Restore the checkpoint inside `with jax.enable_x64():`. If the leaves were NumPy arrays, convert them "
            "before `jit` with `jax.tree.map(lambda x: jnp.asarray(x, x.dtype), tree)`. Never cast a GP to float32."
        )


@contextlib.contextmanager
def numerical_defaults() -> Iterator[None]:
    """Trace with JAX's default settings for products and broadcasting, whatever the program has configured.

    The default precision leaves float64 products in float64, whereas a preset such as F32_F32_F32 would round them.

    JAX traces a custom derivative rule after the function has returned, so each rule needs this as well.
    """
    with jax.default_matmul_precision("default"), jax.numpy_rank_promotion("allow"):
        yield


def is_traced(tree: PyTree) -> bool:
    """Return whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Return whether the caller is inside a JAX transformation, whose tracers a closure can hide from `is_traced`."""
    with jax.core.eval_context():
        top_level_state = get_opaque_trace_state()
    return bool(get_opaque_trace_state() != top_level_state)


def is_traced_float32(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.dtype == np.float32 and not jax.config.jax_enable_x64


def get_result_dtype(*inputs: Any) -> np.dtype:
    """Return float32 if all floating-point `inputs` have at most 32 bits, and otherwise float64."""
    arrays = [value for value in inputs if eqx.is_array(value) and jnp.issubdtype(value.dtype, jnp.floating)]
    return np.dtype(np.float32 if arrays and all(map(is_narrow_float, arrays)) else np.float64)


def apply_to_rows(function: Any, X: Float[Array, "n d"]) -> Float[Array, "n ..."]:
    """Map `function` over rows in float64. Its own arrays are widened, because convolutions need equal dtypes."""
    widened = jax.tree.map(lambda leaf: float64(leaf) if eqx.is_inexact_array(leaf) else leaf, function)
    return float64(jax.vmap(widened)(X))
