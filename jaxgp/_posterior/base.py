"""The contract of a posterior, and the predictions that follow from it."""

import abc
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.chunking import count_chunk_elements
from .._data.dataset import Dataset, RowArguments
from .._data.loading import load_dataset
from .._data.memmap import AnyDataset
from .._data.padding import pad_to_bucket
from .._data.rows import select_row_arguments, validate_row_columns
from .._data.validation import (
    FeatureNames,
    NumericArray,
    TableLike,
    check_row_labels,
    to_numpy_if_concrete,
    validate_inputs,
    validate_integer,
)
from .._inference.functionals import AbstractFunctional, Component, find_terms
from .._inference.observations import check_row_arguments
from .._initialization.components import check_data_compatibility
from .._utils.device import check_memory, select_policy
from .._utils.module import Module
from .._utils.precision import float64, get_result_dtype
from .._utils.random import to_key
from .._utils.typing import Flag, InducingInputs, Inputs, KeyLike, LatentValues, Scalar
from ..kernels import AbstractKernel
from ..likelihoods import AbstractGaussian, Gaussian, Likelihood
from . import evaluation
from .bucketing import evaluate_in_buckets
from .observed import to_observed_prediction
from .pathwise import SampledFunctions
from .prediction import NormalPrediction, Prediction

T = TypeVar("T")

JITTER_MESSAGE = (
    "The jitter on the kernel matrix exceeds the noise variance, so the posterior is that of a noisier model. "
    "The kernel's variance is too large relative to the noise: center the inputs of a Linear or Polynomial kernel "
    "(`centre=`), start from `from_data`, or lower `jitter`."
)


