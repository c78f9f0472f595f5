"""An initial kernel, from an exact GP on a few hundred rows.

From lengthscales that merely span the data, a sparse GP can converge to a fit that explains everything as noise. That
happens when the function varies much faster, which a grid search detects, or when few of many columns are relevant,
which a short fit detects.
"""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._data.dataset import Dataset, compute_masked_mean_std
from .._inference import exact
from .._optimizers.minimize import minimize
from .._parameters.tree_utils import is_parameter, partition
from .._utils.compat import argmin, normal_log_density
from .._utils.precision import float64
from .._utils.typing import Scalar
from ..kernels import AbstractKernel
from ..likelihoods import Gaussian
from ..means import Zero
from .scaling import InputStatistics, get_lengthscale_factor, scale_kernel

SUBSET_SIZE = 512
_GRID_SEARCH_SIZE = 256
_LENGTHSCALE_FACTORS = (0.3, 0.1, 0.03)
_NOISE_FRACTIONS = (0.01, 0.1, 0.7)
_MAX_FEATURES_SEARCHED_SEPARATELY = 12
_MIN_LOG_LIKELIHOOD_GAIN = 5
_MIN_SUBSET_FIT_FEATURES = 3
_MAX_SUBSET_FIT_STEPS = 35


def search_lengthscale_grid(kernel: Any, inputs: InputStatistics, data: Dataset) -> Float[Array, " d"]:
    """Return a factor for each column's `std`: 1, unless shortening one lengthscale or all is clearly better.

    `data` has finite, centered targets, of equal variance if there are several.
    If it has over `SUBSET_SIZE` rows, their order must be random.
    """
    data = data if len(data) <= SUBSET_SIZE else data.take(slice(_GRID_SEARCH_SIZE))
    num_features, variance = data.num_features, _compute_target_variance(data)
    grid = [
        np.full(num_features, get_lengthscale_factor(factor, num_features)) for factor in (1, *_LENGTHSCALE_FACTORS)
    ]
    if 1 < num_features <= _MAX_FEATURES_SEARCHED_SEPARATELY:
        for indicator, factor in itertools.product(np.eye(num_features), _LENGTHSCALE_FACTORS):
            grid.append((factor / math.sqrt(num_features)) ** indicator)
    factors, noise_fractions = map(float64, zip(*itertools.product(grid, _NOISE_FRACTIONS), strict=True))

    def compute_loss(candidate: tuple[Array, Scalar]) -> Scalar:
        factor, noise_fraction = candidate
        scaled = scale_kernel(kernel, inputs._replace(std=inputs.std * factor), (1 - noise_fraction) * variance)
        return -_compute_log_likelihood(scaled, noise_fraction * variance, data)

    losses = jax.lax.map(compute_loss, (factors, noise_fractions))
    noise_only_loss = -(data.row_weights.T * normal_log_density(data.y, float64(0), variance).T).sum()
    baseline_loss = jnp.minimum(losses[: len(_NOISE_FRACTIONS)].min(), noise_only_loss)
    return jnp.where(losses.min() < baseline_loss - _MIN_LOG_LIKELIHOOD_GAIN, factors[argmin(losses)], 1)


def fit_kernel_on_subset(kernel: AbstractKernel, data: Dataset) -> AbstractKernel:
    """Briefly train the default parameters of `kernel` on the first rows of `data`, whose targets are centered."""
    # On small data the main fit is as fast. In few columns the grid has found the relevant ones.
    if len(data) <= SUBSET_SIZE or data.num_features < _MIN_SUBSET_FIT_FEATURES:
        return kernel
    data = data.take(slice(SUBSET_SIZE))
    defaults, given = eqx.partition(kernel, lambda node: is_parameter(node) and node.is_default, is_leaf=is_parameter)

    def compute_loss(components: tuple[AbstractKernel, Gaussian]) -> Scalar:
        defaults, likelihood = components
        # Without a penalty, weakly relevant columns would get near-infinite lengthscales, whose gradients vanish.
        penalty = 0.5 * sum((raw**2).sum() for raw in jax.tree.leaves(partition(defaults)[0]))
        kernel = eqx.combine(defaults, given, is_leaf=is_parameter)
        return penalty - _compute_log_likelihood(kernel, likelihood.variance.value, data)

    first = data.select_target(0)
    components = defaults, Gaussian.scaled_to(first.y, first.row_weights)
    result = minimize(compute_loss, components, max_steps=_MAX_SUBSET_FIT_STEPS, tolerance=0.05, patience=5)
    return eqx.combine(result.model[0], given, is_leaf=is_parameter)


def _compute_target_variance(data: Dataset) -> Scalar:
    first = data.select_target(0)
    return compute_masked_mean_std(first.y, first.row_weights)[1] ** 2


def _compute_log_likelihood(kernel: AbstractKernel, noise_variance: Scalar, data: Dataset) -> Scalar:
    def compute_for_target(index: Array | int) -> Scalar:
        return exact.compute_objective(kernel, Zero(), noise_variance, data.select_target(index))

    if data.num_targets is None:
        return compute_for_target(0)
    return jax.lax.map(compute_for_target, jnp.arange(data.num_targets, dtype=jnp.int32)).sum()
