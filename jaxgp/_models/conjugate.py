"""Models with Gaussian noise, whose posterior has a closed form."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self, Unpack

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._data.dataset import Dataset, RowArguments
from .._data.memmap import AnyDataset
from .._data.padding import pad_to_bucket, remove_padding
from .._data.validation import TableLike
from .._inference.derivatives import differentiate_prior
from .._inference.observations import compute_log_jacobian
from .._initialization.components import check_data_compatibility
from .._parameters.parameter import Parameter
from .._posterior.base import AbstractPosterior, warn_if_jitter_dominant
from .._posterior.observed import to_observed_prediction
from .._posterior.prediction import NormalPrediction, Prediction
from .._posterior.targets import MultiTargetPosterior, TargetMean
from .._transforms.members import map_members
from .._utils.jit import jit_compile
from .._utils.module import replace
from .._utils.precision import float64
from .._utils.typing import Flag, Scalar
from ..kernels import AbstractKernel, Constant, Product
from ..likelihoods import AbstractGaussian
from ..means import Mean
from .base import AbstractModel, call_under_policy, call_with_padded_data


class AbstractConjugateModel(AbstractModel):
    """A subclass implements the methods for one target. Target j of several is meanⱼ + `target_scale`ⱼ · fⱼ + noiseⱼ,
    where the fⱼ are independent draws from one kernel."""

    kernel: eqx.AbstractVar[AbstractKernel]
    likelihood: eqx.AbstractVar[AbstractGaussian]
    mean: eqx.AbstractVar[Mean]
    target_scale: Parameter | None = eqx.field(default=None, kw_only=True)

    row_arguments: ClassVar[tuple[str, ...]] = ("noise", "mask", "weights", "offset", "gradients")
    supports_several_targets: ClassVar[bool] = True

    @abc.abstractmethod
    def _compute_target_objective(self, data: AnyDataset) -> Scalar:
        """Return the log density of the latent targets, for data with one target."""

    @abc.abstractmethod
    def _compute_target_posterior(self, data: AnyDataset) -> AbstractPosterior: ...

    def compute_objective(self, data: AnyDataset) -> Scalar:
        objectives: Array = self._map_targets(type(self)._compute_target_objective, data)
        return objectives.sum() + compute_log_jacobian(self.likelihood, data)

    def compute_posterior(self, data: AnyDataset) -> AbstractPosterior:
        return self._combine_targets(self._map_targets(type(self)._compute_target_posterior, data), data)

    def check_data(self, data: Dataset) -> None:
        check_data_compatibility([self.kernel], self.likelihood, data)
        for name, parameter in (("likelihood.variance", self.likelihood.variance), ("target_scale", self.target_scale)):
            if parameter is not None and parameter.shape not in ((), (data.num_targets,)):
                raise ValueError(f"{name} has shape {parameter.shape}, but y has shape {data.y.shape}.")

    def condition(self, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]) -> AbstractPosterior:
        """Condition on data at the current parameters, without training.

        Args:
            X: Inputs, (n, d) or (n,). With no rows, the result is the prior.
            y: Targets, (n,) or (n, p).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The posterior.

        Raises:
            ValueError: If the shapes disagree, or an unmasked value is not finite.
        """
        model, data = self.bind_data(X, y, **rows)
        return model._condition_and_warn(pad_to_bucket(data))

    def leave_one_out(self, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]) -> Prediction:
        """Predict each target from all the other rows, in closed form (Rasmussen and Williams, 2006, section 5.4.2).

        With C the model's covariance of y and r = y − mean(X), row i has variance 1 / (C⁻¹)ᵢᵢ and mean
        yᵢ − (C⁻¹ r)ᵢ / (C⁻¹)ᵢᵢ. A weighted row is left out whole, and a row's own `gradients` stay in.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, p).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The distribution of each row's target, noise included. It is NaN for masked rows.
        """
        model, data = self.bind_data(X, y, **rows)
        prediction, is_jitter_dominant = call_with_padded_data(_compute_leave_one_out, model, data)
        warn_if_jitter_dominant(is_jitter_dominant)
        return to_observed_prediction(self.likelihood, remove_padding(prediction, len(data)))

    def _condition_and_warn(self, data: AnyDataset) -> Any:
        posterior, is_jitter_dominant = call_under_policy(_condition, self, data)
        warn_if_jitter_dominant(is_jitter_dominant, stacklevel=4)
        return posterior

    def _get_prior(self, data: AnyDataset) -> tuple[AbstractKernel, Mean]:
        """Return the kernel and the mean for the rows that `prepare_observations` makes of `data`."""
        if self.likelihood.gradient_variance is None:
            return self.kernel, self.mean
        return differentiate_prior(self.kernel, self.mean, data.num_features)

    def _check_mean(self, data: AnyDataset) -> None:
        """This runs while tracing, because only the mean's result shows how many targets it has."""
        shape = self.mean.values(jnp.zeros((1, data.num_features), jnp.float64)).shape
        if shape[1:] not in ((), (data.num_targets,)):
            raise ValueError(f"The mean has {shape[1]} columns, but y has {data.num_targets or 1}.")

    def _get_target_scale(self, num_targets: int) -> Array:
        return jnp.broadcast_to(float64(1) if self.target_scale is None else self.target_scale.value, num_targets)

    def _map_targets(self, fn: Callable[..., PyTree], data: AnyDataset, *stacked: PyTree) -> PyTree:
        """Return `fn(model, data, *stacked)` of the one target, or stacked over several."""
        self._check_mean(data)
        if data.num_targets is None:
            return fn(self, data, *stacked)
        num_targets = data.num_targets

        def call_on_target(index: Int[Array, ""], *members: PyTree) -> PyTree:
            return fn(self._select_target(index, num_targets), data.select_target(index), *members)

        return map_members(call_on_target, jnp.arange(num_targets, dtype=jnp.int32), *stacked)

    def _select_target(self, index: Int[Array, ""], num_targets: int) -> Self:
        # Unbounded parameters pass on the gradient at any value, including a variance of zero.
        variance = Parameter(jnp.broadcast_to(self.likelihood.variance.value, num_targets)[index])
        kernel = Product(Constant(Parameter(self._get_target_scale(num_targets)[index] ** 2)), self.kernel)
        likelihood = replace(self.likelihood, variance=variance)
        mean = TargetMean(self.mean, float64(index))
        return replace(self, kernel=kernel, likelihood=likelihood, mean=mean, target_scale=None, target_names=None)

    def _combine_targets(self, posterior: AbstractPosterior, data: AnyDataset) -> AbstractPosterior:
        if data.num_targets is None:
            return posterior
        return MultiTargetPosterior(
            self.likelihood, posterior, feature_names=data.feature_names, target_names=data.target_names
        )


@jit_compile
def _condition(model: AbstractConjugateModel, data: AnyDataset) -> tuple[AbstractPosterior, Flag]:
    posterior = model.compute_posterior(data)
    return posterior, posterior.is_jitter_dominant(data)


@jit_compile
def _compute_leave_one_out(model: AbstractConjugateModel, data: AnyDataset) -> tuple[NormalPrediction, Flag]:
    def predict_target(model: AbstractConjugateModel, data: AnyDataset) -> tuple[NormalPrediction, Flag]:
        posterior: Any = model._compute_target_posterior(data)
        mean, variance = posterior.compute_leave_one_out(data)
        if data.has_gradients:
            mean, variance, data = (
                mean[:: data.num_features + 1],
                variance[:: data.num_features + 1],
                data.select_target(0),
            )
        moments = mean if data.offset is None else mean + data.offset, variance
        mean, variance = (jnp.where(data.row_mask, moment, jnp.nan).astype(data.dtype) for moment in moments)
        return NormalPrediction(mean, variance), posterior.is_jitter_dominant(data)

    prediction, is_jitter_dominant = model._map_targets(predict_target, data)
    return NormalPrediction(prediction.mean.T, prediction.variance.T, data.target_names), is_jitter_dominant.any()
