"""Scaled squared distances and phase differences that stay accurate on offset and widely spread inputs.

There are two formulas for r² = Σₖ (aₖ − bₖ)² / ℓₖ². Direct differences are accurate for all inputs, but take one pass
over the (m, n) result for each column. The expansion |a|² − 2 a·b + |b|² takes one matrix product, but it and its
tangents have an absolute error of order eps · |a|². It is selected at run time, only if that error is negligible.
Periodic functions of a − b are treated in the same way, with the angle difference identity as their expansion.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt64

from .._transforms.chunked_vmap import any_in_batch
from .._utils.device import get_policy
from .._utils.precision import float64, numerical_defaults
from .._utils.typing import Flag

_MAX_SQUARED_NORM = 2.0**14
"""The largest centered and scaled |a|² for the expansion, whose error in r² is then about 1e-11."""

_MAX_CYCLES = 2.0**14
"""The largest number of periods between a and the center for the angle difference identity, with the same error."""

_MIN_RELATIVE_SQUARED_DISTANCE = 1e-9
"""The smallest nonzero r² / |a|² for the expansion, if the relative error in r² must also be small."""

_NUM_PROJECTIONS = 3


def compute_squared_distances(
    A: Float[Array, "m d"], B: Float[Array, "n d"], lengthscale: Float[Array, "*#d"], *, is_smooth: bool = True
) -> Float[Array, "m n"]:
    """Compute r² = Σₖ (aₖ − bₖ)² / ℓₖ² for each pair of rows. Equal rows give exactly zero.

    Args:
        A: The first inputs, which must not be sharded.
        B: The second inputs.
        lengthscale: A scalar, or one value for each column.
        is_smooth: Whether the caller's function of r² has a bounded derivative at zero. If not, as for exp(−r),
            nearly equal rows need a small relative error in r², not only a small absolute error.
    """
    inverse_lengthscale = jnp.broadcast_to(1 / lengthscale, A.shape[1:])
    # An accelerator fuses an unrolled sum into one kernel, whereas a conditional synchronizes with the host.
    if _is_small(A, B) or (_is_unrolled(A) and not get_policy().is_cpu):
        return sum_over_columns(_square_difference, A, B, inverse_lengthscale)
    center = _compute_center(A)
    use_differences = _is_ill_conditioned(*jax.lax.stop_gradient((A, B, inverse_lengthscale)), center, is_smooth)
    return _compute_squared_distances(A, B, inverse_lengthscale, center, any_in_batch(use_differences))


def evaluate_periodic(
    from_differences: Callable[[], Array],
    from_phases: Callable[[Array, Array], Array],
    A: Float[Array, "m d"],
    B: Float[Array, "n d"],
    frequency: Float[Array, " d"],
) -> Float[Array, "m n"]:
    """Evaluate a periodic function of a − b by the faster of two equivalent formulas, if that one is accurate.

    Args:
        from_differences: The accurate formula, in terms of `sum_over_columns`.
        from_phases: The fast formula, a function of the phases 2π · frequency · (x − center) of `A` and of `B`.
        A: The first inputs, which must not be sharded.
        B: The second inputs.
        frequency: The cycles per unit of each column.
    """
    if _is_small(A, B):
        return from_differences()
    center = _compute_center(A)
    cycles = jax.lax.stop_gradient((A - center) * frequency[None, :])
    return _select_formula(
        any_in_batch((jnp.abs(cycles) > _MAX_CYCLES).any()),
        from_differences,
        lambda: from_phases(*((X - center) * (2 * math.pi * frequency[None, :]) for X in (A, B))),
    )


def sum_over_columns(
    term: Callable[..., Array], A: Float[Array, "m d"], B: Float[Array, "n d"], *parameters: Float[Array, " d"]
) -> Float[Array, "m n"]:
    """Compute Σₖ term(aₖ − bₖ, *parametersₖ) for each pair of rows, with O(m n) memory in reverse mode."""
    if not _is_unrolled(A):
        return _scan_columns(term, A, B, *parameters)
    # The product with the identity is exact and makes each column contiguous, which XLA needs to vectorize.
    B_columns = jnp.eye(B.shape[1], dtype=B.dtype) @ B.T
    return functools.reduce(jnp.add, map(_make_column_term(term), *map(jnp.unstack, (A.T, B_columns, *parameters))))


def _scan_columns(term: Callable[..., Array], A: Array, B: Array, *parameters: Array) -> Array:
    """`sum_over_columns` as a loop, whose compile time is independent of the number of columns."""
    compute_term, columns = _make_column_term(term), (A.T, B.T, *parameters)
    initial = jnp.zeros_like(compute_term(*(array[0] for array in columns)))  # Has the sharding of the terms.
    return jax.lax.scan(lambda total, column: (total + compute_term(*column), None), initial, columns)[0]


def _make_column_term(term: Callable[..., Array]) -> Callable[..., Array]:
    # Subtraction comes first: a · scale − b · scale can compile to a fused multiply-add, which is nonzero at a = b.
    return jax.checkpoint(lambda a, b, *parameters: term(a[:, None] - b[None, :], *parameters), prevent_cse=False)


def _square_difference(difference: Array, inverse_lengthscale: Array) -> Array:
    return (difference * inverse_lengthscale) ** 2


def _is_small(A: Array, B: Array) -> bool:
    return A.size * len(B) <= get_policy().max_direct_distance_elements


def _is_unrolled(A: Array) -> bool:
    return A.shape[1] <= get_policy().max_unrolled_features


def _select_formula(use_differences: Array, direct: Callable[[], Array], expanded: Callable[[], Array]) -> Array:
    # Without rematerialization, each branch would fill the residuals of the other with zeros in reverse mode.
    return jax.lax.cond(use_differences, *(jax.checkpoint(branch, prevent_cse=False) for branch in (direct, expanded)))


def _compute_center(A: Float[Array, "m d"]) -> Float[Array, "1 d"]:
    """The median of three rows. A center that is an outlier selects direct differences, so it costs no accuracy."""
    first, middle, last = (jax.lax.stop_gradient(A[index][None, :]) for index in (0, len(A) // 2, -1))
    return jnp.clip(middle, jnp.minimum(first, last), jnp.maximum(first, last))


def _compute_squared_norms(X: Array, inverse_lengthscale: Array) -> Array:
    return (X * X) @ inverse_lengthscale**2


def _is_ill_conditioned(A: Array, B: Array, inverse_lengthscale: Array, center: Array, is_smooth: bool) -> Flag:
    """Whether the expansion is too inaccurate. A large |b| is harmless unless |a| is also large, since r ≈ |b|."""
    squared_norms = _compute_squared_norms(A - center, inverse_lengthscale)
    has_large_norm = (squared_norms > _MAX_SQUARED_NORM).any()
    if is_smooth:
        return has_large_norm
    # An orthogonal projection never increases a distance, so a few columns are enough to detect every near pair.
    basis, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((A.shape[1], _NUM_PROJECTIONS)))
    projection = float64(basis.T) * inverse_lengthscale[None, :]
    columns = zip(projection @ (A - center).T, projection @ (B - center).T, strict=True)
    lower_bound = sum((a[:, None] - b[None, :]) ** 2 for a, b in columns)
    is_near = lower_bound < _MIN_RELATIVE_SQUARED_DISTANCE * squared_norms[:, None]
    return has_large_norm | (is_near & (_hash_rows(A)[:, None] != _hash_rows(B)[None, :])).any()


def _hash_rows(X: Float[Array, "n d"]) -> UInt64[Array, " n"]:
    """A multiplicative hash of the bits of each row, which distinguishes nearly equal rows from equal rows."""
    multipliers = np.random.default_rng(0).integers(2**64, size=(1, X.shape[1]), dtype=np.uint64) | np.uint64(1)
    return (X.view(jnp.uint64) * jnp.asarray(multipliers, jnp.uint64)).sum(1, dtype=jnp.uint64)


@jax.custom_jvp
def _compute_squared_distances(
    A: Array, B: Array, inverse_lengthscale: Array, center: Array, use_differences: Array
) -> Array:
    """The value of r², which is exactly zero at equal rows. Its derivatives are those of `_expand_or_subtract`."""
    if _is_unrolled(A):
        return sum_over_columns(_square_difference, A, B, inverse_lengthscale)
    r2 = _expand_or_subtract(A, B, inverse_lengthscale, center, use_differences)
    rounding_bound = 2 * (A.shape[1] + 8) * math.ulp(1) * _compute_squared_norms(A - center, inverse_lengthscale)
    return jnp.where(r2 <= jnp.where(use_differences, 0, rounding_bound)[:, None], 0, r2)


@_compute_squared_distances.defjvp
@numerical_defaults()
def _compute_squared_distances_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    A, B, inverse_lengthscale, center, use_differences = primals
    formula = functools.partial(_expand_or_subtract, center=center, use_differences=use_differences)
    return _compute_squared_distances(*primals), jax.jvp(formula, (A, B, inverse_lengthscale), tangents[:3])[1]


def _expand_or_subtract(A: Array, B: Array, inverse_lengthscale: Array, center: Array, use_differences: Array) -> Array:
    """Compute r² by direct differences if `use_differences` is true, and otherwise by the expansion."""
    A_centered, B_centered = A - center, B - center
    # With all parameters in the left factor, their gradient takes a single matrix product.
    left_factor = -2 * inverse_lengthscale[None, :] ** 2 * A_centered
    partial_sum = _select_formula(
        use_differences,
        lambda: _scan_columns(_square_difference, A, B, inverse_lengthscale),
        lambda: left_factor @ B_centered.T,
    )
    # The norms are added outside the conditional, so that XLA fuses the addition with the caller's operations.
    A_norms, B_norms = (
        jnp.where(use_differences, 0, _compute_squared_norms(X, inverse_lengthscale)) for X in (A_centered, B_centered)
    )
    return partial_sum + A_norms[:, None] + B_norms[None, :]
