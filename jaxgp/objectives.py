"""The objectives as pure functions of a kernel and arrays. Each is summed over rows, and higher is better.

They equal the `objective` of the corresponding model. Q = K(X, Z) K(Z, Z)⁻¹ K(Z, X) is the Nyström matrix, and σ² is
`noise_variance`.
"""

from typing import Unpack

import numpy as np

from ._data.dataset import RowArguments
from ._data.validation import TableLike, check_values, to_numeric_array
from ._inference.collapsed.approximations import DTC, FITC, VFE, Approximation, PowerEP, TightVFE
from ._initialization.components import DEFAULT_JITTER
from ._models.exact import ExactGP
from ._models.sparse import SparseGP
from ._models.vecchia import VecchiaGP
from ._parameters.parameter import Parameter
from ._utils.module import replace
from ._utils.typing import Scalar
from .kernels import AbstractKernel
from .likelihoods import Gaussian
from .means import MeanFunction

__all__ = ["collapsed", "exact", "fitc", "nystrom", "power_ep", "tight_vfe", "vecchia", "vfe"]


class _CollapsedOptions(RowArguments, total=False):
    mean: MeanFunction | None
    jitter: float
    chunk_size: int | None


def exact(
    kernel: AbstractKernel,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    *,
    mean: MeanFunction | None = None,
    **rows: Unpack[RowArguments],
) -> Scalar:
    """Evaluate the log marginal likelihood of an exact GP (Rasmussen and Williams, 2006, equation 2.30).

    Args:
        kernel: The prior covariance.
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ², a non-negative scalar.
        mean: A mean function. Zero by default.
        rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

    Returns:
        log N(y | mean, K + σ²I).

    Raises:
        ValueError: If the shapes disagree, or an unmasked value is not finite.
    """
    model = ExactGP(kernel, likelihood=_make_likelihood(noise_variance), mean=mean)
    return model.objective(X, y, **rows)


def collapsed(
    kernel: AbstractKernel,
    Z: TableLike,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    approximation: Approximation,
    *,
    mean: MeanFunction | None = None,
    jitter: float = DEFAULT_JITTER,
    chunk_size: int | None = None,
    **rows: Unpack[RowArguments],
) -> Scalar:
    """Evaluate any collapsed approximation, in O(n m²) time and memory that does not grow with n × m.

    Args:
        kernel: The prior covariance.
        Z: The inducing inputs, (m, d).
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ², a non-negative scalar.
        approximation: An instance such as `gp.VFE()`, which gives λ and the penalty.
        mean: A mean function. Zero by default.
        rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.
        jitter: Added to the diagonal of K(Z, Z), relative to that diagonal.
        chunk_size: The number of rows to process at once, which does not change the result.

    Returns:
        log N(y | mean, Q + diag λ) − Σᵢ penaltyᵢ.

    Raises:
        TypeError: If `kernel` or `approximation` is a class instead of an instance.
        ValueError: If the shapes disagree, or an unmasked value is not finite.
    """
    likelihood = _make_likelihood(noise_variance)
    model = SparseGP(
        kernel, Z, likelihood=likelihood, mean=mean, approximation=approximation, jitter=jitter, chunk_size=chunk_size
    )
    return model.objective(X, y, **rows)


def nystrom(
    kernel: AbstractKernel,
    Z: TableLike,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    **options: Unpack[_CollapsedOptions],
) -> Scalar:
    """Evaluate the objective that SoR and DTC share (Quiñonero-Candela and Rasmussen, 2005).

    Args:
        kernel: The prior covariance.
        Z: The inducing inputs, (m, d).
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ².
        options: The keywords of `collapsed`.

    Returns:
        log N(y | mean, Q + σ²I).
    """
    return collapsed(kernel, Z, X, y, noise_variance, DTC(), **options)


def fitc(
    kernel: AbstractKernel,
    Z: TableLike,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    **options: Unpack[_CollapsedOptions],
) -> Scalar:
    """Evaluate the FITC objective (Snelson and Ghahramani, 2006).

    Args:
        kernel: The prior covariance.
        Z: The inducing inputs, (m, d).
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ².
        options: The keywords of `collapsed`.

    Returns:
        log N(y | mean, Q + diag(K − Q) + σ²I).
    """
    return collapsed(kernel, Z, X, y, noise_variance, FITC(), **options)


