"""Estimators for scikit-learn's pipelines and searches. They need the `sklearn` extra."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np

from ._data.frames import is_frame
from ._data.validation import (
    TableLike,
    check_row_labels,
    check_values,
    to_numeric_array,
    validate_inputs,
    validate_integer,
    validate_vector,
)
from ._models.base import AbstractModel
from ._models.exact import ExactGP
from ._models.selection import select_model
from ._models.sparse import SparseGP
from ._models.variational import VariationalGP
from ._parameters.parameter import Parameter
from ._parameters.tree_utils import get_parameters, is_parameter, set_value
from ._training.fit import fit
from ._utils.module import replace
from .kernels import Matern52
from .likelihoods import Bernoulli, Categorical

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
    from sklearn.utils import _safe_indexing, check_random_state, check_X_y
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("jaxgp.sklearn needs scikit-learn: pip install 'scikit-learn>=1.6'") from error

__all__ = ["GPClassifier", "GPRegressor"]

_MAX_MERGED_ROW_COUNT = 2048
"""Larger data are not sorted to find their duplicate rows."""


class _TrainingData(NamedTuple):
    X: TableLike
    y: np.ndarray
    weights: np.ndarray | None


class _AbstractEstimator(BaseEstimator):
    kernel: Any
    max_steps: int | None
    restarts: int
    random_state: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments.

        Args:
            deep: Whether to add the kernel's parameters, under names such as `kernel__parts__0__period`.

        Returns:
            The values by name. A kernel parameter that `fit` initializes from the data is None.
        """
        params: dict[str, Any] = super().get_params(deep)
        for name, parameter in _name_parameters(self.kernel if deep else None).items():
            params[name] = None if parameter.is_default else np.asarray(parameter.value).tolist()
        return params

    def set_params(self, **params: Any) -> Self:
        """Set constructor arguments, and then parameters of a copy of the kernel, as `gp.set_value` does.

        Args:
            **params: Values by their names in `get_params`. Kernel parameters replace `kernel=None` by `Matern52`.

        Returns:
            The estimator.

        Raises:
            ValueError: If a name is unknown, or a value violates its parameter's shape or bounds.
        """
        kernel_values = {name: params.pop(name) for name in list(params) if name.startswith("kernel__")}
        super().set_params(**params)
        for name, value in kernel_values.items():
            self.kernel = _set_kernel_parameter(Matern52 if self.kernel is None else self.kernel, name, value)
        return self

    def _validate_training_data(
        self, X: TableLike, y: TableLike, sample_weight: TableLike, **y_options: Any
    ) -> _TrainingData:
        """Drop rows of weight zero and merge duplicates. A data frame stays one, so that the model encodes it."""
        check_row_labels(X=X, y=y, sample_weight=sample_weight)
        inputs, y = check_X_y(
            validate_inputs(X) if is_frame(X) else X, y, dtype=np.float64, estimator=self, **y_options
        )
        X = validate_data(self, X if is_frame(X) else inputs, skip_check_array=True)
        y = self._encode_targets(y)
        weights = _validate_sample_weight(sample_weight, len(y))
        indices = np.flatnonzero(weights)
        weights = weights[indices]
        if len(indices) <= _MAX_MERGED_ROW_COUNT:
            indices, weights = _merge_duplicates(np.column_stack([inputs, y])[indices], indices, weights)
        if len(indices) == len(y) and (weights == 1).all():
            return _TrainingData(X, y, None)
        return _TrainingData(_safe_indexing(X, indices), y[indices], None if (weights == 1).all() else weights)

    @abc.abstractmethod
    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        """Convert the targets that scikit-learn has validated to numbers."""

    def _fit(self, make_model: Callable[..., AbstractModel], data: _TrainingData, **fit_options: Any) -> Self:
        options: dict[str, Any] = {
            "key": np.uint32(check_random_state(self.random_state).randint(2**31)),
            "weights": data.weights,
        }
        model = make_model(data.X, data.y, **options, **({} if self.kernel is None else {"kernel": self.kernel}))
        fit_options |= {"max_steps": self.max_steps, "restarts": self.restarts}
        self.result_ = fit(model, data.X, data.y, **options, **fit_options)
        return self

    def _validate_test_inputs(self, X: TableLike) -> TableLike:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, skip_check_array=is_frame(X), dtype=np.float64)


