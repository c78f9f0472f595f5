"""Sums and products of kernels, and column selection."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._data.validation import Label
from .._utils.random import sample_normal
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._base import AbstractKernel, validate_kernel
from ._constant import Constant
from ._metaclass import KernelMetaclass
from ._spectral import SpectralSample, sample_mixture


class _AbstractCombination(AbstractKernel):
    parts: tuple[AbstractKernel, ...]

    def __init__(self, *parts: Any) -> None:
        parts = tuple(part() if isinstance(part, KernelMetaclass) else part for part in parts)
        kernels = [validate_kernel(part) if callable(part) else Constant(part) for part in parts]
        nested_parts = (kernel.parts if isinstance(kernel, type(self)) else (kernel,) for kernel in kernels)
        self.parts = sum(nested_parts, ())

    @abc.abstractmethod
    def _combine(self, left: Array, right: Array) -> Array: ...

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        return functools.reduce(self._combine, (part.cross(A, B) for part in self.parts))

    def variances(self, X: Inputs) -> RowValues:
        return functools.reduce(self._combine, (part.variances(X) for part in self.parts))

    def get_index_columns(self, num_features: int) -> Mapping[int, int | None]:
        entries = [entry for part in self.parts for entry in part.get_index_columns(num_features).items()]
        return dict(sorted(entries, key=lambda entry: -(entry[1] or math.inf)))  # The fewest levels come last.

    def _sample_part_spectra(
        self, key: PRNGKeyArray, num_samples: int, num_features: int
    ) -> tuple[Float[Array, "parts num_samples d"], Float[Array, "parts num_samples"]]:
        keys = jax.random.split(key, len(self.parts))
        samples = [
            part.sample_spectrum(key, num_samples, num_features) for part, key in zip(self.parts, keys, strict=True)
        ]
        frequencies, weights = zip(*samples, strict=True)
        return jnp.stack(frequencies), jnp.stack(weights)


class Sum(_AbstractCombination, init=False):
    """k = k₁ + k₂ + …, as constructed by `+`.

    Args:
        *parts: The terms, which are stored in `.parts`. Numbers become `Constant`, and nested sums are flattened.
    """

    def _combine(self, left: Array, right: Array) -> Array:
        return left + right

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        key, component_key = jax.random.split(key)
        return sample_mixture(component_key, *self._sample_part_spectra(key, num_samples, num_features))


class Product(_AbstractCombination, init=False):
    """k = k₁ · k₂ · …, as constructed by `*`.

    Args:
        *parts: The factors, which are stored in `.parts`. Numbers become `Constant`, and nested products are flattened.
    """

    def _combine(self, left: Array, right: Array) -> Array:
        return left * right

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        key, sign_key = jax.random.split(key)
        frequency, weight = self._sample_part_spectra(key, num_samples, num_features)
        # cos a · cos b is the average of cos(a + b) and cos(a − b).
        signs = jnp.sign(sample_normal(sign_key, (*weight.shape, 1)))
        return SpectralSample((signs * frequency).sum(0), weight.prod(0))


class OnColumns(AbstractKernel):
    """k(x, x') = kernel(x[columns], x'[columns]), as constructed by `kernel.on(...)`.

    Args:
        kernel: The kernel on the selected columns.
        columns: Column indices or string labels. Negative indices count from the last column.

    Raises:
        TypeError: If `columns` is empty or contains a value that is neither an integer nor a string.
    """

    kernel: AbstractKernel
    columns: tuple[Any, ...] = eqx.field(static=True)
    """Indices, and the labels that have not been resolved to indices yet."""
    labels: tuple[int | str, ...] | None = eqx.field(static=True, default=None)
    """The original `columns` if any was a label, so that they can be resolved for another data frame."""

    def __init__(self, kernel: AbstractKernel, columns: Sequence[Any]) -> None:
        if not columns or any(type(column) not in (int, str) for column in columns):
            raise TypeError(f"columns must be one or more integer indices or string labels, got {columns!r}.")
        self.kernel = validate_kernel(kernel)
        self.columns = tuple(columns)
        self.labels = None if self.is_bound else self.columns

    @property
    def is_bound(self) -> bool:
        """Whether all `columns` are indices."""
        return not any(isinstance(column, str) for column in self.columns)

    def get_indices(self, num_features: int) -> list[int]:
        """Return the selected indices among `num_features` columns, or raise a ValueError if one does not exist."""
        if not self.is_bound:
            raise ValueError(
                f"The kernel selects columns {self.columns} by label, but its inputs have no column labels. "
                "Pass a data frame, or select the columns by index."
            )
        if not all(-num_features <= column < num_features for column in self.columns):
            raise ValueError(f"The kernel selects columns {self.columns}, but X has {num_features} columns.")
        return [column % num_features for column in self.columns]

    def _select_labels(self, labels: Sequence[Label] | None) -> Sequence[Label] | None:
        if labels is None or not self.is_bound:
            return self.labels or self.columns
        return [labels[index] for index in self.get_indices(len(labels))]

    def _select_columns(self, X: Array) -> Array:
        return jnp.stack([X[:, column] for column in self.get_indices(X.shape[1])], 1)

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        return self.kernel.cross(self._select_columns(A), self._select_columns(B))

    def variances(self, X: Inputs) -> RowValues:
        return self.kernel.variances(self._select_columns(X))

    def get_index_columns(self, num_features: int) -> Mapping[int, int | None]:
        if not self.is_bound:
            return {}
        indices = self.get_indices(num_features)
        return {
            indices[column]: num_levels for column, num_levels in self.kernel.get_index_columns(len(indices)).items()
        }

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        frequency, weight = self.kernel.sample_spectrum(key, num_samples, len(self.columns))
        indices = np.array(self.get_indices(num_features))
        return SpectralSample(jnp.zeros((num_samples, num_features), jnp.float64).at[:, indices].add(frequency), weight)
