"""Random features of kernels, whose sum is a function sample of the prior.

The features φ₁, …, φ_F of one sample are independent, with mean zero and E[φⱼ(x) φⱼ(x')] = k(x, x') / F. Their sum
therefore has covariance k for any F, and tends to a Gaussian process as F grows. Independent features of two kernels
add to features of their sum, and multiply, after scaling by √F, to features of their product.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._utils.device import get_policy
from .._utils.module import Module
from .._utils.random import sample_normal, sample_uniform
from .._utils.typing import Inputs
from ..kernels import AbstractKernel, Coregion, Deep, Linear, OnColumns, Polynomial, Product, Sum
from ..kernels._base import broadcast_to_columns

FeatureShape = tuple[int, int]
"""The number of samples, and the number of features in each."""
FeatureValues = tuple[Float[Array, " features"], Float[Array, "features n"]]
"""Amplitudes and basis functions. Their product is left to a dot, which XLA runs twice as fast as a sum on a CPU."""
FeatureFn = Callable[[Array], FeatureValues]
"""Maps the index of a sample to its features."""

_COSINE_SERIES_TERMS = 15


class AbstractFeatures(Module):
    """Prior samples. No two share features, so the samples are independent."""

    @property
    @abc.abstractmethod
    def shape(self) -> FeatureShape: ...

    @abc.abstractmethod
    def bind_inputs(self, X: Inputs) -> FeatureFn:
        """Do the work on `X` that all samples share, such as a network's forward pass."""

    def __call__(self, X: Inputs) -> Float[Array, "samples n"]:
        (sample_count, feature_count), compute_features = self.shape, self.bind_inputs(X)
        evaluate_sample = jax.checkpoint(lambda index: jnp.matmul(*compute_features(index)))
        batch_size = max(1, get_policy().chunk_elements // max(feature_count * len(X), 1))
        return jax.lax.map(evaluate_sample, jnp.arange(sample_count), batch_size=batch_size)


class RandomFourierFeatures(AbstractFeatures):
    """φ(x) = amplitude · cos(frequency · (x − origin) + phase)."""

    frequency: Float[Array, "samples features d"]
    amplitude: Float[Array, "samples features"]
    phase: Float[Array, "samples features"]
    origin: Float[Array, " d"]

    @property
    def shape(self) -> FeatureShape:
        return self.phase.shape[-2], self.phase.shape[-1]

    def bind_inputs(self, X: Inputs) -> FeatureFn:
        centered = (X - self.origin).T

        def compute_features(index: Array) -> FeatureValues:
            angle = self.frequency[index] @ centered + self.phase[index][:, None]
            return self.amplitude[index], _compute_cosine(angle)

        return compute_features


def _compute_cosine(angle: Array) -> Array:
    """Evaluate the Taylor series, which XLA vectorizes. Its own float64 cosine is several times slower on a CPU."""
    cycles = angle * (1 / (2 * math.pi))
    squared_angle = (2 * math.pi * (cycles - jnp.round(cycles))) ** 2
    value = jnp.zeros_like(squared_angle)
    for order in reversed(range(_COSINE_SERIES_TERMS)):
        value = (-1) ** order / math.factorial(2 * order) + squared_angle * value
    return value


class LinearFeatures(AbstractFeatures):
    """φ(x) = weight · x."""

    weight: Float[Array, "samples features d"]

    @property
    def shape(self) -> FeatureShape:
        return self.weight.shape[-3], self.weight.shape[-2]

    def bind_inputs(self, X: Inputs) -> FeatureFn:
        return lambda index: (jnp.ones(self.shape[1], jnp.float64), self.weight[index] @ X.T)


class TransformedFeatures(AbstractFeatures):
    """φ(x) = features(t(x)), where t is the transformation that `kernel` applies to its inputs."""

    kernel: AbstractKernel
    features: AbstractFeatures

    @property
    def shape(self) -> FeatureShape:
        return self.features.shape

    def bind_inputs(self, X: Inputs) -> FeatureFn:
        return self.features.bind_inputs(_transform_inputs(self.kernel, X))


class _AbstractCombinedFeatures(AbstractFeatures):
    parts: tuple[AbstractFeatures, ...]

    @abc.abstractmethod
    def _combine(self, left: FeatureValues, right: FeatureValues) -> FeatureValues: ...

    @property
    def shape(self) -> FeatureShape:
        return self.parts[0].shape

    def bind_inputs(self, X: Inputs) -> FeatureFn:
        feature_fns = [part.bind_inputs(X) for part in self.parts]
        return lambda index: functools.reduce(self._combine, (fn(index) for fn in feature_fns))


class SumFeatures(_AbstractCombinedFeatures):
    """The features of a sum of kernels."""

    def _combine(self, left: FeatureValues, right: FeatureValues) -> FeatureValues:
        return jnp.ones_like(left[0]), left[0][:, None] * left[1] + right[0][:, None] * right[1]


class ProductFeatures(_AbstractCombinedFeatures):
    """The features of a product of kernels."""

    def _combine(self, left: FeatureValues, right: FeatureValues) -> FeatureValues:
        return math.sqrt(self.shape[1]) * left[0] * right[0], left[1] * right[1]


@functools.singledispatch
def sample_features(kernel: AbstractKernel, key: PRNGKeyArray, shape: FeatureShape, origin: Array) -> AbstractFeatures:
    """Draw features of `kernel`, by default from its spectrum. Phases are measured from `origin`, an input (d,)."""
    return _sample_fourier_features(kernel, key, shape, origin)


def _sample_fourier_features(
    kernel: AbstractKernel, key: PRNGKeyArray, shape: FeatureShape, origin: Array
) -> RandomFourierFeatures:
    spectrum_key, phase_key, amplitude_key = jax.random.split(key, 3)
    frequency, weight = kernel.sample_spectrum(spectrum_key, math.prod(shape), len(origin))
    amplitude = jnp.sqrt(2 * weight.reshape(shape) / shape[1]) * sample_normal(amplitude_key, shape)
    phase = 2 * math.pi * sample_uniform(phase_key, shape)
    return RandomFourierFeatures(frequency.reshape(*shape, len(origin)), amplitude, phase, origin)


@sample_features.register
def _sample_combined_features(
    kernel: Sum | Product, key: PRNGKeyArray, shape: FeatureShape, origin: Array
) -> AbstractFeatures:
    # Stationary parts have a joint spectrum, which needs only one cosine for each feature.
    with contextlib.suppress(NotImplementedError):
        return _sample_fourier_features(kernel, key, shape, origin)
    keys = jax.random.split(key, len(kernel.parts))
    parts = tuple(sample_features(part, key, shape, origin) for part, key in zip(kernel.parts, keys, strict=True))
    return SumFeatures(parts) if isinstance(kernel, Sum) else ProductFeatures(parts)


@sample_features.register
def _sample_inner_kernel_features(
    kernel: OnColumns | Deep, key: PRNGKeyArray, shape: FeatureShape, origin: Array
) -> AbstractFeatures:
    inner_origin = _transform_inputs(kernel, origin[None])[0]
    return TransformedFeatures(kernel, sample_features(kernel.kernel, key, shape, inner_origin))


@sample_features.register
def _sample_inner_product_features(
    kernel: Linear | Polynomial | Coregion, key: PRNGKeyArray, shape: FeatureShape, origin: Array
) -> AbstractFeatures:
    """These kernels are (t(x) · t(x'))^degree, a product of `degree` inner products."""
    degree = kernel.degree if isinstance(kernel, Polynomial) else 1
    weight_shape = degree, *shape, _transform_inputs(kernel, origin[None]).shape[1]
    weights = sample_normal(key, weight_shape) / math.sqrt(shape[1])
    return TransformedFeatures(kernel, ProductFeatures(tuple(LinearFeatures(weight) for weight in weights)))


@functools.singledispatch
def _transform_inputs(kernel: AbstractKernel, X: Inputs) -> Array:
    """Return t(x) for each row: the input of the inner kernel, or the vector whose inner products define `kernel`."""
    raise TypeError(f"{type(kernel).__name__} does not transform its inputs.")


_transform_inputs.register(OnColumns, lambda kernel, X: kernel._select_columns(X))
_transform_inputs.register(Deep, lambda kernel, X: kernel._compute_features(X))


@_transform_inputs.register(Linear)
def _scale_inputs(kernel: Linear | Polynomial, X: Inputs) -> Array:
    scale = jnp.sqrt(broadcast_to_columns(kernel.variance, "variance", X.shape[1]))
    return (X - broadcast_to_columns(kernel.centre, "centre", X.shape[1])) * scale


@_transform_inputs.register
def _append_offset(kernel: Polynomial, X: Inputs) -> Array:
    return jnp.column_stack([_scale_inputs(kernel, X), jnp.broadcast_to(jnp.sqrt(kernel.offset.value), len(X))])


@_transform_inputs.register
def _embed_index(kernel: Coregion, X: Inputs) -> Array:
    one_hot = kernel._encode_one_hot(X)
    return jnp.concatenate([one_hot @ kernel.weights.value, one_hot * jnp.sqrt(kernel.variance.value)], 1)