def _instantiate_kernel(kernel: Any) -> Any:
    """Return the default instance of a class. Other values, and classes with required arguments, are unchanged."""
    try:
        return kernel() if isinstance(kernel, type) else kernel
    except TypeError:
        return kernel


def _name_parameters(kernel: Any) -> dict[str, Parameter]:
    """Map scikit-learn's name for each parameter of `kernel` to it, in the order of `get_parameters`."""
    return {
        "kernel__" + jax.tree_util.keystr(path, simple=True, separator="__"): node
        for path, node in jax.tree.leaves_with_path(_instantiate_kernel(kernel), is_parameter)
        if is_parameter(node)
    }


def _set_kernel_parameter(kernel: Any, name: str, value: TableLike) -> Any:
    parameters = _name_parameters(kernel)
    if name not in parameters:
        raise ValueError(f"Invalid parameter {name!r}. The kernel's parameters are {list(parameters)}.")

    def select_parameter(tree: Any) -> Parameter:
        return get_parameters(tree)[list(parameters).index(name)]

    if value is None:
        parameter = parameters[name]
        is_unchanged = parameter.is_default or parameter.frozen
        return kernel if is_unchanged else eqx.tree_at(select_parameter, kernel, replace(parameter, is_default=True))
    try:
        return set_value(_instantiate_kernel(kernel), select_parameter, value)
    except ValueError as error:
        raise ValueError(f"Cannot set {name}={value!r}: {error}") from None


def _validate_sample_weight(sample_weight: TableLike, row_count: int) -> np.ndarray:
    value = 1 if sample_weight is None else sample_weight
    weights = np.asarray(validate_vector(value, "sample_weight", row_count, broadcast=True), np.float64)
    check_values(lambda w: np.isfinite(w) & (w >= 0), weights, "sample_weight", "it must be finite and non-negative.")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row, which leaves no data.")
    return weights


