"""The variational distribution, and its natural gradient."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ... import _linalg as linalg
from ..._optimizers.natural_parameters import NaturalGradientParameters
from ..._utils.jit import jit_compile
from ..._utils.precision import float64
from ..._utils.typing import Scalar, Square

_MIN_STEP_FRACTION = 1e-9


class WhitenedGaussian(NaturalGradientParameters):
    """q(v) = N(`mean`, Rᵀ R) for each latent function, where f(Z) = mean(Z) + L v and the prior is N(0, I).

    R is the lower triangle of `covariance_factor`. It is not GPflow's `q_sqrt`, for which the covariance is R Rᵀ.
    """

    mean: Float[Array, "k m"]
    covariance_factor: Float[Array, "k m m"]

    @classmethod
    def from_prior(cls, num_latent: int, num_inducing: int) -> Self:
        identities = np.tile(np.eye(num_inducing), (num_latent, 1, 1))
        return cls(float64(np.zeros((num_latent, num_inducing))), float64(identities))

    def compute_kl_divergence(self) -> Scalar:
        """Return KL(q ‖ prior)."""
        squared_norm = (self.mean**2).sum() + (self.covariance_factor**2).sum()
        return 0.5 * (squared_norm - self.mean.size + linalg.compute_log_determinant(self.covariance_factor).sum())

    def natural_gradient_step(self, gradient: Self, step_size: Scalar) -> Self:
        return type(self)(*_compute_natural_step(self, gradient, step_size))


@jit_compile
def _compute_natural_step(q: WhitenedGaussian, gradient: WhitenedGaussian, step_size: Scalar) -> tuple[Array, Array]:
    """Add 2 · `step_size` · ∂loss/∂Σ to the precision. In coordinates that whiten q, it goes from I to I + G."""

    def compute_step(leaves: tuple[Square, Float[Array, " m"], Square]) -> tuple[Float[Array, " m"], Square]:
        factor, grad_mean, grad_factor = leaves
        factor = jnp.tril(factor)
        G = step_size * linalg.symmetrize_lower(linalg.matmul_lower(jnp.tril(grad_factor), factor.T))
        inverse_cholesky, fraction = _backtrack_to_positive_definite(G)
        new_factor = linalg.matmul_lower(inverse_cholesky, factor)
        return -fraction * step_size * ((new_factor @ grad_mean) @ new_factor), new_factor - factor

    return jax.lax.map(compute_step, (q.covariance_factor, gradient.mean, gradient.covariance_factor))


def _backtrack_to_positive_definite(G: Square) -> tuple[Square, Scalar]:
    """Return L⁻¹ of I + fraction · G for the largest fraction of 1, ¼, … that is positive definite, and the fraction.

    The fraction is 1 if the likelihood is log-concave and the step size is at most 1.
    """

    def factorize_at(fraction: Scalar) -> Square:
        return linalg.compute_inverse_cholesky(linalg.add_diagonal(fraction * G, 1))

    def shrink_fraction(fraction: Scalar) -> Scalar:
        return jnp.where(fraction > _MIN_STEP_FRACTION, fraction / 4, jnp.nan)

    return linalg.retry_factorization(factorize_at, float64(1), shrink_fraction, G)