def vfe(
    kernel: AbstractKernel,
    Z: TableLike,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    **options: Unpack[_CollapsedOptions],
) -> Scalar:
    """Evaluate the variational lower bound on `exact` (Titsias, 2009).

    Args:
        kernel: The prior covariance.
        Z: The inducing inputs, (m, d).
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ².
        options: The keywords of `collapsed`.

    Returns:
        log N(y | mean, Q + σ²I) − tr(K − Q) / 2σ².
    """
    return collapsed(kernel, Z, X, y, noise_variance, VFE(), **options)


def tight_vfe(
    kernel: AbstractKernel,
    Z: TableLike,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    **options: Unpack[_CollapsedOptions],
) -> Scalar:
    """Evaluate a lower bound on `exact` that is at least `vfe` (Titsias, 2025).

    Args:
        kernel: The prior covariance.
        Z: The inducing inputs, (m, d).
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ².
        options: The keywords of `collapsed`.

    Returns:
        log N(y | mean, Q + σ²I) − ½ Σᵢ log(1 + (K − Q)ᵢᵢ / σ²).
    """
    return collapsed(kernel, Z, X, y, noise_variance, TightVFE(), **options)


def power_ep(
    kernel: AbstractKernel,
    Z: TableLike,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    alpha: TableLike = 0.5,
    **options: Unpack[_CollapsedOptions],
) -> Scalar:
    """Evaluate the Power EP objective (Bui, Yan and Turner, 2017).

    Args:
        kernel: The prior covariance.
        Z: The inducing inputs, (m, d).
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ².
        alpha: The power α in (0, 1]. The objective is `fitc` at 1, and tends to `vfe` as α tends to 0.
        options: The keywords of `collapsed`.

    Returns:
        log N(y | mean, Q + α diag(K − Q) + σ²I) − (1 − α) / 2α · Σᵢ log(1 + α (K − Q)ᵢᵢ / σ²).
    """
    differentiable = PowerEP(replace(PowerEP(alpha).alpha, frozen=False))
    return collapsed(kernel, Z, X, y, noise_variance, differentiable, **options)


def vecchia(
    kernel: AbstractKernel,
    Z: TableLike,
    X: TableLike,
    y: TableLike,
    noise_variance: TableLike,
    num_neighbors: int = 30,
    *,
    mean: MeanFunction | None = None,
    jitter: float = DEFAULT_JITTER,
    **rows: Unpack[RowArguments],
) -> Scalar:
    """Evaluate the full-scale Vecchia approximation to `exact` (Gyger, Furrer and Sigrist, 2025). See `gp.VecchiaGP`.

    Args:
        kernel: The prior covariance.
        Z: The inducing inputs, (m, d), or None for Vecchia's own approximation.
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        noise_variance: The noise variance σ², a non-negative scalar.
        num_neighbors: The number k of predecessors that each row is conditioned on. The objective is `fitc` at 0, and
            `exact` from n − 1 on.
        mean: A mean function. Zero by default.
        rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.
        jitter: Added to the diagonal of K(Z, Z), relative to that diagonal.

    Returns:
        log N(y | mean, Q + R), where R is Vecchia's approximation to K − Q + σ²I.

    Raises:
        ValueError: If the shapes disagree, or an unmasked value is not finite.
    """
    likelihood = _make_likelihood(noise_variance)
    model = VecchiaGP(kernel, Z, num_neighbors=num_neighbors, likelihood=likelihood, mean=mean, jitter=jitter)
    return model.objective(X, y, **rows)


def _make_likelihood(noise_variance: TableLike) -> Gaussian:
    variance = to_numeric_array(noise_variance, "noise_variance")
    if variance.ndim:
        raise ValueError(
            f"noise_variance must be a scalar, got shape {variance.shape}. Pass per-row values as `noise`."
        )
    requirement = "it must be finite and non-negative."
    check_values(lambda value: np.isfinite(value) & (value >= 0), variance, "noise_variance", requirement)
    return Gaussian(Parameter(variance))  # Unbounded, because zero is allowed.