def _merge_duplicates(rows: np.ndarray, indices: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `indices` of the distinct `rows` in sorted order, and their total weights.

    Repeated rows and integer weights then give the same arrays, and so the same inducing inputs and the same fit.
    """
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True, axis=0)
    total_weights = np.bincount(inverse.ravel(), weights)
    return (indices, weights) if len(first) == len(rows) and (weights == 1).all() else (indices[first], total_weights)


class GPRegressor(MultiOutputMixin, RegressorMixin, _AbstractEstimator):
    """GP regression with the model that `gp.select_model` chooses. Data need no scaling.

    Args:
        kernel: A class or an instance, as for `from_data`. By default the Matérn smoothness is chosen.
        num_inducing: If given, data of more than `max_exact` rows get a `SparseGP` with this many inducing inputs,
            and the default kernel is `Matern52`.
        max_exact: The maximum row count for an `ExactGP`.
        max_steps: As for `gp.fit`.
        restarts: As for `gp.fit`.
        random_state: A seed.

    Attributes:
        result_ (FitResult): The fitted model, its posterior, the termination status and the diagnostics.
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        num_inducing: int | None = None,
        max_exact: int = 1500,
        max_steps: int | None = None,
        restarts: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.num_inducing = num_inducing
        self.max_exact = max_exact
        self.max_steps = max_steps
        self.restarts = restarts
        self.random_state = random_state

    def fit(self, X: TableLike, y: TableLike, sample_weight: TableLike = None) -> Self:
        """Select a model and fit it.

        Args:
            X: Inputs, (n, d). A data frame may have date, duration, text and categorical columns.
            y: Targets, (n,), or (n, p) for p targets that share the kernel.
            sample_weight: Frequency weights: a row of weight 2 counts as two rows.

        Returns:
            The estimator.

        Raises:
            ValueError: If the shapes disagree, a value is not finite, or a weight is negative.
        """
        data = self._validate_training_data(X, y, sample_weight, y_numeric=True, multi_output=True)
        if self.num_inducing is None:
            return self._fit(functools.partial(select_model, max_exact=self.max_exact), data)
        if len(data.y) <= self.max_exact:
            return self._fit(ExactGP.from_data, data)
        return self._fit(functools.partial(SparseGP.from_data, num_inducing=self.num_inducing), data)

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        targets = np.asarray(to_numeric_array(y, "y"))
        return targets[:, 0] if targets.shape[1:] == (1,) else targets

    def predict(self, X: TableLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """Predict observations, whose standard deviation and covariance include the noise.

        Args:
            X: Inputs, (t, d).
            return_std: Whether to return the standard deviation as well, with the shape of the mean.
            return_cov: Whether to return the covariance as well: (t, t), or (t, t, p) for p targets.

        Returns:
            The mean, (t,) or (t, p), or a pair of it and the requested array.

        Raises:
            ValueError: If both `return_std` and `return_cov` are true.
        """
        if return_std and return_cov:
            raise ValueError("At most one of return_std and return_cov can be true.")
        X, posterior = self._validate_test_inputs(X), self.result_.posterior
        if return_std:
            prediction = posterior.predict_y(X)
            return np.array(prediction.mean), np.sqrt(np.asarray(prediction.variance))
        mean = np.array(posterior.mean(X))
        return (mean, np.array(posterior.covariance(X, observed=True))) if return_cov else mean


class GPClassifier(ClassifierMixin, _AbstractEstimator):
    """Variational GP classification: probit for two classes, and softmax for more. Data need no scaling.

    Without minibatches, training stops when 8 steps improve the bound by less than 1 nat in total or 4 × 10⁻⁴ nats
    per row, because further steps barely change the predicted labels.

    Args:
        kernel: A class or an instance, as for `from_data`. `Matern52` by default.
        num_inducing: The maximum number of inducing inputs. Smaller data get their row count, rounded down to a
            multiple of 16 so that nearby sizes share compiled programs.
        batch_size: Larger data are fitted in minibatches of this size.
        max_steps: As for `gp.fit`.
        restarts: As for `gp.fit`.
        random_state: A seed.

    Attributes:
        result_ (FitResult): The fitted model, its posterior, the termination status and the diagnostics.
    """

    def __init__(
        self,
        kernel: Any = None,
        *,
        num_inducing: int = 128,
        batch_size: int = 1024,
        max_steps: int | None = None,
        restarts: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.num_inducing = num_inducing
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.restarts = restarts
        self.random_state = random_state

    def fit(self, X: TableLike, y: TableLike, sample_weight: TableLike = None) -> Self:
        """Fit a `VariationalGP` to the labels.

        Args:
            X: Inputs, (n, d). A data frame may have date, duration, text and categorical columns.
            y: Labels of any dtype, (n,).
            sample_weight: Frequency weights: a row of weight 2 counts as two rows.

        Returns:
            The estimator.

        Raises:
            ValueError: If the shapes disagree, a value is not finite, a weight is negative, or the rows of positive
                weight have only one class.
        """
        data = self._validate_training_data(X, y, sample_weight)
        if np.ptp(data.y) == 0:
            raise ValueError(f"y has only one class, {self.classes_[data.y[0]]}, and a classifier needs two.")
        likelihood, row_count = Bernoulli() if len(self.classes_) == 2 else Categorical(len(self.classes_)), len(data.y)
        num_inducing = min(validate_integer(self.num_inducing, "num_inducing"), row_count // 16 * 16 or row_count)
        make_model = functools.partial(VariationalGP.from_data, num_inducing=num_inducing, likelihood=likelihood)
        if self.batch_size is not None and row_count > self.batch_size:
            return self._fit(make_model, data, batch_size=self.batch_size, tolerance=1e-3)
        total_weight = row_count if data.weights is None else data.weights.sum()
        return self._fit(make_model, data, tolerance=max(1 / max(total_weight, row_count), 4e-4), patience=8)

    def _encode_targets(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        return labels

    def predict_proba(self, X: TableLike) -> np.ndarray:
        """Return the probability of each of `classes_` at each row of `X`, (n, classes)."""
        X = self._validate_test_inputs(X)
        probabilities = np.array(self.result_.posterior.predict_y(X).mean)
        return probabilities if probabilities.ndim == 2 else np.column_stack([1 - probabilities, probabilities])

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the most probable class at each row of `X`."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]
