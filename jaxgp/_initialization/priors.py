"""The weak priors that `from_data` puts on the values that it scales to the data.

The likelihood of a few rows is often highest at a near-infinite lengthscale or at zero noise, where intervals are far
too narrow. Each prior is located relative to the parameter's initial value, and so is in the units of the data.
A few rows rarely show a function's range or its fastest variation, so the modes are at a larger variance and a shorter
lengthscale. The benchmark suite `small_designs` measures these constants.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.dataset import Dataset
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import is_parameter
from .._utils.module import replace
from .._utils.typing import Scalar
from ..kernels import AbstractKernel, Product, SpectralMixture, Sum
from ..priors import LogNormal, Normal
from .scaling import has_default_variance


class _RelativePrior(NamedTuple):
    """A log-normal prior whose mode is `mode_factor` times the initial value."""

    mode_factor: float
    log_std: float


_KERNEL_PRIORS = {
    "lengthscale": _RelativePrior(0.4, 1.5),
    "variance": _RelativePrior(6.0, 1.0),
    "alpha": _RelativePrior(1.0, 1.0),
}
"""By field name. The units of any other field are unknown."""
_NOISE_PRIOR = _RelativePrior(0.01, 2.2)
_EXTRA_NOISE_PRIOR = _RelativePrior(0.01, 1.5)
"""Relative to the smallest known noise variance."""
_MEAN_STD = 2.0
"""In standard deviations of the targets."""
_SUM_WIDENING = 1.5
"""The data's moments determine the scales of a whole kernel, but not how its terms divide them."""
_WIDENING_ROW_COUNT = 200
_MAX_WIDENING = 4.0


def compute_widening(row_count: Scalar) -> Scalar:
    """Return the factor on each prior's width, with which large data can support very long or short scales."""
    return jnp.minimum(jnp.sqrt(1 + row_count / _WIDENING_ROW_COUNT), _MAX_WIDENING)


def add_kernel_priors(kernel: AbstractKernel, widening: Scalar) -> AbstractKernel:
    """Put a prior on each positive default parameter that `_KERNEL_PRIORS` names."""
    if any(map(_is_sum, jax.tree.leaves(kernel, _is_sum))):
        # The first of several terms already starts with an enlarged variance.
        return _add_priors(kernel, _SUM_WIDENING * widening, 0)

    return _add_priors(kernel, widening, 1)


def _add_priors(tree: Any, widening: Scalar, variance_exponent: float) -> Any:
    """The variance's `mode_factor` is raised to `variance_exponent`, which the factors of a product divide."""

    def add_prior(path: Any, node: Any) -> Any:
        if isinstance(node, Product):
            exponent = variance_exponent / max(sum(map(has_default_variance, node.parts)), 1)
            return replace(node, parts=_add_priors(node.parts, widening, exponent))
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if name not in _KERNEL_PRIORS or not is_parameter(node) or not node.is_default or node.bound_kind != "lower":
            return node
        mode_factor, log_std = _KERNEL_PRIORS[name]
        mode = mode_factor ** (variance_exponent if name == "variance" else 1) * node.value
        return add_log_normal(node, mode, widening * log_std)

    return jax.tree.map_with_path(add_prior, tree, is_leaf=lambda node: isinstance(node, Parameter | Product))


def _is_sum(node: Any) -> bool:
    return isinstance(node, Sum | SpectralMixture)


def add_noise_prior(variance: Parameter, data: Dataset, widening: Scalar) -> Parameter:
    """Put a prior on a noise `variance`, which is a scalar or has one entry for each target.

    If every row has known noise, the mode is below the smallest, because that is probably all of the noise.
    `data.noise` is (n,) or (n, p), and its masked entries must repeat unmasked ones.
    """
    mode, log_std = _NOISE_PRIOR.mode_factor * variance.value, widening * _NOISE_PRIOR.log_std
    if data.noise is not None:
        smallest = jnp.broadcast_to(data.noise.min(0 if variance.shape else None), variance.shape)
        extra_mode = _EXTRA_NOISE_PRIOR.mode_factor * smallest
        is_small = (smallest > 0) & (extra_mode < mode)
        mode = jnp.where(is_small, extra_mode, mode)
        log_std = jnp.where(is_small, widening * _EXTRA_NOISE_PRIOR.log_std, log_std)
    return add_log_normal(variance, mode, log_std)


def add_mean_prior(value: Parameter, widening: Scalar) -> Parameter:
    """Put a prior on a constant mean, whose `scale` is the standard deviation of the latent function."""
    return replace(value, prior=Normal(value.value, _MEAN_STD * widening * value.scale))


def add_log_normal(parameter: Parameter, mode: Float[Array, "..."], log_std: Float[Array, "..."]) -> Parameter:
    """Put a log-normal prior on `parameter`, unless it is frozen or has a prior."""
    if parameter.prior is not None or parameter.frozen:
        return parameter
    return replace(parameter, prior=LogNormal(jnp.log(mode) + log_std**2, log_std))
