"""The posterior of the exact, collapsed and variational models."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._data.memmap import AnyDataset
from .._data.validation import NumericArray, to_numpy_if_concrete
from .._inference.conditional import LatentPosterior, stack_latents
from .._inference.derivatives import unwrap_kernel
from .._inference.functionals import AbstractFunctional, Component
from .._inference.observations import prepare_observations
from .._inference.update_state import AbstractUpdateState
from .._utils.module import replace
from .._utils.typing import Flag, InducingInputs, Inputs, LatentValues, RowValues, Scalar
from ..kernels import AbstractKernel
from ..likelihoods import AbstractGaussian, Likelihood
from .base import AbstractPosterior, get_num_features
from .diagnostics import get_noise_scale, is_signal_negligible
from .pathwise import SampledFunctions, sample_pathwise
from .residuals import are_residuals_correlated

_MAX_EFFECTIVE_NOISE_RATIO = 100


class Posterior(AbstractPosterior):
    """A model conditioned on its data, with every factorization cached. A sparse one is O(m²) for any n."""

    likelihood: Likelihood
    latents: tuple[LatentPosterior, ...]
    update_state: AbstractUpdateState | None

    def inducing_distribution(self) -> tuple[Float[Array, "m *k"], Float[Array, "m m *k"]]:
        """Compute the distribution of the inducing values u = f(Z).

        Returns:
            The mean and the covariance of u. For an exact GP, Z is the unmasked training inputs. A traced mask
            cannot set a shape, so under `jit` its masked and padding rows are included, as repeats of the first row.
        """
        Z = self._get_unpadded_inputs()
        return self.mean(Z), self.covariance(Z)

    @property
    def num_features(self) -> int:
        prior = self.latents[0].prior
        return min(get_num_features(prior.conditioning_inputs), prior.num_features)

    @property
    def kernel(self) -> AbstractKernel:
        prior = self.latents[0].prior
        return unwrap_kernel(prior.kernel, prior.conditioning_inputs)[0]

    @property
    def row_arguments(self) -> tuple[str, ...]:
        return "noise", "mask", "weights", "offset", "gradients"

    @property
    def elements_per_row(self) -> int:
        return self.latents[0].prior.conditioning_inputs.shape[-2]

    @property
    def inducing_inputs(self) -> InducingInputs | None:
        return self.conditioning_inputs if self._has_inducing_inputs else None

    @property
    def streams_from_disk(self) -> bool:
        return self._has_inducing_inputs

    @property
    def jitter(self) -> Float[Array, "*batch"]:
        return jnp.stack([latent.prior.jitter for latent in self.latents]).max(0)

    @property
    def clipped_variance_count(self) -> Scalar:
        return super().clipped_variance_count if self.update_state is None else self.update_state.clipped_variance_count

    def check_inputs(self, X: NumericArray, mask: Array | None = None) -> None:
        for latent in self.latents:
            latent.prior.kernel.check_indices(X, mask=mask)

    def compute_marginals(self, X: Inputs) -> tuple[LatentValues, LatentValues]:
        means, variances = zip(*(latent.compute_marginals(X) for latent in self.latents), strict=True)
        return stack_latents(list(means)), stack_latents(list(variances))

    def compute_functional_marginals(
        self, X: Inputs, functional: AbstractFunctional
    ) -> tuple[LatentValues, LatentValues]:
        latents = self.latents[:1] if isinstance(functional, Component) else self.latents
        means, variances = zip(*(latent.compute_marginals(X, functional) for latent in latents), strict=True)
        return stack_latents(list(means)), stack_latents(list(variances))

    def compute_sampled_functions(self, key: Array, sample_count: int, fourier_feature_count: int) -> SampledFunctions:
        groups = zip(self.latents, jax.random.split(key, len(self.latents)), strict=True)
        samples = tuple(sample_pathwise(latent, key, sample_count, fourier_feature_count) for latent, key in groups)
        return SampledFunctions(samples, self.feature_names)

    def compute_mean(self, X: Inputs) -> LatentValues:
        return stack_latents([latent.compute_mean(X) for latent in self.latents])

    def compute_covariance(self, X: Inputs) -> Float[Array, "n n *k"]:
        return stack_latents([latent.compute_covariance(X) for latent in self.latents])

    def compute_prior_variance(self, X: Inputs) -> LatentValues:
        return stack_latents(
            [jnp.tile(latent.prior.kernel.variances(X), (len(latent.q_mean), 1)) for latent in self.latents]
        )

    def reserve_rows(self, data: AnyDataset) -> Self:
        if self.update_state is None:
            return self
        rows = self._prepare_observations(data)[1] if data.has_gradients else data
        return replace(self, update_state=self.update_state.reserve_rows(rows))

    def compute_update(self, data: AnyDataset) -> Self:
        if self.update_state is None:
            raise TypeError("A variational posterior cannot be updated in closed form. Fit its model on the new rows.")
        update_state, latent = self.update_state.update(self.latents[0].prior, *self._prepare_observations(data))
        return replace(self, latents=(latent,), update_state=update_state)

    def compute_leave_one_out(self, data: AnyDataset) -> tuple[RowValues, RowValues]:
        """Return the mean and variance of each y in the training `data`, given all the other rows."""
        assert self.update_state is not None
        return self.update_state.compute_leave_one_out(self.latents[0], *self._prepare_observations(data))

    def is_jitter_dominant(self, data: AnyDataset) -> Flag:
        if self.update_state is None:
            return super().is_jitter_dominant(data)
        jitter_variance = self.update_state.compute_jitter_variance(self.latents[0].prior)
        noise_scale = get_noise_scale(self.likelihood, data)
        return (jitter_variance > noise_scale) & (noise_scale > 0)  # Zero noise asks for interpolation, up to jitter.

    def compute_diagnostics(self, data: AnyDataset) -> dict[str, Flag]:
        latent, noise_scale = self.latents[0], get_noise_scale(self.likelihood, data)
        inputs = self.conditioning_inputs
        signal = latent.compute_mean(inputs) - latent.prior.mean.values(inputs).T
        diagnostics = {"signal_collapsed": is_signal_negligible(inputs, signal, noise_scale)}
        if self.update_state is not None:
            effective_noise = self.update_state.compute_effective_noise(noise_scale)
            diagnostics["noise_collapsed"] = effective_noise > _MAX_EFFECTIVE_NOISE_RATIO * noise_scale
        if self._has_inducing_inputs:
            diagnostics["insufficient_inducing"] = are_residuals_correlated(self, self.kernel, data.select_target(0))
        return diagnostics

    @property
    def conditioning_inputs(self) -> Float[Array, "*batch m d"]:
        prior = self.latents[0].prior
        return prior.conditioning_inputs[..., : prior.num_features]

    def _get_unpadded_inputs(self) -> Array:
        mask = None if self.update_state is None else to_numpy_if_concrete(self.update_state.input_mask)
        inputs = self.conditioning_inputs
        return inputs if mask is None or mask.ndim > 1 else inputs[np.flatnonzero(mask)]

    @property
    def _has_inducing_inputs(self) -> bool:
        return self.update_state is None or self.update_state.has_inducing_inputs

    def _prepare_observations(self, data: AnyDataset) -> tuple[Scalar, AnyDataset]:
        assert isinstance(self.likelihood, AbstractGaussian)
        return prepare_observations(self.likelihood, data)

    def __repr__(self) -> str:
        size, num_features = self._get_unpadded_inputs().shape[-2:]
        kind = "inducing inputs" if self._has_inducing_inputs else "training rows"
        return f"Posterior({size} {kind}, {num_features} columns, {type(self.likelihood).__name__} likelihood)"
