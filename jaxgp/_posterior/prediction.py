"""Predictive marginal distributions, one per row."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data.frames import is_frame
from .._data.validation import (
    FeatureNames,
    NumericArray,
    TableLike,
    check_values,
    to_numeric_array,
    validate_integer,
    validate_matrix,
    validate_vector,
)
from .._utils.compat import normal_log_density, normal_quantile
from .._utils.device import check_memory
from .._utils.jit import jit_compile
from .._utils.module import Module
from .._utils.precision import float64, get_result_dtype
from .._utils.random import sample_normal, sample_uniform, to_key
from .._utils.typing import KeyLike, Values
from ..likelihoods import Binomial, Likelihood
from ..likelihoods._base import mask_invalid_with_nan


class Prediction(Module):
    """The independent marginal distributions that `predict` and `predict_y` return.

    Arrays have shape (n,), or (n, k) for k targets, classes or latent functions, after any batch axes.

    Attributes:
        mean: The mean of each row.
        variance: The variance of each row.
    """

    if TYPE_CHECKING:  # These are fields in one subclass and properties in the other.

        @property
        def mean(self) -> Values: ...

        @property
        def variance(self) -> Values: ...

    @property
    def std(self) -> Values:
        """The standard deviation of each row."""
        return jnp.sqrt(self.variance.astype(get_result_dtype(self.variance)))

    def interval(self, level: TableLike = 0.95) -> tuple[Values, Values]:
        """Compute each row's central interval.

        Args:
            level: The probability that the interval contains.

        Returns:
            The quantiles (lower, upper) at (1 − level) / 2 and (1 + level) / 2.

        Raises:
            ValueError: If `level` is not in (0, 1).
        """
        level = to_numeric_array(level, "level")
        check_values(lambda p: (p > 0) & (p < 1), level, "level", "it must be between 0 and 1, such as 0.95.")
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    @abc.abstractmethod
    def quantile(self, probability: TableLike) -> Values:
        """Compute each row's quantile.

        Args:
            probability: A probability in (0, 1): a scalar, or one per row.

        Returns:
            The smallest value whose cumulative probability is at least `probability`.
        """

    @abc.abstractmethod
    def log_prob(self, y: TableLike) -> Values:
        """Compute each row's log predictive density.

        Args:
            y: The targets in the order of the predicted inputs, (n,) or (n, p), or a scalar.

        Returns:
            The log density or log probability mass of each target.

        Raises:
            ValueError: If `y` has the wrong shape or is outside the likelihood's support.
        """

    def sample(self, key: KeyLike, n: int = 1) -> Values:
        """Draw from each row's marginal independently, in linear time. `posterior.sample` draws jointly.

        Args:
            key: A PRNG key or a seed.
            n: The number of samples.

        Returns:
            The samples, (n, rows), or (n, rows, p) for several targets.

        Raises:
            MemoryError: If the samples exceed the device's memory.
        """
        sample_count, size = validate_integer(n, "n"), math.prod(get_target_shape(self))
        check_memory(
            3 * sample_count * size, f"Drawing n={sample_count:,} samples of {size:,} values", "Draw in batches."
        )
        return _sample_prediction(self, to_key(key), sample_count)

    def _sample(self, key: Array, sample_count: int) -> Values:
        return jax.vmap(self.quantile)(sample_uniform(key, (sample_count, *get_target_shape(self))))


class NormalPrediction(Prediction):
    """Normal marginals of latent values, or of observations with Gaussian noise."""

    mean: Values
    variance: Values
    target_names: FeatureNames = eqx.field(static=True, default=None, repr=False)
    """The labels by which the columns of a data frame of targets are matched."""
    has_output_axis: bool = eqx.field(static=True, default=False, repr=False)
    """Whether the last axis indexes targets or latent functions. After `vmap`, the shape alone is ambiguous."""

    def __init__(self, mean: Values, variance: Values, target_names: FeatureNames = None) -> None:
        self.mean, self.variance, self.target_names = mean, variance, target_names
        self.has_output_axis = np.ndim(mean) > 1

    def quantile(self, probability: TableLike) -> Values:
        return _compute_normal_quantile(self, _align_probability(self, probability))

    def log_prob(self, y: TableLike) -> Values:
        return _compute_normal_log_prob(self, float64(align_targets(self, y)))

    def _sample(self, key: Array, sample_count: int) -> Values:
        normals = sample_normal(key, (sample_count, *self.mean.shape))
        return (float64(self.mean) + self.std * normals).astype(get_result_dtype(self.mean))


@jax.jit
def _compute_normal_quantile(normal: NormalPrediction, probability: Array) -> Array:
    mean, std, z = jnp.broadcast_arrays(normal.mean, normal.std, normal_quantile(probability))
    return (mean + std * z).astype(get_result_dtype(mean))


@jax.jit
def _compute_normal_log_prob(normal: NormalPrediction, y: Array) -> Array:
    return normal_log_density(y, float64(normal.mean), float64(normal.variance)).astype(get_result_dtype(normal.mean))


class MarginalizedPrediction(Prediction):
    """Marginals of observations under any likelihood. The normal `latent` is integrated out on each access."""

    likelihood: Likelihood
    latent: NormalPrediction
    trials: Values | None = None
    """Each row's number of trials if the likelihood is `Binomial`, and otherwise None."""

    def __init__(self, likelihood: Likelihood, latent: NormalPrediction, trials: TableLike = None) -> None:
        self.likelihood, self.latent = likelihood, latent
        bound = likelihood if trials is None else likelihood.with_trials(trials)
        self.trials = (
            jnp.broadcast_to(float64(bound.trials), latent.mean.shape) if isinstance(bound, Binomial) else None
        )

    @property
    def mean(self) -> Values:
        return _map_over_rows(self, _compute_moments)[0]

    @property
    def variance(self) -> Values:
        return _map_over_rows(self, _compute_moments)[1]

    def quantile(self, probability: TableLike) -> Values:
        probability = jnp.broadcast_to(_align_probability(self, probability), get_target_shape(self))
        return _map_over_rows(self, _compute_quantile, probability)

    def log_prob(self, y: TableLike) -> Values:
        y = align_targets(self, y)
        likelihood = self.likelihood if self.trials is None else self.likelihood.with_trials(self.trials.reshape(-1))
        likelihood.check(y.reshape(-1) if get_row_axis(self) == -1 else y.reshape(-1, y.shape[-1]))
        return _map_over_rows(self, _compute_log_prob, float64(y))

    def _sample(self, key: Array, sample_count: int) -> Values:
        keys = jax.random.split(key, (sample_count, *_get_row_shape(self)))
        return jax.vmap(lambda row_keys: _map_over_rows(self, _sample_row, row_keys))(keys)


