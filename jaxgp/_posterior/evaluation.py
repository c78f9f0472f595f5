"""The compiled programs behind the methods of `AbstractPosterior`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _linalg as linalg
from .._data.chunking import count_chunk_elements, map_rows
from .._data.dataset import Dataset
from .._data.memmap import AnyDataset
from .._data.sharding import shard_map_rows
from .._inference.functionals import AbstractFunctional, PartialDerivative
from .._transforms.chunked_vmap import with_chunked_vmap
from .._utils.jit import jit_compile
from .._utils.precision import float64
from .._utils.random import sample_normal
from .._utils.typing import Flag, Inputs, LatentValues
from .observed import add_observation_noise, get_effective_noise, sample_observations
from .pathwise import SampledFunctions
from .prediction import NormalPrediction

if TYPE_CHECKING:
    from .base import AbstractPosterior

PosteriorT = TypeVar("PosteriorT", bound="AbstractPosterior")

_SAMPLING_JITTER = 1e-12


def _map_marginals(
    fn: Callable[[Inputs], tuple[Array, Array]], posterior: "AbstractPosterior", X: Inputs
) -> NormalPrediction:
    moments = with_chunked_vmap(
        lambda: map_rows(fn, X, posterior.elements_per_row), count_chunk_elements(len(X), posterior.elements_per_row)
    )
    return NormalPrediction(*moments)


def _to_result(prediction: NormalPrediction, posterior: "AbstractPosterior", data: Dataset) -> NormalPrediction:
    return NormalPrediction(
        prediction.mean.astype(data.dtype), prediction.variance.astype(data.dtype), posterior.target_names
    )


@jit_compile
@shard_map_rows(has_row_outputs=True)
def predict_latent(posterior: "AbstractPosterior", data: Dataset) -> NormalPrediction:
    return _to_result(_map_marginals(posterior.compute_marginals, posterior, data.X), posterior, data)


@jit_compile
@shard_map_rows(has_row_outputs=True)
def predict_with_noise(posterior: "AbstractPosterior", data: Dataset) -> NormalPrediction:
    latent = _map_marginals(posterior.compute_marginals, posterior, data.X)
    return _to_result(add_observation_noise(posterior.likelihood, latent, data), posterior, data)


@jit_compile
@shard_map_rows(has_row_outputs=True)
def predict_functional(arguments: tuple["AbstractPosterior", AbstractFunctional], data: Dataset) -> NormalPrediction:
    posterior, functional = arguments
    marginals = _map_marginals(lambda X: posterior.compute_functional_marginals(X, functional), posterior, data.X)
    return _to_result(marginals, posterior, data)


@jit_compile
def predict_gradient(posterior: "AbstractPosterior", data: Dataset) -> NormalPrediction:
    columns = jnp.arange(data.num_features, dtype=jnp.int32)
    derivatives = jax.lax.map(lambda column: predict_functional((posterior, PartialDerivative(column)), data), columns)
    return NormalPrediction(derivatives.mean.swapaxes(0, 1), derivatives.variance.swapaxes(0, 1))


@jit_compile
@shard_map_rows(has_row_outputs=True)
def predict_mean(posterior: "AbstractPosterior", data: Dataset) -> LatentValues:
    return map_rows(posterior.compute_mean, data.X, posterior.elements_per_row).astype(data.dtype)


@jit_compile
def compute_covariance(posterior: "AbstractPosterior", data: Dataset, observed: bool) -> Float[Array, "n n *k"]:
    covariance = posterior.compute_covariance(data.X)
    if observed:
        is_diagonal = jnp.eye(len(data), dtype=bool).reshape(covariance.shape[:2] + (1,) * (covariance.ndim - 2))
        covariance += jnp.where(is_diagonal, get_effective_noise(posterior.likelihood, data, covariance.shape[1:]), 0)
    return covariance.astype(data.dtype)


@jit_compile
def sample_jointly(
    posterior: "AbstractPosterior", key: Array, data: Dataset, sample_count: int, observed: bool
) -> Array:
    row_count, num_latent = len(data), posterior.num_outputs
    mean = posterior.compute_mean(data.X)
    covariances = jnp.moveaxis(posterior.compute_covariance(data.X).reshape(row_count, row_count, num_latent), -1, 0)
    # A posterior covariance is a difference, so its rounding error is on the scale of the prior variance.
    scales = posterior.compute_prior_variance(data.X).reshape(row_count, num_latent).T
    factors = jax.vmap(linalg.compute_jittered_cholesky, (0, 0, None))(covariances, scales, float64(_SAMPLING_JITTER))
    normals = sample_normal(key, (num_latent, row_count, sample_count))
    samples = mean + (factors @ normals).T.reshape(sample_count, *mean.shape)
    if observed:
        samples = sample_observations(posterior.likelihood, jax.random.fold_in(key, 1), samples, data)
    return samples.astype(data.dtype)


@jit_compile
def sample_functions(
    posterior: "AbstractPosterior", key: Array, sample_count: int, feature_count: int
) -> SampledFunctions:
    return posterior.compute_sampled_functions(key, sample_count, feature_count)


@jit_compile
def update_posterior(posterior: PosteriorT, data: AnyDataset) -> tuple[PosteriorT, Flag]:
    updated = posterior.compute_update(data)
    return updated, updated.is_jitter_dominant(data)
