"""Trainable arrays, stored in unconstrained coordinates."""

from typing import Any, ClassVar, Literal, Protocol, TypeVar, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float, PyTree

from .._data.validation import NumericArray, TableLike, check_values, to_numeric_array, to_numpy_if_concrete
from .._utils.module import Module, replace
from .._utils.precision import check_float64, float64, is_narrow_float, is_traced_float32

T = TypeVar("T")
BoundKind = Literal["none", "lower", "upper", "both"]


@runtime_checkable
class Prior(Protocol):
    """An object with a log density, such as `gp.priors.LogNormal` or a NumPyro distribution."""

    def log_prob(self, value: Any) -> Any: ...


class Parameter(Module):
    """A trainable array, optionally bounded: `value = offset + scale * link(raw)`.

    The link is the identity with no bounds, `exp` with one, and the sigmoid with two.

    Optimizers update only `raw`. A unit step in `raw` changes an unbounded value by `scale` and multiplies a
    positive value by e, so step sizes do not depend on the units of the data.

    Args:
        value: The initial value, strictly inside the bounds.
        lower: A lower bound, or None.
        upper: An upper bound, or None.
        scale: The typical change of an unbounded value. Defaults to the value's magnitude, or 1 at zero.
        frozen: Whether the parameter is excluded from training.
        prior: A distribution of the value, whose log density `fit` adds to the objective.
        name: The name of `value` in error messages.

    Raises:
        TypeError: If `value`, a bound or `scale` is not numeric.
        ValueError: If `value` is not finite or violates a bound, or if a bound or `scale` does not broadcast to it.
    """

    raw: Float[Array, "..."]
    offset: Float[Array, "..."]
    scale: Float[Array, "..."]
    prior: Prior | None
    bound_kind: BoundKind = eqx.field(static=True)
    frozen: bool = eqx.field(static=True)
    raw_scale: Float[Array, "..."] | None = None
    """A factor on `raw`, which shortens the optimizer's steps in a sensitive value such as a period."""
    is_default: bool = eqx.field(static=True, default=False)
    """Whether a kernel's constructor was given no value for it, so that `from_data` chooses one."""
    any_precision_fields: ClassVar[tuple[str, ...]] = ("raw",)

    def __init__(
        self,
        value: TableLike,
        *,
        lower: TableLike = None,
        upper: TableLike = None,
        scale: TableLike = None,
        frozen: bool = False,
        prior: Prior | None = None,
        name: str = "value",
    ) -> None:
        value = to_numeric_array(value, name)
        check_values(np.isfinite, value, name, "it must be finite.")
        lower = _validate_bound(lower, "lower", value, name, np.greater)
        upper = _validate_bound(upper, "upper", value, name, np.less)
        scale = _validate_broadcastable(scale, "scale", value, name)
        check_values(np.isfinite, scale, "scale", "it must be finite.")
        self.bound_kind = ("none", "lower", "upper", "both")[(lower is not None) + 2 * (upper is not None)]
        self.raw, self.offset, self.scale = _compute_coordinates(*jax.tree.map(float64, (value, lower, upper, scale)))
        self.prior = prior
        self.frozen = frozen
        self.raw_scale, self.is_default = None, False
        if is_traced_float32(value):  # `raw` is 0 unless there are two bounds, so this loses no precision.
            self.raw = self.raw.astype(jnp.float32)

    @property
    def value(self) -> Float[Array, "..."]:
        """The constrained value. Raises a TypeError if `offset` or `scale` has been rounded to float32."""
        raw, (offset, scale) = self._link_input, self._offset_and_scale
        if self.bound_kind != "none":
            raw = jax.nn.sigmoid(raw) if self.bound_kind == "both" else jnp.exp(raw)
        return stop_gradient(offset) + stop_gradient(scale) * raw

    @property
    def log_jacobian(self) -> Float[Array, ""]:
        """Σ log |d value / d raw|, over the entries that `raw` can change."""
        raw, (_, scale) = self._link_input, self._offset_and_scale
        derivative = jnp.abs(scale if self.raw_scale is None else scale * float64(self.raw_scale))
        total = stop_gradient(jnp.log(jnp.where(derivative > 0, derivative, 1))).sum()
        if self.bound_kind == "both":
            return total - (jax.nn.softplus(raw) + jax.nn.softplus(-raw)).sum()
        return total if self.bound_kind == "none" else total + raw.sum()

    @property
    def _link_input(self) -> Float[Array, "..."]:
        raw = stop_gradient(float64(self.raw)) if self.frozen else float64(self.raw)
        return raw if self.raw_scale is None else raw * stop_gradient(float64(self.raw_scale))

    @property
    def _offset_and_scale(self) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        check_float64(self.offset, "Parameter.offset")
        check_float64(self.scale, "Parameter.scale")
        return float64(self.offset), float64(self.scale)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return self.raw.shape

    @property
    def bounds(self) -> tuple[Array | None, Array | None]:
        """The pair (lower, upper), with None for an absent bound."""
        offset, scale = self._offset_and_scale
        if self.bound_kind == "both":
            return offset, offset + scale
        return offset if self.bound_kind == "lower" else None, offset if self.bound_kind == "upper" else None

    def __repr__(self) -> str:
        # The halves of `gp.partition`, and narrowed parameters, have no value.
        has_value = eqx.is_array(self.raw) and all(
            eqx.is_array(leaf) and not is_narrow_float(leaf) for leaf in (self.offset, self.scale)
        )
        values = to_numpy_if_concrete(self.value) if has_value else None
        if values is None:
            return f"Parameter({self.raw!r})"
        text = np.array2string(values, threshold=8, edgeitems=2, separator=", ", formatter={"all": "{:.4g}".format})
        return (text if values.ndim < 2 else f"array{values.shape}") + (" (frozen)" if self.frozen else "")

    def __pdoc__(self, **_: Any) -> Any:
        import wadler_lindig  # Equinox's pretty-printer, which calls this.

        return wadler_lindig.TextDoc(repr(self))