@jit_compile
def _sample_prediction(prediction: Prediction, key: Array, sample_count: int) -> Values:
    return prediction._sample(key, sample_count)


def _compute_moments(likelihood: Likelihood, mean: Array, variance: Array) -> tuple[Array, Array]:
    return likelihood.predictive_moments(mean, variance)


def _compute_quantile(likelihood: Likelihood, mean: Array, variance: Array, probability: Array) -> Array:
    return likelihood.quantile(mean, variance, probability)


def _compute_log_prob(likelihood: Likelihood, mean: Array, variance: Array, y: Array) -> Array:
    return mask_invalid_with_nan(likelihood.supports(y), likelihood.predictive_log_prob(mean, variance, y))


def _sample_row(likelihood: Likelihood, mean: Array, variance: Array, key: Array) -> Array:
    latent_key, observation_key = jax.random.split(key)
    return likelihood.sample(observation_key, mean + jnp.sqrt(variance) * sample_normal(latent_key, mean.shape))


@jit_compile
def _map_over_rows(prediction: MarginalizedPrediction, function: Callable[..., Any], *arguments: Array) -> Any:
    """Apply a one-row function in chunks, because quadrature allocates hundreds of values per row."""
    if len(_get_row_shape(prediction)) > 1:  # The leading axes are batch axes from a vmap.
        return eqx.filter_vmap(lambda member, *rest: _map_over_rows(member, function, *rest))(prediction, *arguments)
    likelihood, latent = prediction.likelihood, prediction.latent

    def apply_function(row: tuple[Any, ...]) -> Any:
        trials, *values = row
        return function(likelihood if trials is None else likelihood.with_trials(trials), *values)

    columns = prediction.trials, float64(latent.mean), float64(latent.variance), *arguments
    results = jax.lax.map(apply_function, columns, batch_size=4096)
    return jax.tree.map(lambda result: result.astype(get_result_dtype(latent.mean)), results)


def _get_normal(prediction: Prediction) -> NormalPrediction | None:
    """Return the normal marginals that have the shape of the targets, if there are any."""
    if isinstance(prediction, MarginalizedPrediction):
        return prediction.latent if prediction.likelihood.num_latent == 1 else None
    return prediction if isinstance(prediction, NormalPrediction) else None


def get_row_axis(prediction: Prediction) -> int:
    """Return the axis of the targets that indexes rows: −2 if there are several targets, and otherwise −1."""
    normal = _get_normal(prediction)
    return -2 if normal is not None and normal.has_output_axis else -1


def get_target_shape(prediction: Prediction) -> tuple[int, ...]:
    """Return (*batch, n), or (*batch, n, p) for several targets."""
    if not isinstance(prediction, MarginalizedPrediction):
        return prediction.mean.shape
    shape = prediction.latent.mean.shape
    return shape if prediction.likelihood.num_latent == 1 else shape[:-1]


def _get_row_shape(prediction: Prediction) -> tuple[int, ...]:
    shape = get_target_shape(prediction)
    return shape if get_row_axis(prediction) == -1 else shape[:-1]


def _align_probability(prediction: Prediction, probability: TableLike) -> Array:
    """Give one probability per row an axis for the targets."""
    probability = float64(probability)
    return probability[:, None] if probability.ndim == 1 and get_row_axis(prediction) == -2 else probability


def align_targets(prediction: Prediction, y: TableLike) -> NumericArray:
    """Broadcast targets to the shape of `prediction`. The columns of a data frame are matched by label."""
    normal = _get_normal(prediction)
    if normal is not None and normal.has_output_axis and normal.target_names and is_frame(y):
        y = validate_matrix(y, "y", feature_names=normal.target_names)
    return broadcast_targets(y, get_target_shape(prediction), get_row_axis(prediction))


def broadcast_targets(y: TableLike, shape: tuple[int, ...], row_axis: int) -> NumericArray:
    """Broadcast targets over the batch axes of `shape`. A column (n, 1) is flattened, not broadcast to (n, n)."""
    y = to_numeric_array(y, "y")
    if y.shape == shape:
        return y
    if row_axis == -1 or shape[-1] == 1:
        y = validate_vector(y, "y", shape[row_axis], broadcast=True).reshape(shape[row_axis:])
    elif y.shape not in ((), shape[-2:]):
        raise ValueError(f"y has shape {y.shape}, but {shape[-2:]} is expected, with one column per target.")
    return (jnp if isinstance(y, jax.Array) else np).broadcast_to(y, shape)
