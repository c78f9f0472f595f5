"""The contract between a model and `fit`."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._data.dataset import Dataset, RowArguments
from .._data.loading import load_dataset
from .._data.memmap import AnyDataset
from .._data.padding import pad_to_bucket
from .._data.rows import select_row_arguments
from .._data.validation import FeatureNames, TableLike
from .._initialization.components import check_linear_means
from .._parameters.parameter import Parameter, get_objective_dtype
from .._parameters.summary import summary
from .._posterior.base import AbstractPosterior
from .._utils.device import select_policy
from .._utils.jit import jit_compile
from .._utils.module import Module, replace
from .._utils.typing import Scalar
from ..kernels import AbstractKernel
from ..kernels._columns import bind_columns

T = TypeVar("T")


class AbstractModel(Module):
    """The base class of models. A model holds parameters and no data.

    A subclass implements `compute_objective` and `compute_posterior`, and then works with `gp.fit`, `gp.save` and
    `jaxgp.plot`. Both methods get a validated `gp.Dataset`, run under `jit`, and must ignore its masked rows.
    A direct call appends masked rows, so that nearby row counts share a compiled program.
    """

    feature_names: FeatureNames = eqx.field(static=True, default=None, kw_only=True, repr=False)
    target_names: FeatureNames = eqx.field(static=True, default=None, kw_only=True, repr=False)

    row_arguments: ClassVar[tuple[str, ...]] = ("noise", "mask")
    """Those of `gp.RowArguments` that the model uses. The others are refused."""
    supports_several_targets: ClassVar[bool] = False
    """Whether `y` may have several columns."""
    default_max_steps: ClassVar[int] = 1000
    """The default `max_steps` of `gp.fit`."""
    supports_minibatches: ClassVar[bool] = False
    """Whether `estimate_objective` is unbiased, so that `gp.fit` accepts `batch_size`."""
    streams_from_disk: ClassVar[bool] = False
    """Whether the model takes memory-mapped rows without loading them."""
    stage_count: ClassVar[int] = 1
    """How many times `gp.fit` calls `prepare_stage` and optimizes `compute_stage_objective`."""

    @abc.abstractmethod
    def compute_objective(self, data: AnyDataset) -> Scalar:
        """Compute the log marginal likelihood, or a bound on it.

        Args:
            data: The validated training data.

        Returns:
            A float64 scalar, summed over rows and without priors.
        """

    @abc.abstractmethod
    def compute_posterior(self, data: AnyDataset) -> AbstractPosterior:
        """Condition on data at the current parameters.

        Args:
            data: The validated training data.

        Returns:
            The posterior.
        """

    def estimate_objective(self, minibatch: Dataset, num_data: Scalar) -> Scalar:
        """Estimate the objective of the whole data set from a minibatch.

        Args:
            minibatch: Validated rows.
            num_data: The number of rows in the whole data set.

        Returns:
            An unbiased estimate. By default it is `compute_objective`, scaled to `num_data` rows.
        """
        return self.compute_objective(minibatch) * num_data / jnp.maximum(minibatch.valid_row_count, 1)

    def prepare_stage(self, data: AnyDataset) -> Any:
        """Compute what one stage of training holds fixed, at the current parameters. It runs outside `jit`.

        Args:
            data: The validated training data.

        Returns:
            A pytree whose shapes are the same in every stage; by default `data`.
        """
        return data

    def compute_stage_objective(self, stage: Any) -> Scalar:
        """Compute the objective that a stage of training maximizes.

        Args:
            stage: The result of `prepare_stage`.

        Returns:
            `compute_objective`, or an estimate of it.
        """
        return self.compute_objective(stage)

    def compute_posterior_and_objective(self, data: AnyDataset) -> tuple[AbstractPosterior, Scalar]:
        """Evaluate the model at the end of a fit in stages. A subclass can do so in one pass over the rows.

        Args:
            data: The validated training data.

        Returns:
            The results of `compute_posterior` and `compute_objective`.
        """
        return self.compute_posterior(data), self.compute_objective(data)

    def check_data(self, data: Dataset) -> None:
        """Check finite data against the model. By default all are supported.

        Args:
            data: The validated training data.

        Raises:
            ValueError: If the model does not support a value.
        """

    def get_peak_element_count(self, data: AnyDataset) -> int:
        """Return the size of the objective's largest array, which sets how many fits run at once under `vmap`.

        Args:
            data: The validated training data.

        Returns:
            A number of elements; by default the row count.
        """
        return len(data)

    def get_inducing_parameter(self) -> Parameter | None:
        """Return the parameter that holds the inducing inputs, if there is one."""
        return None

    def objective(self, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]) -> Scalar:
        """Evaluate the log marginal likelihood, or the model's approximation to it. Higher is better.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, p).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The objective, summed over rows and without priors.

        Raises:
            ValueError: If the shapes disagree, or an unmasked value is not finite.
        """
        model, data = self.bind_data(X, y, **rows)
        return call_with_padded_data(_compute_objective, model, data, get_objective_dtype(data.dtype, self))

    def bind_data(self, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]) -> tuple[Self, AnyDataset]:
        """Convert data, and check them against the model.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, p).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The model with the data's column names, and the data set that its `compute_` methods take.

        Raises:
            TypeError: If a keyword is not in `row_arguments`.
        """
        inducing = self.get_inducing_parameter()
        if inducing is not None and len(inducing.shape) != 2:
            raise ValueError("This is a batch of models. Use it under jax.vmap.")
        data = load_dataset(
            X,
            y,
            select_row_arguments(rows, self.row_arguments, type(self).__name__),
            lambda data: self._bind_columns(data).check_data(data),
            stream=self.streams_from_disk,
            num_features=None if inducing is None else inducing.shape[1],
            feature_names=self.feature_names,
            target_names=self.target_names,
        )
        if data.num_targets and not self.supports_several_targets:
            raise ValueError(f"y has shape {data.y.shape}, but {type(self).__name__} takes one target, ({len(data)},).")
        return self._bind_columns(data), data

    def _bind_columns(self, data: AnyDataset) -> Self:
        check_linear_means(self, data.feature_names)
        bound = bind_columns(self, data.feature_names)
        return replace(bound, feature_names=data.feature_names, target_names=data.target_names)

    def _describe(self) -> str:
        """Return the last line of `gp.summary`."""
        nodes = jax.tree.leaves(self, lambda node: isinstance(node, AbstractKernel))
        parts = [f"{type(node).__name__} kernel" for node in nodes if isinstance(node, AbstractKernel)]
        if (inducing := self.get_inducing_parameter()) is not None:
            parts.append(f"{inducing.shape[-2]} inducing inputs")
        return ", ".join([type(self).__name__, *parts])

    def _repr_html_(self) -> str:
        return f"<b>{type(self).__name__}</b>{summary(self)._repr_html_()}"


def call_with_padded_data(fn: Callable[..., T], model: AbstractModel, data: AnyDataset, *args: Any) -> T:
    """Return `fn(model, data, *args)`, with `data` padded to its bucket."""
    return call_under_policy(fn, model, pad_to_bucket(data), *args)


def call_under_policy(fn: Callable[..., T], model: AbstractModel, data: AnyDataset, *args: Any) -> T:
    """Return `fn(model, data, *args)`, under the device policy for its size."""
    with select_policy((model, data, args), model.get_peak_element_count(data), len(data)):
        return fn(model, data, *args)


@jit_compile
def _compute_objective(model: AbstractModel, data: AnyDataset, dtype: np.dtype) -> Scalar:
    return jnp.asarray(model.compute_objective(data), dtype)