def _validate_broadcastable(
    argument: TableLike, argument_name: str, value: NumericArray, name: str
) -> NumericArray | None:
    """Convert an optional argument, and check that it broadcasts to the shape of `value`."""
    if argument is None:
        return None
    array = to_numeric_array(argument, argument_name)
    sizes = zip(array.shape[::-1], value.shape[::-1], strict=False)
    if array.ndim > value.ndim or any(size not in (1, expected) for size, expected in sizes):
        raise ValueError(f"{argument_name} has shape {array.shape}, but {name} has shape {value.shape}.")
    return array


def _validate_bound(
    bound: TableLike, bound_name: str, value: NumericArray, name: str, compare: np.ufunc
) -> NumericArray | None:
    """Check `compare(value, bound)`, and return the bound, or None if it is absent or infinite."""
    bound = _validate_broadcastable(bound, bound_name, value, name)
    if (limit := to_numpy_if_concrete(bound)) is None:
        return bound
    check_values(lambda x: ~np.isnan(x), limit, bound_name, "a bound must be a number or None.")
    check_values(lambda x: compare(x, limit), value, name, f"it must be {compare.__name__} than {limit}.")
    if np.isinf(limit).all():
        return None
    check_values(np.isfinite, limit, bound_name, "its entries must be all finite or all infinite.")
    return bound


@jax.jit
def _compute_coordinates(value: Array, lower: Any, upper: Any, scale: Any) -> tuple[Array, Array, Array]:
    """Compute (raw, offset, scale). Only `raw` has a nonzero derivative with respect to `value`."""
    initial, lower, upper, scale = jax.tree.map(
        lambda array: jnp.broadcast_to(stop_gradient(array), value.shape), (value, lower, upper, scale)
    )
    if lower is None and upper is None:
        offset = initial
        scale = jnp.where(initial == 0, 1, jnp.abs(initial)) if scale is None else scale
        raw = (value - offset) / jnp.where(scale == 0, 1, scale)
    elif lower is None or upper is None:
        offset = upper if lower is None else lower
        scale = initial - offset
        raw = jnp.log((value - offset) / scale)
        # A traced value that violates its bound cannot raise an error, so it becomes NaN.
        raw = jnp.where(scale * (-1 if lower is None else 1) > 0, raw, jnp.nan)
    else:
        offset, scale = lower, upper - lower
        raw = jnp.log((value - lower) / (upper - value))
    return raw, offset, scale


def set_raw_scale(parameter: Parameter, raw_scale: Float[Array, "..."] | None) -> Parameter:
    """Return a parameter with the same value and another `raw_scale`."""
    if raw_scale is None:
        return parameter
    raw_scale = jnp.broadcast_to(raw_scale, parameter.shape)
    raw = parameter.raw if parameter.raw_scale is None else parameter.raw * parameter.raw_scale
    return replace(parameter, raw=raw / raw_scale, raw_scale=raw_scale)


def to_positive_parameter(value: TableLike, name: str, *, max_ndim: int = 0) -> Parameter:
    """Convert a constructor argument to a positive `Parameter` of at most `max_ndim` dimensions, unless it is one."""
    return _validate_ndim(
        value if isinstance(value, Parameter) else Parameter(value, lower=0, name=name), name, max_ndim
    )


def to_real_parameter(value: TableLike, name: str, *, max_ndim: int = 0) -> Parameter:
    """Convert a constructor argument to an unbounded `Parameter`, as `to_positive_parameter` does."""
    return _validate_ndim(value if isinstance(value, Parameter) else Parameter(value, name=name), name, max_ndim)


def _validate_ndim(parameter: Parameter, name: str, max_ndim: int) -> Parameter:
    if len(parameter.shape) > max_ndim:
        expected = ("a scalar", "a scalar or a vector", "at most a matrix")[max_ndim]
        raise ValueError(f"{name} has shape {parameter.shape}, but {expected} is expected.")
    return parameter


def get_objective_dtype(data_dtype: np.dtype, tree: PyTree) -> np.dtype:
    """Return float32 if the `raw` of a parameter in `tree` is a float32 tracer, and otherwise `data_dtype`.

    A float32 program that traces parameters, as NumPyro's samplers do, expects a float32 objective.
    """
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, Parameter))
    is_float32 = any(isinstance(node, Parameter) and is_traced_float32(node.raw) for node in nodes)
    return np.dtype(np.float32) if is_float32 else data_dtype


def widen_parameters(tree: T) -> T:
    """Convert the `raw` of every parameter in `tree` to float64."""

    def widen(node: Any) -> Any:
        return replace(node, raw=float64(node.raw)) if isinstance(node, Parameter) else node

    return jax.tree.map(widen, tree, is_leaf=lambda node: isinstance(node, Parameter))
