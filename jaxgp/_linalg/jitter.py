"""Differentiable factorizations whose jitter grows until they succeed."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._utils.device import get_policy
from .._utils.precision import float64, numerical_defaults
from .._utils.typing import Flag, Scalar, Square
from .cholesky import compute_inverse_cholesky
from .diagonal import add_diagonal, eye, get_diagonal
from .lapack import compute_cholesky
from .triangular import matmul_lower, matmul_upper

_MIN_GROWN_JITTER = 1e-12
_MAX_JITTER = 1e-3


def compute_jitter_offset(variances: Float[Array, " m"], jitter: Scalar) -> Float[Array, " m"]:
    """Return what `jitter` adds to a diagonal of `variances`: relative to each, with a floor for those near zero."""
    return jitter * jnp.maximum(variances, 1e-6 * variances.mean() + 1e-200)


def _add_jitter(K: Square, jitter: Scalar) -> Square:
    return add_diagonal(K, compute_jitter_offset(get_diagonal(K), jitter))


def factorize(K: Square, jitter: float | Scalar = 0.0, *, backward_stable: bool = False) -> tuple[Square, Scalar]:
    """Return L⁻¹ of `K` plus its jitter offset, and the jitter used, which grows tenfold while Cholesky fails."""
    return _factorize(backward_stable, K, float64(jitter))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _factorize(backward_stable: bool, K: Square, jitter: Scalar) -> tuple[Square, Scalar]:
    def factorize_at(jitter: Scalar) -> Square:
        return compute_inverse_cholesky(_add_jitter(K, jitter), backward_stable=backward_stable)

    return retry_factorization(factorize_at, jitter, _grow_jitter, K)


@_factorize.defjvp
@numerical_defaults()
def _factorize_jvp(
    backward_stable: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[PyTree, PyTree]:
    inverse_cholesky, jitter = _factorize(backward_stable, *primals)
    _, tangent = jax.jvp(lambda K: _add_jitter(K, jitter), primals[:1], tangents[:1])
    return (inverse_cholesky, jitter), (_compute_inverse_tangent(inverse_cholesky, tangent), jnp.zeros_like(jitter))


@jax.custom_jvp
def factorize_without_jitter(K: Square) -> Square:
    """Return L⁻¹ without a retry loop. It is NaN if `K` is not numerically positive definite."""
    return compute_inverse_cholesky(K)


@factorize_without_jitter.defjvp
@numerical_defaults()
def _factorize_without_jitter_jvp(primals: tuple[Square], tangents: tuple[Square]) -> tuple[Square, Square]:
    inverse_cholesky = factorize_without_jitter(*primals)
    return inverse_cholesky, _compute_inverse_tangent(inverse_cholesky, *tangents)


@jax.custom_jvp
def compute_jittered_cholesky(K: Square, scale: Float[Array, " m"], jitter: Scalar) -> Square:
    """Return L of `K`, with a growing jitter that is relative to `scale` where that exceeds the diagonal of `K`."""
    scale = jnp.maximum(scale, get_diagonal(K))

    def factorize_at(jitter: Scalar) -> Square:
        return compute_cholesky(add_diagonal(K, compute_jitter_offset(scale, jitter)))

    return retry_factorization(factorize_at, jitter, _grow_jitter, K)[0]


@compute_jittered_cholesky.defjvp
@numerical_defaults()
def _compute_jittered_cholesky_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Square, Square]:
    L = compute_jittered_cholesky(*primals)
    inverse_cholesky = jax.lax.linalg.triangular_solve(L, eye(len(L)), lower=True)
    return L, L @ _compute_cholesky_tangent(inverse_cholesky, tangents[0])


def _grow_jitter(jitter: Scalar) -> Scalar:
    grown = jnp.maximum(10 * jitter, _MIN_GROWN_JITTER)
    return jnp.where(grown < 2 * _MAX_JITTER, grown, jnp.nan)


def retry_factorization(
    factorize_at: Callable[[Scalar], Square],
    parameter: Scalar,
    get_next_parameter: Callable[[Scalar], Scalar],
    K: Square,
) -> tuple[Square, Scalar]:
    """Return the first `factorize_at(parameter)` whose last entry is not NaN, and that parameter.

    `get_next_parameter` returns NaN when no parameter is left. `K` supplies the factor's shape and sharding.
    """

    def should_retry(state: tuple[Square, Scalar, Scalar]) -> Flag:
        factor, _, next_parameter = state
        return jnp.isnan(factor[-1:, -1:]).any() & ~jnp.isnan(next_parameter)

    def attempt_factorization(state: tuple[Square, Scalar, Scalar]) -> tuple[Square, Scalar, Scalar]:
        next_parameter = state[2]
        return factorize_at(next_parameter), next_parameter, get_next_parameter(next_parameter)

    state = K * jnp.nan, parameter, parameter
    return jax.lax.while_loop(
        should_retry, attempt_factorization, attempt_factorization(state) if get_policy().peels_retry_loops else state
    )[:2]


def _compute_cholesky_tangent(inverse_cholesky: Square, tangent: Square) -> Square:
    """Return the lower-triangular L⁻¹ dL, for a `tangent` of K = L Lᵀ."""
    weights = float64(jnp.tri(len(tangent), dtype=bool)) - 0.5 * eye(len(tangent))
    return weights * (inverse_cholesky @ tangent @ inverse_cholesky.T)


def _compute_inverse_tangent(inverse_cholesky: Square, tangent: Square) -> Square:
    return -matmul_lower(_compute_cholesky_tangent(inverse_cholesky, tangent), inverse_cholesky)


def compute_gram_cotangent(K: Square, jitter: Scalar, inverse_cholesky: Square, whitening_cotangent: Square) -> Square:
    """Return the gradient with respect to `K` of a function f of the whitened columns aᵢ = L⁻¹ kᵢ.

    `whitening_cotangent` is the symmetric matrix with the lower triangle of Σᵢ (∂f/∂aᵢ) aᵢᵀ.
    """
    _, vjp_fn = jax.vjp(lambda K: _add_jitter(K, jitter), K)
    upper = inverse_cholesky.T
    return vjp_fn(-0.5 * matmul_upper(upper, matmul_upper(upper, whitening_cotangent).T))[0]
