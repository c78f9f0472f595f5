"""The conditional of latent functions on their values at m inputs, which every inference family predicts with."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _linalg as linalg
from .._transforms.chunked_vmap import any_in_batch
from .._utils.module import Module
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues, Scalar, Square
from ..kernels import AbstractKernel
from ..means import Mean
from .derivatives import unwrap_kernel
from .functionals import AbstractFunctional

_MAX_SIGNAL_TO_OFFSET = 1e9
"""Above this ratio of prior variance to diagonal offset, rounding can change k − ‖L⁻¹ kᵤ‖² by a percent."""


def whiten(
    inverse_cholesky: Square, Kuf: CrossCovariance, Kff_diagonal: RowValues
) -> tuple[CrossCovariance, RowValues]:
    """Return A = L⁻¹ Kuf and the conditional variances diag(Kff − AᵀA), which rounding can make negative."""
    Qff_diagonal = linalg.compute_squared_norms(inverse_cholesky, Kuf)
    return linalg.matmul_lower(inverse_cholesky, Kuf), Kff_diagonal - Qff_diagonal


class PriorFactorization(Module):
    """A prior and its factorized covariance at m inputs: the inducing inputs, or an exact GP's training inputs."""

    kernel: AbstractKernel
    mean: Mean
    conditioning_inputs: InducingInputs
    inverse_cholesky: Square
    """L⁻¹, where L Lᵀ = Kuu + diag(`diagonal_offset`)."""
    diagonal_offset: Float[Array, " m"]
    """The jitter's offset, plus the noise variance in an exact GP."""
    jitter: Scalar

    @classmethod
    def from_inducing(cls, kernel: AbstractKernel, mean: Mean, Z: InducingInputs, jitter: float) -> Self:
        Kuu = kernel.gram(Z)
        inverse_cholesky, used_jitter = linalg.factorize(Kuu, jitter)
        offset = linalg.compute_jitter_offset(linalg.get_diagonal(Kuu), used_jitter)
        return cls(kernel, mean, Z, inverse_cholesky, offset, used_jitter)

    @property
    def num_features(self) -> int:
        """The number of input columns. Derivative observations add one to `conditioning_inputs`."""
        return unwrap_kernel(self.kernel, self.conditioning_inputs)[1]

    def compute_cross_covariance(self, X: Inputs) -> CrossCovariance:
        return self.kernel.cross(self.conditioning_inputs, X)

    def whiten(self, X: Inputs) -> tuple[CrossCovariance, RowValues]:
        """Return A = L⁻¹ Kuf, so that the Nyström matrix is AᵀA, and the conditional variances."""
        return whiten(self.inverse_cholesky, self.compute_cross_covariance(X), self.kernel.variances(X))

    def compute_conditional_variance(self, Kuf: CrossCovariance, Kff_diagonal: RowValues) -> RowValues:
        """Return diag(Kff − Kfu Kuu⁻¹ Kuf)."""

        def compute_directly() -> RowValues:
            return whiten(self.inverse_cholesky, Kuf, Kff_diagonal)[1]

        def compute_stably() -> RowValues:
            weights, corrected_Kuf = self._compute_error_factors(Kuf)
            rounding_error = math.ulp(1) * Kff_diagonal * (1 + (weights**2).sum(0))
            return jnp.maximum(Kff_diagonal - (weights * corrected_Kuf).sum(0), rounding_error)

        return linalg.clip_negative(jax.lax.cond(self._is_ill_conditioned(), compute_stably, compute_directly))

    def compute_conditional_covariance(self, Kuf: CrossCovariance, Kff: Float[Array, "n n"]) -> Float[Array, "n n"]:
        """Return Kff − Kfu Kuu⁻¹ Kuf."""

        def compute_directly() -> Float[Array, "n n"]:
            A = linalg.matmul_lower(self.inverse_cholesky, Kuf)
            return Kff - linalg.materialize_transpose(A) @ A

        def compute_stably() -> Float[Array, "n n"]:
            weights, corrected_Kuf = self._compute_error_factors(Kuf)
            Qff = weights.T @ corrected_Kuf
            return Kff - (Qff + Qff.T) / 2

        return jax.lax.cond(self._is_ill_conditioned(), compute_stably, compute_directly)

    def _compute_error_factors(self, Kuf: CrossCovariance) -> tuple[CrossCovariance, CrossCovariance]:
        """Return W ≈ Kuu⁻¹ Kuf and 2 Kuf − Kuu W.

        Kff − Wᵀ (2 Kuf − Kuu W) is the mean squared error of the linear predictor with weights W. It is stationary at
        the exact weights, so an error in W has only a second-order effect, which never lowers the variance.
        """
        weights = self.inverse_cholesky.T @ (self.inverse_cholesky @ Kuf)
        Kuu = linalg.add_diagonal(self.kernel.gram(self.conditioning_inputs), self.diagonal_offset)
        return weights, 2 * Kuf - Kuu @ weights

    def _is_ill_conditioned(self) -> Array:
        variances = self.kernel.variances(self.conditioning_inputs)
        return any_in_batch((variances > _MAX_SIGNAL_TO_OFFSET * self.diagonal_offset).any())


