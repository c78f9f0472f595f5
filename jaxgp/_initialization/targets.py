"""What initialization takes from the targets: the likelihood's parameters, and rough values of the latent function."""

from typing import TypeAlias

import jax.numpy as jnp
from jaxtyping import Array

from .._data.dataset import Dataset, compute_masked_mean_std
from .._utils.module import replace
from .._utils.typing import Scalar
from ..likelihoods import AbstractGaussian, Gaussian, Likelihood
from .priors import add_noise_prior

LatentMoments: TypeAlias = list[tuple[Array, Array]]


def initialize_likelihood(cls: type[Likelihood], data: Dataset, widening: Scalar | None) -> Likelihood:
    """Return an instance in the targets' units. Its Gaussian noise has a prior unless `widening` is None."""
    values = _drop_gradients(data)
    likelihood = cls.scaled_to(_subtract_offset(cls, values), _get_keep(values))
    if not isinstance(likelihood, AbstractGaussian):
        return likelihood
    variances = {"variance": (likelihood.variance, values)}
    if data.has_gradients:
        gradients = replace(data, y=data.y[:, 1:], noise=None if data.noise is None else data.noise[:, 1:])
        variance = Gaussian.scaled_to(gradients.y, _get_keep(data)[:, 1:]).variance
        variances["gradient_variance"] = variance, gradients
    return replace(
        likelihood,
        **{
            name: variance if widening is None else add_noise_prior(variance, observations, widening)
            for name, (variance, observations) in variances.items()
        },
    )


def estimate_latent_targets(likelihood: Likelihood, data: Dataset) -> tuple[LatentMoments, Dataset]:
    """Return the prior moments of each latent function, and data with centered estimates of the first as targets.

    Several targets are also scaled to unit variance.
    """
    data = _drop_gradients(data)
    keep = _get_keep(data)
    likelihood = likelihood if data.trials is None else likelihood.with_trials(data.trials)
    latent = likelihood.estimate_latent(data.y, keep) - (0 if data.offset is None else data.offset)
    mean, std = compute_masked_mean_std(latent, keep)
    is_plain = data.offset is None and data.trials is None and data.num_targets is None
    moments = likelihood.latent_scales(data.y, keep) if is_plain else [(mean, std**2)]
    scale = std if data.num_targets else 1
    noise = None if data.noise is None else data.noise / scale**2
    return moments, replace(data, y=(latent - mean) / scale, noise=noise, offset=None, trials=None)


def _drop_gradients(data: Dataset) -> Dataset:
    return data.select_target(0) if data.has_gradients else data


def _subtract_offset(cls: type[Likelihood], data: Dataset) -> Array:
    return data.y if data.offset is None else cls.subtract_offset(data.y, data.offset)


def _get_keep(data: Dataset) -> Array:
    """Return the mask, or the weights if there are any, with the shape of the targets."""
    return jnp.broadcast_to((data.row_mask if data.weights is None else data.row_weights).T, data.y.shape[::-1]).T