class AbstractPosterior(Module):
    """The base class of posteriors.

    A subclass has a `likelihood` field and implements `num_features` and `compute_marginals`, which provide `predict`,
    `predict_y` and `mean`. `compute_covariance` adds `covariance` and `sample`, and `compute_update` adds `update`.
    The `compute_` methods get validated float64 arrays, and run under `jit`.

    With several latent functions or targets, results have an additional last axis over them.
    """

    likelihood: eqx.AbstractVar[Likelihood]
    feature_names: FeatureNames = eqx.field(static=True, default=None, kw_only=True, repr=False)
    target_names: FeatureNames = eqx.field(static=True, default=None, kw_only=True, repr=False)

    requires_float64: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def num_features(self) -> int:
        """The number of input columns."""

    @abc.abstractmethod
    def compute_marginals(self, X: Inputs) -> tuple[LatentValues, LatentValues]:
        """Compute the marginals of the latent function at one chunk of inputs.

        Args:
            X: Validated float64 inputs.

        Returns:
            The means and the variances.
        """

    def compute_mean(self, X: Inputs) -> LatentValues:
        """Compute the latent mean at one chunk of inputs.

        Args:
            X: Validated float64 inputs.

        Returns:
            The means; by default those of `compute_marginals`.
        """
        return self.compute_marginals(X)[0]

    def compute_covariance(self, X: Inputs) -> Float[Array, "n n *k"]:
        """Compute the joint covariance of the latent function.

        Args:
            X: Validated float64 inputs.

        Returns:
            The (n, n) covariance.
        """
        raise NotImplementedError(f"{type(self).__name__} has no joint distribution: define compute_covariance(X).")

    def compute_prior_variance(self, X: Inputs) -> LatentValues:
        """Compute the prior variance, which sets the scale of the rounding errors in `compute_covariance`.

        Args:
            X: Validated float64 inputs.

        Returns:
            The variances; by default the posterior's.
        """
        return self.compute_marginals(X)[1]

    def compute_functional_marginals(
        self, X: Inputs, functional: AbstractFunctional
    ) -> tuple[LatentValues, LatentValues]:
        """Compute the marginals of a component or a derivative. Only the package's own posteriors define this."""
        raise NotImplementedError(f"{type(self).__name__} cannot predict components or gradients.")

    def compute_sampled_functions(self, key: Array, sample_count: int, fourier_feature_count: int) -> SampledFunctions:
        """Compute the result of `sample_functions`. Only posteriors with a finite basis define this."""
        raise NotImplementedError(f"{type(self).__name__} cannot draw whole functions. Use sample(key, X, n).")

    def compute_update(self, data: AnyDataset) -> Self:
        """Condition on more rows.

        Args:
            data: The validated new rows.

        Returns:
            The updated posterior.
        """
        raise TypeError(f"{type(self).__name__} cannot be updated: define compute_update(data).")

    def reserve_rows(self, data: AnyDataset) -> Self:
        """Allocate storage for new rows. `update` calls this outside `jit`, before `compute_update`.

        Args:
            data: The validated new rows.

        Returns:
            A posterior with capacity for them; by default this one.
        """
        return self

    def is_jitter_dominant(self, data: AnyDataset) -> Flag:
        """Test whether the jitter exceeds the noise variance. A direct call then warns.

        Args:
            data: The validated training data.

        Returns:
            A Boolean scalar; by default False.
        """
        return jnp.zeros((), bool)

    def compute_diagnostics(self, data: AnyDataset) -> dict[str, Flag]:
        """Test whether this posterior is degenerate.

        Args:
            data: The validated training data.

        Returns:
            Flags by name, for `FitResult.diagnostics`; by default none.
        """
        return {}

    def check_inputs(self, X: NumericArray, mask: Array | None = None) -> None:
        """Check finite inputs against the posterior. By default all are supported.

        Args:
            X: Inputs, (n, d).
            mask: False for rows that are not checked.

        Raises:
            ValueError: If the posterior does not support a value.
        """

    @property
    def kernel(self) -> AbstractKernel:
        """The prior covariance of the first latent function."""
        raise NotImplementedError(f"{type(self).__name__} has no kernel.")

    @property
    def num_targets(self) -> int | None:
        """The number of targets, or None if there is one."""
        return None

    @property
    def row_arguments(self) -> tuple[str, ...]:
        """Those of `gp.RowArguments` that `compute_update` uses."""
        return "noise", "mask"

    @property
    def elements_per_row(self) -> int:
        """The number of values that `compute_marginals` holds for each row, which sets the chunk size."""
        return 1

    @property
    def streams_from_disk(self) -> bool:
        """Whether `compute_update` takes memory-mapped rows without loading them."""
        return False

    @property
    def inducing_inputs(self) -> InducingInputs | None:
        """The inducing inputs, or None if there are none."""
        return None

    @property
    def conditioning_inputs(self) -> Float[Array, "*batch m d"] | None:
        """The inducing or training inputs, whose range a plot covers if it is given no data."""
        return self.inducing_inputs

    @property
    def jitter(self) -> Float[Array, "*batch"]:
        """The relative jitter that the factorization needed."""
        return float64(0)

    @property
    def clipped_variance_count(self) -> Scalar:
        """How many training rows had a conditional variance that rounding made negative."""
        return float64(0)

    def encode_inputs(self, X: TableLike) -> Inputs:
        """Convert a data frame to the float64 array that the posterior computes with, for use under `jit` or `grad`.

        Args:
            X: Inputs with the columns of the training inputs.

        Returns:
            The columns in training order, with times as seconds and levels as their codes.
        """
        return float64(self._validate_inputs(X, {})[0])

    def predict(self, X: TableLike) -> NormalPrediction:
        """Predict the latent function, without observation noise.

        Args:
            X: Test inputs, (n, d) or (n,).

        Returns:
            The Gaussian marginal distribution at each row.

        Raises:
            ValueError: If `X` is not finite, or its columns are not those of the training inputs.
        """
        return self._evaluate(evaluation.predict_latent, X)

    def predict_y(self, X: TableLike, **rows: Unpack[RowArguments]) -> Prediction:
        """Predict new observations: p(y) = ∫ p(y | f) p(f) df at each row.

        Args:
            X: Test inputs, (n, d) or (n,).
            rows: Each row's `noise`, `offset` or `trials`, as in training. With Gaussian noise, `weights` divide the
                noise variance, which predicts the average of that many observations.

        Returns:
            The marginal distribution at each row.

        Raises:
            TypeError: If a keyword has no meaning for the likelihood.
        """
        inputs, columns = self._validate_inputs(X, rows)
        trials = columns.pop("trials", None)
        arguments = inputs, columns, get_result_dtype(X), self.elements_per_row
        return to_observed_prediction(
            self.likelihood, evaluate_in_buckets(evaluation.predict_with_noise, self, *arguments), trials
        )

    def predict_component(self, X: TableLike, where: int | Callable[[Any], Any]) -> NormalPrediction:
        """Predict the part of the latent function that one term of a sum kernel describes.

        The means of all terms and the prior mean add up to `mean(X)`. The terms are correlated, so their variances do
        not add up.

        Args:
            X: Test inputs, (n, d) or (n,).
            where: The term's index, or a function of the model or of its kernel that selects one term or a tuple of
                them, such as `lambda m: m.kernel.parts[1]`.

        Returns:
            The Gaussian marginal distribution at each row.

        Raises:
            ValueError: If `where` does not select terms of a sum.
        """
        return self._evaluate(evaluation.predict_functional, X, Component(find_terms(self.kernel, where)))

    def predict_gradient(self, X: TableLike) -> NormalPrediction:
        """Predict the gradient of the latent function, which is Gaussian.

        Args:
            X: Test inputs, (n, d) or (n,).

        Returns:
            The marginal distribution of each partial derivative, (n, d).

        Raises:
            ValueError: If the kernel's samples are not differentiable.
        """
        return self._evaluate(evaluation.predict_gradient, X)

    def mean(self, X: TableLike) -> LatentValues:
        """Predict the latent mean alone, which is faster than `predict`.

        Args:
            X: Test inputs, (n, d) or (n,).

        Returns:
            The mean at each row.
        """
        return self._evaluate(evaluation.predict_mean, X)

    def covariance(
        self, X: TableLike, *, observed: bool = False, **rows: Unpack[RowArguments]
    ) -> Float[Array, "n n *k"]:
        """Compute the joint predictive covariance.

        Args:
            X: Test inputs, (n, d) or (n,).
            observed: Whether to add the Gaussian likelihood's noise variance to the diagonal.
            rows: As for `predict_y`, if `observed`.

        Returns:
            The (n, n) covariance of the latent function, or of observations if `observed`.

        Raises:
            MemoryError: If the matrix exceeds the device's memory.
        """
        if observed and not isinstance(self.likelihood, Gaussian):
            name = type(self.likelihood).__name__
            raise TypeError(f"observed=True needs a Gaussian likelihood, but this one is {name}. Use sample.")
        return evaluation.compute_covariance(self, self._validate_joint_inputs(X, observed, rows), observed)

    def sample(
        self, key: KeyLike, X: TableLike, n: int = 1, *, observed: bool = False, **rows: Unpack[RowArguments]
    ) -> Float[Array, "samples rows *k"]:
        """Draw joint samples as mean + L z, where L Lᵀ is the covariance. The cost is cubic in the rows.

        Args:
            key: A PRNG key or a seed.
            X: Test inputs, (rows, d) or (rows,).
            n: The number of samples.
            observed: Whether to sample observations instead of the latent function.
            rows: As for `predict_y`, if `observed`.

        Returns:
            The samples, (n, rows).

        Raises:
            MemoryError: If the covariance or the samples exceed the device's memory.
        """
        data, sample_count = self._validate_joint_inputs(X, observed, rows), validate_integer(n, "n")
        element_count = 3 * (self.num_outputs + observed) * sample_count * len(data)
        check_memory(element_count, f"Drawing n={sample_count:,} samples at {len(data):,} inputs", "Draw in batches.")
        return evaluation.sample_jointly(self, to_key(key), data, sample_count, observed)

    def sample_functions(self, key: KeyLike, n: int = 1, *, num_waves: int = 1024) -> SampledFunctions:
        """Draw whole functions, which cost the same to evaluate at every row.

        Each is a prior sample of random features plus an exact update by Matheron's rule,
        f(x) + k(x, Z) Kuu⁻¹ (u − f(Z)) (Wilson and others, 2020).

        Args:
            key: A PRNG key or a seed.
            n: The number of functions.
            num_waves: The number of random features for each function. The samples have the posterior's mean and
                covariance for any number, and more make them closer to Gaussian.

        Returns:
            A callable that maps inputs (rows, d) to values (n, rows).

        Raises:
            NotImplementedError: For `White`, a custom kernel without `sample_spectrum`, or a `VecchiaPosterior`.
            MemoryError: If the features exceed the device's memory.
        """
        sample_count, fourier_feature_count = validate_integer(n, "n"), validate_integer(num_waves, "num_waves")
        elements_per_sample = 2 * fourier_feature_count * (self.num_features + 2) + 4 * self.elements_per_row
        element_count = self.num_outputs * sample_count * elements_per_sample
        check_memory(element_count, f"Drawing n={sample_count:,} functions", "Draw in batches, or lower `num_waves`.")
        return evaluation.sample_functions(self, to_key(key), sample_count, fourier_feature_count)

    def update(self, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]) -> Self:
        """Condition on more rows, with the same hyperparameters and inducing inputs.

        A sparse posterior takes O(k m² + m³) for k rows and keeps its shapes, so it can be a `scan` carry. An exact
        one is factorized again, and keeps its shapes if it was conditioned with a `capacity`.

        Args:
            X: New inputs, (k, d) or (k,).
            y: New targets, (k,) or (k, p).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The posterior given the previous and the new rows.

        Raises:
            TypeError: If the posterior has no closed-form update, as a variational one does not.
            ValueError: If the rows exceed a fixed `capacity`. Under `jit`, predictions are NaN instead.
        """

        def check_data(data: Dataset) -> None:
            if data.num_targets != self.num_targets:
                raise ValueError(f"y has shape {data.y.shape}, but the posterior has {self.num_targets or 1} targets.")
            self.check_inputs(data.X, data.mask)
            check_data_compatibility((), self.likelihood, data)

        data = load_dataset(
            X,
            y,
            select_row_arguments(rows, self.row_arguments, "update"),
            check_data,
            stream=self.streams_from_disk,
            num_features=self.num_features,
            feature_names=self.feature_names,
            target_names=self.target_names,
            infer_encoding=False,
        )
        data = pad_to_bucket(data)
        size = self.elements_per_row + (0 if self.streams_from_disk else len(data))  # Rows that are kept add to it.
        with select_policy((self, data), count_chunk_elements(len(data), size), len(data)):
            posterior, is_jitter_dominant = evaluation.update_posterior(self.reserve_rows(data), data)
        warn_if_jitter_dominant(is_jitter_dominant)
        return posterior

    @property
    def num_outputs(self) -> int:
        """The number of targets, or else of latent functions."""
        return self.num_targets or self.likelihood.num_latent

    def _validate_inputs(self, X: TableLike, rows: Mapping[str, Any]) -> tuple[NumericArray, dict[str, NumericArray]]:
        supported = ("noise", "offset", "weights" if isinstance(self.likelihood, AbstractGaussian) else "trials")
        rows = select_row_arguments(rows, supported, f"A prediction with a {type(self.likelihood).__name__} likelihood")
        check_row_arguments(self.likelihood, rows.get("noise"), rows.get("offset"))
        check_row_labels(X=X, **rows)
        inputs = validate_inputs(
            X, num_features=self.num_features, feature_names=self.feature_names, infer_encoding=False
        )
        self.check_inputs(inputs)
        shape = (len(inputs), self.num_targets) if self.num_targets else (len(inputs),)
        return inputs, validate_row_columns(rows, shape, on_host=True)

    def _evaluate(self, fn: Callable[..., T], X: TableLike, functional: AbstractFunctional | None = None) -> T:
        arguments = *self._validate_inputs(X, {}), get_result_dtype(X), self.elements_per_row
        return evaluate_in_buckets(fn, self if functional is None else (self, functional), *arguments)

    def _validate_joint_inputs(self, X: TableLike, observed: bool, rows: Mapping[str, Any]) -> Dataset:
        inputs, columns = self._validate_inputs(X, rows)
        if columns and not observed:
            raise ValueError(f"`{next(iter(columns))}` applies to observations, so it needs observed=True.")
        remedy = "predict(X) gives the marginals, and sample_functions(key, n) joint samples, in linear memory."
        check_memory(4 * self.num_outputs * len(inputs) ** 2, f"A joint distribution at {len(inputs):,} inputs", remedy)
        return Dataset(float64(inputs), **jax.tree.map(float64, columns), dtype=get_result_dtype(X))


def warn_if_jitter_dominant(is_jitter_dominant: Flag, stacklevel: int = 3) -> None:
    """Warn if the flag is set and is not traced."""
    if to_numpy_if_concrete(is_jitter_dominant):
        warnings.warn(JITTER_MESSAGE, RuntimeWarning, stacklevel=stacklevel)


def get_num_features(conditioning_inputs: Float[Array, "*batch m d"]) -> int:
    """Return d, or raise a `ValueError` if the inputs have batch axes."""
    if conditioning_inputs.ndim != 2:
        raise ValueError("This is a batch of posteriors. Use it under vmap: jax.vmap(lambda p: p.predict(X))(batch).")
    return conditioning_inputs.shape[1]