class LatentPosterior(Module):
    """k latent functions with one prior: f(x) = mean(x) + aᵀ v + e(x), where a = L⁻¹ k(Z, x).

    The whitened values are v ~ N(`q_mean`, Rᵀ R) with R = `q_covariance_factor`, which is None in an exact GP, where v
    is known. The residual e has the prior's conditional covariance given v.
    """

    prior: PriorFactorization
    q_mean: Float[Array, "k m"]
    q_covariance_factor: Float[Array, "k m m"] | None
    representer_weights: Float[Array, "k m"]
    """L⁻ᵀ `q_mean`, which gives the mean in O(m) for each row."""
    variance_factor: Float[Array, "k m m"] | None
    """R L⁻¹, which gives the variance of aᵀ v in one product."""
    includes_conditional_variance: bool = eqx.field(static=True)
    """False for the subset of regressors, which omits e."""

    def __init__(
        self,
        prior: PriorFactorization,
        q_mean: Float[Array, "k m"],
        q_covariance_factor: Float[Array, "k m m"] | None,
        includes_conditional_variance: bool = True,
    ) -> None:
        self.prior = prior
        self.q_mean = q_mean
        self.q_covariance_factor = q_covariance_factor
        self.representer_weights = q_mean @ prior.inverse_cholesky
        self.variance_factor = (
            None if q_covariance_factor is None else linalg.matmul_lower(q_covariance_factor, prior.inverse_cholesky)
        )
        self.includes_conditional_variance = includes_conditional_variance

    def compute_mean(self, X: Inputs) -> Float[Array, "k n"]:
        return self.prior.mean.values(X).T + self.representer_weights @ self.prior.compute_cross_covariance(X)

    def compute_marginals(
        self, X: Inputs, functional: AbstractFunctional | None = None
    ) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
        """Return means and variances, of f or of `functional`. A variance is the sum of two non-negative terms."""
        kernel, prior_mean = self.prior.kernel, self.prior.mean
        if functional is not None:
            kernel, prior_mean, X = functional(kernel, prior_mean, X)
        Kuf = kernel.cross(self.prior.conditioning_inputs, X)
        mean = prior_mean.values(X).T + self.representer_weights @ Kuf
        variance = jnp.zeros_like(mean)
        if self.includes_conditional_variance:
            variance += self.prior.compute_conditional_variance(Kuf, kernel.variances(X))
        if self.variance_factor is not None:
            variance += linalg.compute_squared_norms(self.variance_factor, Kuf)
        return mean, variance

    def compute_covariance(self, X: Inputs) -> Float[Array, "k n n"]:
        Kuf = self.prior.compute_cross_covariance(X)
        covariance = jnp.zeros((len(self.q_mean), len(X), len(X)), jnp.float64)
        if self.includes_conditional_variance:
            covariance += self.prior.compute_conditional_covariance(Kuf, self.prior.kernel.gram(X))
        if self.variance_factor is not None:
            factor = linalg.matmul_lower(self.variance_factor, Kuf)
            covariance += linalg.materialize_transpose(factor) @ factor
        return jnp.where(jnp.eye(len(X), dtype=bool) & (covariance < 0), 0, covariance)


def stack_latents(groups: list[Array]) -> Array:
    """Concatenate arrays over their first axis of latent functions. Move it last, or drop it if its length is 1."""
    stacked = jnp.concatenate(groups)
    return stacked[0] if len(stacked) == 1 else jnp.moveaxis(stacked, 0, -1)
