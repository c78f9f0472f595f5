"""Validation of the components that constructors and `from_data` take."""

from collections.abc import Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._data.dataset import Dataset, compute_masked_mean_std
from .._data.encoding import LevelEncoding, get_encoding
from .._data.validation import FeatureNames, TableLike, check_values, to_numpy_if_concrete, validate_inputs
from .._inference.observations import check_row_arguments
from .._parameters.parameter import Parameter, to_positive_parameter
from .._parameters.tree_utils import Frozen
from .._utils.device import check_memory
from .._utils.jit import jit_compile
from .._utils.precision import float64
from .._utils.typing import InducingInputs
from ..kernels import AbstractKernel
from ..likelihoods import AbstractGaussian, Gaussian, Likelihood
from ..means import Linear

T = TypeVar("T")

DEFAULT_JITTER = 1e-8


def to_tuple(components: T | Sequence[T]) -> tuple[T, ...]:
    """Return a tuple of kernels or means, from one that all latent functions share or from one for each."""
    return tuple(components) if isinstance(components, Sequence) else (components,)


def check_data_compatibility(
    kernels: Sequence[AbstractKernel | type], likelihood: Likelihood | type, data: Dataset
) -> None:
    """Raise an error if `data` hold indices or targets that these components do not support. Classes are skipped."""
    for kernel in kernels:
        if not isinstance(kernel, type):
            kernel.check_indices(data.X, mask=data.mask)
    if isinstance(likelihood, type):
        return
    check_row_arguments(likelihood, data.noise, data.offset)
    if data.has_gradients and not (isinstance(likelihood, Gaussian) and likelihood.gradient_variance is not None):
        raise TypeError("`gradients` needs their own noise, as in gp.likelihoods.Gaussian(0.1, gradient_variance=0.1).")
    if data.has_gradients and data.offset is not None:
        raise TypeError("`offset` has no derivative, so it cannot be combined with `gradients`. Use a mean function.")
    if not isinstance(likelihood, Gaussian):
        likelihood = likelihood if data.trials is None else likelihood.with_trials(data.trials)
        for index in range(data.num_targets or 1):
            target = data.select_target(index)
            likelihood.check(target.y, target.mask)


def check_linear_means(tree: object, feature_names: FeatureNames) -> None:
    """Raise a ValueError if a `means.Linear` in `tree` would multiply the codes of unordered levels."""
    for index, label in enumerate(feature_names or ()):
        encoding = get_encoding(feature_names, index)
        if isinstance(encoding, LevelEncoding) and not encoding.is_numeric:
            if any(isinstance(node, Linear) for node in jax.tree.leaves(tree, lambda node: isinstance(node, Linear))):
                raise ValueError(
                    f"Column {label!r} has unordered levels, which means.Linear would treat as numbers. "
                    "Add gp.kernels.Linear.on(...) of the numeric columns to the kernel instead."
                )
            return


def check_noise_is_positive(likelihood: Likelihood, data: Dataset) -> None:
    """Raise a ValueError if a row has no noise, for objectives that divide by its variance."""
    if not isinstance(likelihood, AbstractGaussian) or likelihood.variance.bound_kind != "none":
        return
    variance = to_numpy_if_concrete(likelihood.variance.offset)
    if variance is not None and not variance.any():
        requirement = "the likelihood's variance is 0, and this model needs some noise in each row. Use gp.ExactGP."
        noise = np.zeros(len(data)) if data.noise is None else data.select_target(0).noise
        check_values(lambda noise: noise > 0, noise, "noise", requirement, mask=data.mask)


def validate_likelihood(likelihood: object) -> Likelihood:
    if likelihood is None:
        return Gaussian()
    if not isinstance(likelihood, Likelihood | Frozen):
        raise TypeError(f"likelihood must be an instance such as gp.likelihoods.Gaussian(0.1), got {likelihood!r}.")
    return cast(Likelihood, likelihood)


def validate_gaussian(likelihood: object) -> AbstractGaussian:
    if not isinstance(likelihood := validate_likelihood(likelihood), AbstractGaussian):
        raise TypeError(
            f"This model needs Gaussian or LogNormal noise. For {type(likelihood).__name__}, use gp.VariationalGP."
        )
    return likelihood


def validate_target_scale(scale: TableLike) -> Parameter | None:
    return None if scale is None else to_positive_parameter(scale, "target_scale", max_ndim=1)


def validate_jitter(jitter: object) -> float:
    if not isinstance(jitter, int | float | np.floating) or not 0 <= jitter < np.inf:
        raise ValueError(f"jitter must be a non-negative Python number, got {jitter!r}.")
    return float(jitter)


def make_inducing_parameter(inducing: TableLike, kernel: AbstractKernel, scale: Array | None = None) -> Parameter:
    """Return inducing inputs as a parameter with this `scale`, by default each column's standard deviation."""
    if isinstance(inducing, Parameter):
        return inducing
    Z = validate_inputs(inducing, "inducing")
    if len(Z) == 0:
        raise ValueError("inducing has no rows.")
    kernel.check_indices(Z, "inducing")
    check_memory(12 * len(Z) ** 2, f"A model with {len(Z):,} inducing inputs", "Use a few thousand at most.")
    is_index = np.isin(np.arange(Z.shape[1]), list(kernel.get_index_columns(Z.shape[1])))
    return Parameter(float64(Z), scale=_compute_inducing_scale(float64(Z), scale, jnp.asarray(is_index)))


@jit_compile
def _compute_inducing_scale(Z: InducingInputs, scale: Array | None, is_index: Bool[Array, " d"]) -> Float[Array, " d"]:
    """A scale of zero keeps index columns fixed in training."""
    return jnp.where(is_index, 0, compute_masked_mean_std(Z, jnp.ones(len(Z), bool))[1] if scale is None else scale)
