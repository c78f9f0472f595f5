"""The initial parameters of a model.

1. Scale every parameter to the data's moments, which makes the later steps independent of units.
2. Find periods (see `periods`), and refine the kernel on a few hundred rows (see `lengthscales`).
3. Place inducing inputs by k-means, with distances measured in lengthscales.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._data.dataset import Dataset, compute_masked_mean_std, compute_total_weight, count_valid_rows
from .._data.loading import load_dataset
from .._data.memmap import AnyDataset, sample_in_memory
from .._data.padding import pad_to_bucket
from .._data.validation import FeatureNames, TableLike, to_numpy_if_concrete
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import map_parameters
from .._transforms.chunked_vmap import with_chunked_vmap
from .._utils.device import select_policy
from .._utils.jit import jit_compile
from .._utils.module import Module, replace
from .._utils.precision import float64
from .._utils.random import to_key
from .._utils.typing import KeyLike, Scalar
from ..inducing import kmeans
from ..inducing._sampling import get_candidate_count
from ..kernels import AbstractKernel, Matern52, Stationary, Sum
from ..kernels._base import validate_kernel
from ..kernels._columns import add_categorical_kernels
from ..kernels._expression import list_leaves
from ..likelihoods import AbstractGaussian, Gaussian, Likelihood
from ..means import Constant, Mean, MeanFunction, to_mean
from .components import check_data_compatibility, make_inducing_parameter, to_tuple, validate_likelihood
from .lengthscales import SUBSET_SIZE, fit_kernel_on_subset, search_lengthscale_grid
from .periods import initialize_periods
from .priors import add_kernel_priors, add_log_normal, add_mean_prior, compute_widening
from .scaling import InputStatistics, clear_trained_defaults, has_defaults, scale_kernel
from .targets import LatentMoments, estimate_latent_targets, initialize_likelihood

KernelSpec: TypeAlias = type[AbstractKernel] | AbstractKernel | Sequence[AbstractKernel]
LikelihoodSpec: TypeAlias = type[Likelihood] | Likelihood | None
MeanSpec: TypeAlias = MeanFunction | Sequence[MeanFunction | None] | None
T = TypeVar("T")

_TARGET_SCALE_STD = 0.5


class InitialParameters(Module):
    """`kernels` and `means` have one entry that all latent functions share, or one for each."""

    kernels: tuple[AbstractKernel, ...]
    means: tuple[Mean, ...]
    likelihood: Likelihood
    inducing: Parameter | None
    target_scale: Parameter | None
    feature_names: FeatureNames = eqx.field(static=True)
    target_names: FeatureNames = eqx.field(static=True)

    @property
    def kernel(self) -> AbstractKernel | tuple[AbstractKernel, ...]:
        return self.kernels[0] if len(self.kernels) == 1 else self.kernels

    @property
    def mean(self) -> Mean | tuple[Mean, ...]:
        return self.means[0] if len(self.means) == 1 else self.means

    def attach_columns(self, model: T) -> T:
        """Return `model` with the names and scales of the columns, which no constructor takes."""
        model = replace(model, feature_names=self.feature_names, target_names=self.target_names)
        return model if self.target_scale is None else replace(model, target_scale=self.target_scale)


def initialize_parameters(
    X: TableLike,
    y: TableLike,
    rows: Mapping[str, TableLike],
    kernel: KernelSpec,
    likelihood: LikelihoodSpec,
    mean: MeanSpec,
    num_inducing: int | None,
    key: KeyLike,
    priors: bool,
) -> InitialParameters:
    """Validate the arguments of `from_data`, and call `initialize_from_dataset`."""
    likelihood = Gaussian if likelihood is None else likelihood
    if not (isinstance(likelihood, type) and issubclass(likelihood, Likelihood)):
        likelihood = validate_likelihood(likelihood)
    data = load_dataset(X, y, rows, functools.partial(check_data_compatibility, (), likelihood))
    return initialize_from_dataset(data, kernel, likelihood, mean, num_inducing, key, priors)


def initialize_from_dataset(
    data: AnyDataset,
    kernel: KernelSpec,
    likelihood: type[Likelihood] | Likelihood,
    mean: MeanSpec,
    num_inducing: int | None,
    key: KeyLike,
    priors: bool,
) -> InitialParameters:
    """Scale the defaults of `kernel`, and `likelihood` if it is a class, and place `num_inducing` inducing inputs."""
    count_valid_rows(data)
    is_gaussian = issubclass(likelihood if isinstance(likelihood, type) else type(likelihood), AbstractGaussian)
    if data.num_targets and not is_gaussian:
        raise ValueError(f"y has shape {data.y.shape}, but several targets need Gaussian or LogNormal noise.")
    if data.num_targets and (weights := to_numpy_if_concrete(data.weights)) is not None and not weights.any(0).all():
        raise ValueError(f"mask or weights exclude every row of column {weights.any(0).argmin()} of y.")
    specs = (kernel,) if isinstance(kernel, type) else tuple(map(validate_kernel, to_tuple(kernel)))
    specs = tuple(add_categorical_kernels(spec, data.feature_names) for spec in specs)
    specs = clear_trained_defaults(specs)
    num_inducing = num_inducing and min(num_inducing, len(data))
    args = pad_to_bucket(data), specs, likelihood, mean, num_inducing, to_key(key), bool(priors)
    # Apart from a few passes over the rows, the work is bounded and done once.
    with select_policy(args, max((num_inducing or 0) ** 2, len(data))):
        initial = _initialize(*args)
    if isinstance(data, Dataset):  # The components that were classes can only be checked as instances.
        check_data_compatibility(initial.kernels, initial.likelihood, data)
    return initial


@jit_compile
def _initialize(
    data: AnyDataset,
    kernel_specs: tuple[type[AbstractKernel] | AbstractKernel, ...],
    likelihood_spec: type[Likelihood] | Likelihood,
    mean: MeanSpec,
    num_inducing: int | None,
    key: Array,
    priors: bool,
) -> InitialParameters:
    loaded = jax.lax.stop_gradient(sample_in_memory(data, key)).fill_masked_rows()

    def compute_parameters() -> InitialParameters:
        widening = compute_widening(float64(compute_total_weight(loaded))) if priors else None
        likelihood = likelihood_spec
        if isinstance(likelihood, type):
            likelihood = initialize_likelihood(likelihood, loaded, widening)
        moments, regression = estimate_latent_targets(likelihood, loaded)
        moments *= max(len(kernel_specs) // len(moments), 1)
        target_scale, variances = None, [variance for _, variance in moments]
        if loaded.num_targets:
            target_scale, variances = Parameter(jnp.sqrt(variances[0]), lower=0), [float64(1)]
            if widening is not None:
                target_scale = add_log_normal(target_scale, target_scale.value, _TARGET_SCALE_STD * widening)

        # One random sample serves both of the remaining steps, which keeps compilation short.
        sample = regression
        if len(loaded) > SUBSET_SIZE:
            sample_size = min(len(loaded), get_candidate_count(num_inducing or 0))
            sample = regression.take(regression.sample_indices(jax.random.fold_in(key, 1), sample_size))
        head, first = sample.take(slice(SUBSET_SIZE)), regression.select_target(0)
        row_weights = loaded.row_weights.reshape(len(loaded), -1).max(1)
        inputs = InputStatistics(head.X, float64(head.row_mask), *compute_masked_mean_std(loaded.X, row_weights))

        spec = initialize_periods(kernel_specs[0], first.X, first.y, first.row_weights)
        kernels = [_initialize_kernel(spec, sample, inputs, variances[0], widening, likelihood)]
        # A second latent function has units of its own, which an instance made for the first would not suit.
        default = kernel_specs[0] if isinstance(kernel_specs[0], type) else Matern52
        defaults = add_categorical_kernels([default] * (len(variances) - len(kernel_specs)), loaded.feature_names)
        for spec, variance in zip([*kernel_specs[1:], *defaults], variances[1:], strict=True):
            kernel = scale_kernel(spec, inputs, variance)
            kernels.append(kernel if widening is None else add_kernel_priors(kernel, widening))
        kernels = map_parameters(lambda parameter: replace(parameter, is_default=False), kernels)

        inducing = _initialize_inducing(sample, num_inducing, kernels, inputs.std, key) if num_inducing else None
        means = _make_means(mean, moments, len(kernel_specs), widening)
        names = loaded.feature_names, loaded.target_names
        return InitialParameters(tuple(kernels), means, likelihood, inducing, target_scale, *names)

    return with_chunked_vmap(compute_parameters, max(min(len(loaded), SUBSET_SIZE), num_inducing or 0) ** 2)


def _initialize_kernel(
    spec: Any,
    sample: Dataset,
    inputs: InputStatistics,
    variance: Scalar,
    widening: Scalar | None,
    likelihood: Likelihood,
) -> AbstractKernel:
    if not has_defaults(spec):
        return spec
    inputs = inputs._replace(std=inputs.std * search_lengthscale_grid(spec, inputs, sample))
    kernel = scale_kernel(spec, inputs, variance)
    kernel = kernel if widening is None else add_kernel_priors(kernel, widening)
    # With other likelihoods, regression on rough latent values gives the lengthscales but not the variance.
    return fit_kernel_on_subset(kernel, sample) if isinstance(likelihood, AbstractGaussian) else kernel


def _make_means(mean: MeanSpec, moments: LatentMoments, kernel_count: int, widening: Scalar | None) -> tuple[Mean, ...]:
    """Return the provided means, one shared by `kernel_count` kernels, and a constant for each remaining function."""
    provided_means = [] if mean is None else mean if isinstance(mean, Sequence) else [mean] * kernel_count
    if len(provided_means) > len(moments):
        raise ValueError(
            f"There are {len(provided_means)} means for {len(moments)} kernels. Pass a tuple of kernels as well."
        )
    values = (Parameter(value, scale=jnp.sqrt(variance)) for value, variance in moments[len(provided_means) :])
    constants = (Constant(value if widening is None else add_mean_prior(value, widening)) for value in values)
    return *map(to_mean, provided_means), *constants


def _initialize_inducing(
    sample: Dataset, num_inducing: int, kernels: list[AbstractKernel], std: Array, key: Array
) -> Parameter:
    leaves = list_leaves(kernels[0], range(len(std)))
    metric, stationary_leaves = std, [item for item in leaves if isinstance(item[0], Stationary)]
    if len(stationary_leaves) == 1:
        ((leaf, columns),) = stationary_leaves
        metric = std.at[np.array(columns)].set(leaf.lengthscale.value)
    Z = kmeans(sample.X, num_inducing, key=key, mask=sample.mask, scale=metric, kernel=Sum(*kernels))
    return make_inducing_parameter(Z, Sum(*kernels), 2 * jnp.sqrt(metric * std))
