"""Sparse variational latent functions without a likelihood, as a component of larger models."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._data.validation import FeatureNames, TableLike, get_feature_names, validate_integer
from .._inference.conditional import LatentPosterior, PriorFactorization
from .._inference.variational.distribution import WhitenedGaussian
from .._inference.variational.elbo import LatentGroup
from .._initialization.components import (
    DEFAULT_JITTER,
    make_inducing_parameter,
    to_tuple,
    validate_jitter,
    validate_likelihood,
)
from .._initialization.from_data import MeanSpec
from .._parameters.parameter import Parameter, get_objective_dtype
from .._posterior.posterior import Posterior
from .._posterior.prediction import NormalPrediction
from .._utils.jit import jit_compile
from .._utils.module import Module
from .._utils.precision import float64
from .._utils.random import sample_normal, to_key
from .._utils.typing import KeyLike, LatentValues, Scalar
from ..kernels import AbstractKernel, Sum
from ..kernels._base import validate_kernel
from ..kernels._columns import bind_columns
from ..likelihoods import Likelihood
from ..means import Mean, to_mean


class VariationalLayer(Module):
    """k latent functions with a whitened variational distribution: the part of `VariationalGP` before its likelihood.

    Each is f(x) = mean(x) + aᵀ v + e(x), where a = L⁻¹ k(Z, x), L Lᵀ = Kuu, v ~ q, and e is the prior's residual given
    v. q starts at the prior, N(0, I). Every method is differentiable in the parameters and in `X`.

    Args:
        kernel: The prior covariance that all latent functions share, or a tuple with one for each.
        inducing: The inducing inputs Z, (m, d), which all latent functions share.
        num_latent: The number of latent functions k. By default it is the number of kernels.
        mean: A mean function, or a tuple that matches a tuple of kernels. Zero by default. With one kernel it may
            return k values for a row, as the identity `lambda x: x` does.
        jitter: Added to the diagonal of Kuu, relative to that diagonal. It grows if the factorization fails.

    Raises:
        TypeError: If a component is a class instead of an instance.
        ValueError: If a tuple of kernels or means does not have `num_latent` entries.

    References:
        Salimbeni and Deisenroth (2017). Doubly stochastic variational inference for deep Gaussian processes.
    """

    kernel: AbstractKernel | tuple[AbstractKernel, ...]
    inducing: Parameter
    mean: Mean | tuple[Mean, ...]
    q: WhitenedGaussian
    jitter: float = eqx.field(static=True)
    feature_names: FeatureNames = eqx.field(static=True, repr=False)

    def __init__(
        self,
        kernel: AbstractKernel | Sequence[AbstractKernel],
        inducing: TableLike,
        num_latent: int | None = None,
        *,
        mean: MeanSpec = None,
        jitter: float = DEFAULT_JITTER,
    ) -> None:
        num_latent = validate_integer(len(to_tuple(kernel)) if num_latent is None else num_latent, "num_latent")
        if isinstance(kernel, Sequence):
            means = mean if isinstance(mean, Sequence) else [mean] * num_latent
            if not len(kernel) == len(means) == num_latent:
                raise ValueError(
                    f"There are {num_latent} latent functions, but {len(kernel)} kernels and {len(means)} means."
                )
            self.kernel, self.mean = tuple(map(validate_kernel, kernel)), tuple(map(to_mean, means))
        else:
            self.kernel, self.mean = validate_kernel(kernel), to_mean(mean)
        self.feature_names = get_feature_names(inducing)
        self.kernel = bind_columns(self.kernel, self.feature_names)
        self.inducing = make_inducing_parameter(inducing, Sum(*to_tuple(self.kernel)))
        self.q = WhitenedGaussian.from_prior(num_latent, self.inducing.shape[0])
        self.jitter = validate_jitter(jitter)

    def predict(self, X: TableLike) -> NormalPrediction:
        """Compute the marginals of the latent functions under q.

        Args:
            X: Inputs, (n, d) or (n,).

        Returns:
            The Gaussian marginal at each row. Its `mean` and `variance` are (n, k), or (n,) if k is 1.

        Raises:
            ValueError: If `X` is not finite, or its columns are not those of the inducing inputs.
        """
        if len(self.inducing.shape) != 2:
            raise ValueError("This is a batch of layers. Use it under jax.vmap.")
        return compute_layer_posterior(self, None).predict(X)

    def sample(self, key: KeyLike, X: TableLike) -> LatentValues:
        """Draw one reparameterized sample from each marginal: mean + √variance · ε, with ε ~ N(0, 1).

        Rows are independent, which suffices for a bound that is a sum over rows. Map over keys for more samples.

        Args:
            key: A PRNG key or a seed.
            X: Inputs, (n, d) or (n,).

        Returns:
            The samples, (n, k), or (n,) if k is 1.

        Raises:
            ValueError: If `X` is not finite, or its columns are not those of the inducing inputs.
        """
        return _sample_marginals(to_key(key), self.predict(X))

    @jit_compile
    def compute_kl_divergence(self) -> Scalar:
        """Compute KL(q ‖ prior) = ½ (‖E[v]‖² + tr Cov[v] − m − log |Cov[v]|), summed over the latent functions.

        Returns:
            The divergence, which a variational bound subtracts once for each layer.
        """
        divergence = jnp.stack([group.q.compute_kl_divergence() for group in split_latent_groups(self)]).sum()
        return divergence.astype(get_objective_dtype(divergence.dtype, self))


def split_latent_groups(layer: VariationalLayer) -> list[LatentGroup]:
    """Return one group for each kernel, with its part of q in float64."""
    kernels, means = to_tuple(layer.kernel), to_tuple(layer.mean)
    leaves = float64(layer.q.mean), jnp.tril(float64(layer.q.covariance_factor))
    q_means, q_factors = (jnp.split(leaf, len(kernels)) for leaf in leaves)
    for mean, q_mean in zip(means, q_means, strict=True):
        if (shape := mean.values(layer.inducing.value).shape[1:]) not in ((), (len(q_mean),)):
            raise ValueError(f"mean returns shape {shape} for a row, but its kernel has num_latent={len(q_mean)}.")
    return list(map(LatentGroup, kernels, means, map(WhitenedGaussian, q_means, q_factors)))


@jit_compile
def compute_layer_posterior(layer: VariationalLayer, likelihood: Likelihood | None) -> Posterior:
    """Return the posterior that q defines. Latent predictions do not depend on `likelihood`, so it may be None."""
    latents = []
    for kernel, mean, q in split_latent_groups(layer):
        prior = PriorFactorization.from_inducing(kernel, mean, layer.inducing.value, layer.jitter)
        latents.append(LatentPosterior(prior, q.mean, q.covariance_factor))
    likelihood = validate_likelihood(likelihood)
    return Posterior(likelihood, tuple(latents), None, feature_names=layer.feature_names)


@jit_compile
def _sample_marginals(key: Array, marginals: NormalPrediction) -> LatentValues:
    mean, variance = jax.tree.map(float64, (marginals.mean, marginals.variance))
    is_zero = variance == 0  # The derivative of the square root is infinite there.
    std = jnp.where(is_zero, variance, jnp.sqrt(jnp.where(is_zero, jnp.ones_like(variance), variance)))
    return (mean + std * sample_normal(key, mean.shape)).astype(marginals.mean.dtype)
