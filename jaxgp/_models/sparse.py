"""Collapsed inducing-point regression."""

from typing import NamedTuple, Unpack

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._data.chunking import count_chunk_elements
from .._data.dataset import Dataset, RowArguments
from .._data.memmap import AnyDataset
from .._data.validation import TableLike, get_feature_names, validate_integer
from .._inference.collapsed import conditioning, objective
from .._inference.collapsed.approximations import FITC, VFE, Approximation, PowerEP
from .._inference.conditional import PriorFactorization
from .._inference.observations import compute_log_jacobian, prepare_observations
from .._initialization.components import (
    DEFAULT_JITTER,
    check_noise_is_positive,
    make_inducing_parameter,
    validate_gaussian,
    validate_jitter,
    validate_target_scale,
)
from .._parameters.parameter import Parameter
from .._posterior.posterior import Posterior
from .._utils.jit import jit_compile
from .._utils.module import replace
from .._utils.typing import Scalar
from ..kernels import AbstractKernel
from ..kernels._base import validate_kernel
from ..kernels._columns import bind_columns
from ..likelihoods import AbstractGaussian
from ..means import Mean, MeanFunction, to_mean
from .base import call_with_padded_data
from .conjugate import AbstractConjugateModel
from .inducing import AbstractInducingModel


class Bounds(NamedTuple):
    """Bounds on the log marginal likelihood of the exact GP with a sparse model's hyperparameters."""

    lower: Scalar
    """The VFE lower bound (Titsias, 2009)."""
    upper: Scalar
    """The upper bound of Titsias (2014)."""
    unexplained: Scalar
    """The trace residual tr(K − Q): the conditional variance given the inducing values, summed over rows."""


class SparseGP(AbstractInducingModel, AbstractConjugateModel):
    """GP regression through m inducing inputs, in O(n m²) time and memory that does not grow with n × m.

    The objective is log N(y | mean, Q + diag λ) − Σᵢ penaltyᵢ, with the Nyström matrix Q, and λ and the penalty from
    `approximation`. The default is GPflow's SGPR (Titsias, 2009).

    Args:
        kernel: The prior covariance.
        inducing: The inducing inputs Z, (m, d).
        likelihood: AbstractGaussian noise, of variance 1 by default.
        mean: A mean function or any function of one row. Zero by default.
        target_scale: With several targets, the factor on the latent function of each. By default it is fixed at 1.
        approximation: `gp.VFE()` by default.
        jitter: Added to the diagonal of Kuu, relative to that diagonal. It grows if the factorization fails.
        chunk_size: The number of rows to process at once, which changes speed and memory but not results. By default
            it suits the device.

    Raises:
        TypeError: If a component is a class instead of an instance, or the likelihood is not Gaussian.
        ValueError: If `inducing` is empty or not finite.
    """

    kernel: AbstractKernel
    inducing: Parameter
    likelihood: AbstractGaussian
    mean: Mean
    approximation: Approximation
    jitter: float = eqx.field(static=True)
    chunk_size: int | None = eqx.field(static=True, repr=False)

    def __init__(
        self,
        kernel: AbstractKernel,
        inducing: TableLike,
        *,
        likelihood: AbstractGaussian | None = None,
        mean: MeanFunction | None = None,
        target_scale: TableLike = None,
        approximation: Approximation | None = None,
        jitter: float = DEFAULT_JITTER,
        chunk_size: int | None = None,
    ) -> None:
        if not isinstance(approximation, Approximation | None):
            raise TypeError(f"approximation must be an instance such as gp.FITC(), got {approximation!r}.")
        self.kernel = bind_columns(validate_kernel(kernel), get_feature_names(inducing))
        self.inducing = make_inducing_parameter(inducing, self.kernel)
        self.likelihood = validate_gaussian(likelihood)
        self.mean = to_mean(mean)
        self.target_scale, self.target_names = validate_target_scale(target_scale), None
        self.approximation = approximation or VFE()
        self.jitter = validate_jitter(jitter)
        self.chunk_size = None if chunk_size is None else validate_integer(chunk_size, "chunk_size")
        self.feature_names = get_feature_names(inducing)

    def bounds(self, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]) -> Bounds:
        """Bound the exact log marginal likelihood from both sides, in one pass over the rows.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, p).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The two bounds and tr(K − Q). A small gap proves that there are enough inducing inputs.
        """
        model, data = self.bind_data(X, y, **rows)
        return call_with_padded_data(_compute_bounds, replace(model, approximation=VFE()), data)

    def compute_objective(self, data: AnyDataset) -> Scalar:
        """Several targets share one pass over the rows."""
        if data.num_targets is None:
            return super().compute_objective(data)
        self._check_mean(data)
        scale = self._get_target_scale(data.num_targets)
        log_jacobian = compute_log_jacobian(self.likelihood, data) - (data.row_weights.sum(0) * jnp.log(scale)).sum()
        return self._compute_target_objective(data, scale) + log_jacobian

    def check_data(self, data: Dataset) -> None:
        super().check_data(data)
        if not isinstance(self.approximation, FITC | PowerEP):
            check_noise_is_positive(self.likelihood, data)

    def get_peak_element_count(self, data: AnyDataset) -> int:
        return count_chunk_elements(len(data), self.inducing.shape[0], self.chunk_size)

    def _compute_target_objective(self, data: AnyDataset, target_scale: Array | None = None) -> Scalar:
        noise_variance, rows = prepare_observations(self.likelihood, data)
        if target_scale is not None:
            noise_variance = jnp.broadcast_to(noise_variance, target_scale.shape)
        parameters = *self._get_prior(data), self.inducing.value, noise_variance, target_scale
        return objective.compute_objective(*parameters, rows, self.approximation, self.jitter, self.chunk_size)

    def _compute_target_posterior(self, data: AnyDataset) -> Posterior:
        prior = PriorFactorization.from_inducing(*self._get_prior(data), self.inducing.value, self.jitter)
        noise_variance, rows = prepare_observations(self.likelihood, data)
        update_state, latent = conditioning.condition(prior, noise_variance, rows, self.approximation, self.chunk_size)
        return Posterior(self.likelihood, (latent,), update_state, feature_names=data.feature_names)


@jit_compile
def _compute_bounds(model: SparseGP, data: AnyDataset) -> Bounds:
    def compute_target_bounds(model: SparseGP, data: AnyDataset) -> tuple[Scalar, ...]:
        state = model._compute_target_posterior(data).update_state
        assert isinstance(state, conditioning.CollapsedUpdateState)
        return *objective.compute_bounds(state.statistics), state.statistics.conditional_variance_sum

    lower, upper, trace_residual = map(jnp.sum, model._map_targets(compute_target_bounds, data))
    log_jacobian = compute_log_jacobian(model.likelihood, data)
    return Bounds(*(x.astype(data.dtype) for x in (lower + log_jacobian, upper + log_jacobian, trace_residual)))
