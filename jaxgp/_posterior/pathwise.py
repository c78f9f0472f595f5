"""Posterior function samples: a prior sample of random features, updated by Matheron's rule."""

from typing import ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.chunking import map_rows
from .._data.dataset import Dataset
from .._data.validation import FeatureNames, TableLike, validate_inputs
from .._inference.conditional import LatentPosterior, stack_latents
from .._inference.derivatives import apply_row_operators, unwrap_kernel
from .._transforms.members import map_members
from .._utils.jit import jit_compile
from .._utils.module import Module, replace
from .._utils.precision import get_result_dtype
from .._utils.random import sample_normal
from .._utils.typing import InducingInputs, Inputs
from ..kernels import AbstractKernel
from ..means import Mean
from .bucketing import evaluate_in_buckets
from .features import AbstractFeatures, sample_features


class PathwiseSamples(Module):
    """Samples of the k latent functions that share one prior."""

    kernel: AbstractKernel
    mean: Mean
    conditioning_inputs: InducingInputs
    representer_weights: Float[Array, "k samples m"]
    prior_samples: AbstractFeatures | None

    def __call__(self, X: Inputs) -> Float[Array, "k samples n"]:
        prior_mean = self.mean.values(X).T[..., None, :]
        values = prior_mean + self.representer_weights @ self.kernel.cross(self.conditioning_inputs, X)
        return values if self.prior_samples is None else values + self.prior_samples(X).reshape(values.shape)


def sample_pathwise(latent: LatentPosterior, key: Array, sample_count: int, feature_count: int) -> PathwiseSamples:
    prior, Z = latent.prior, latent.prior.conditioning_inputs
    q_key, feature_key, offset_key = jax.random.split(key, 3)
    v = jnp.broadcast_to(latent.q_mean[:, None], (len(latent.q_mean), sample_count, len(Z)))
    if latent.q_covariance_factor is not None:
        v += sample_normal(q_key, v.shape) @ latent.q_covariance_factor
    prior_samples = None
    if latent.includes_conditional_variance:
        kernel, num_features = unwrap_kernel(prior.kernel, Z)
        prior_samples = sample_features(
            kernel, feature_key, (len(v) * sample_count, feature_count), Z[0, :num_features]
        )
        prior_values = apply_row_operators(prior_samples, Z, num_features)
        # With the inputs on the first axis, padding rows do not change the draws of the others.
        offset_noise = jnp.sqrt(prior.diagonal_offset) * sample_normal(offset_key, v.shape[::-1]).T
        v -= (prior_values.reshape(v.shape) + offset_noise) @ prior.inverse_cholesky.T
    return PathwiseSamples(prior.kernel, prior.mean, Z, v @ prior.inverse_cholesky, prior_samples)


class SampledFunctions(Module):
    """Functions drawn from a posterior, as a pytree that can be called, jitted and differentiated."""

    requires_float64: ClassVar[bool] = True

    groups: tuple[PathwiseSamples, ...]
    feature_names: FeatureNames = eqx.field(static=True)
    member_axes: tuple[Literal["samples", "targets"], ...] = eqx.field(static=True, default=())
    """For each leading axis of the arrays in `groups`, the axis of the result that it contributes to."""

    def __call__(self, X: TableLike) -> Float[Array, "samples n *k"]:
        """Evaluate every function.

        Args:
            X: Inputs, (n, d) or (n,).

        Returns:
            The values, (samples, n), with a last axis if there are several targets or latent functions.
        """
        Z = self.groups[0].conditioning_inputs
        if Z.ndim != 2 + len(self.member_axes):
            raise ValueError(
                "This is a batch of sampled functions. Use it under vmap: jax.vmap(lambda f: f(X))(batch)."
            )
        num_features = unwrap_kernel(self.groups[0].kernel, Z)[1]
        inputs = validate_inputs(X, num_features=num_features, feature_names=self.feature_names, infer_encoding=False)
        for group in self.groups:
            group.kernel.check_indices(inputs)
        return evaluate_in_buckets(_evaluate_functions, self, inputs, None, get_result_dtype(X), Z.shape[-2], axis=1)


def stack_targets(functions: SampledFunctions) -> SampledFunctions:
    """Make the leading axis of the arrays, which is over targets, the last axis of the values."""
    return replace(functions, member_axes=("targets", *functions.member_axes))


def stack_samples(functions: SampledFunctions) -> SampledFunctions:
    """Merge the leading axis of the arrays into the samples, which are then ordered by member."""
    return replace(functions, member_axes=("samples", *functions.member_axes))


def _evaluate_groups(groups: tuple[PathwiseSamples, ...], member_axes: tuple[str, ...], X: Inputs) -> Array:
    if not member_axes:
        return stack_latents([group(X) for group in groups])
    values: Array = map_members(lambda member: _evaluate_groups(member, member_axes[1:], X), groups)
    return jnp.moveaxis(values, 0, -1) if member_axes[0] == "targets" else jax.lax.collapse(values, 0, 2)


@jit_compile
def _evaluate_functions(functions: SampledFunctions, data: Dataset) -> Array:
    def evaluate_chunk(X: Inputs) -> Array:
        return _evaluate_groups(functions.groups, functions.member_axes, X).swapaxes(0, 1)

    group = functions.groups[0]
    feature_count = 1 if group.prior_samples is None else group.prior_samples.shape[1]
    elements_per_row = max(*group.representer_weights.shape, feature_count)
    return map_rows(evaluate_chunk, data.X, elements_per_row).swapaxes(0, 1).astype(data.dtype)
