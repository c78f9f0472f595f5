"""The kernel interface, and the base class for kernels defined on one pair of inputs."""

import abc
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._data.sharding import replicate_array
from .._data.validation import (
    FeatureNames,
    Label,
    NumericArray,
    TableLike,
    check_values,
    get_feature_names,
    validate_inputs,
)
from .._parameters.parameter import Parameter
from .._utils.device import check_memory
from .._utils.jit import jit_compile
from .._utils.module import Module
from .._utils.precision import float64, get_result_dtype
from .._utils.typing import CrossCovariance, InducingInputs, Inputs, RowValues
from ._metaclass import KernelMetaclass
from ._spectral import SpectralSample

if TYPE_CHECKING:  # `_combination` imports this module, so the operators import it when they are called.
    from ._combination import OnColumns, Product, Sum


class AbstractKernel(Module, metaclass=KernelMetaclass):
    """The base class of kernels that compute whole matrices. To define a kernel on one pair, subclass `Kernel`."""

    _per_column_ndim: ClassVar[int | None] = 1  # The rank of the parameters whose last axis is over the columns.
    _input_unit_fields: ClassVar[tuple[str, ...]] = ()  # The parameters that have the units of the inputs.

    @abc.abstractmethod
    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        """Compute k(A, B), without white noise, for validated float64 inputs. Only `B` may be sharded."""

    @abc.abstractmethod
    def variances(self, X: Inputs) -> RowValues:
        """Compute k(x, x), including white noise, for each row of the validated float64 inputs `X`."""

    def gram(self, X: Inputs) -> Float[Array, "n n"]:
        """Compute the Gram matrix k(X, X), including white noise.

        Args:
            X: Validated float64 inputs.

        Returns:
            The (n, n) covariance matrix.
        """
        return jnp.where(jnp.eye(len(X), dtype=bool), self.variances(X)[None, :], self.cross(X, X))

    def sample_spectrum(self, key: PRNGKeyArray, num_samples: int, num_features: int) -> SpectralSample:
        """Sample the spectral density, for random Fourier features (Rahimi and Recht, 2007).

        Args:
            key: A PRNG key.
            num_samples: The number of frequencies.
            num_features: The number of input columns.

        Returns:
            Frequencies and weights such that k(x, x') = E[weight · cos(frequency · (x − x'))].

        Raises:
            NotImplementedError: If the kernel does not define a spectral density.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no spectrum, which sample_functions requires. "
            "Use posterior.sample(key, X, n), which supports every kernel."
        )

    def get_index_columns(self, num_features: int) -> Mapping[int, int | None]:
        """Map each of the `num_features` input columns that holds a categorical index to its number of levels.

        The number is None if any integer is a valid index.
        """
        return {}

    def _select_labels(self, labels: Sequence[Label] | None) -> Sequence[Label] | None:
        """Return the labels of the columns that this kernel's fields act on, given those of its inputs."""
        return labels

    @classmethod
    def scaled_to(cls, center: Float[Array, " d"], std: Float[Array, " d"], variance: Float[Array, ""]) -> Self:
        """Construct a kernel whose initial parameters match the statistics of the data.

        Args:
            center: The mean of each input column.
            std: The standard deviation of each input column.
            variance: The variance of the latent function.

        Returns:
            A kernel with `variance` and, if the constructor accepts it, `lengthscale = std · √d`.

        Raises:
            TypeError: If the constructor has no `variance` parameter, or requires any other than `lengthscale`.
        """
        initial_values = {"lengthscale": std * math.sqrt(len(std)), "variance": variance}
        parameters = inspect.signature(cls).parameters
        required_names = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        if "variance" not in parameters or not required_names <= set(initial_values):
            raise TypeError(
                f"{cls.__name__} cannot be scaled to the data: its constructor must accept variance and require at "
                f"most lengthscale and variance, but takes {list(parameters)}. Pass an instance instead of the class."
            )
        return cls(**{name: value for name, value in initial_values.items() if name in parameters})

    def get_initial_values(
        self, center: Float[Array, " d"], std: Float[Array, " d"], variance: Float[Array, ""]
    ) -> dict[str, Any]:
        """Return values by field name, for those parameters that were left at their defaults. See `scaled_to`."""
        if self.scaled_to.__func__ is not AbstractKernel.scaled_to.__func__:  # type: ignore[attr-defined]
            return vars(self.scaled_to(center, std, variance))
        # A user's kernel may support only a scalar.
        return {"lengthscale": jnp.exp(jnp.log(std).mean()) * math.sqrt(len(std)), "variance": variance}

    def __call__(self, X1: TableLike, X2: TableLike = None) -> Float[Array, "n1 n2"]:
        """Compute the Gram matrix of `X1`, or its cross-covariance with `X2`.

        Args:
            X1: Inputs of shape (n1, d), or (n1,) for one column.
            X2: Inputs of shape (n2, d). If both are data frames, their columns are matched by label.

        Returns:
            k(X1, X1) including white noise if `X2` is None, and otherwise k(X1, X2) without white noise.

        Raises:
            ValueError: If the columns do not match, an input is not finite, or a categorical index is invalid.
            MemoryError: If the matrix does not fit in memory.
        """
        feature_names = get_feature_names(X1) or get_feature_names(X2)
        A, B = validate_inputs(X1, "X1", feature_names=feature_names), None
        if X2 is not None:
            B = float64(validate_inputs(X2, "X2", num_features=A.shape[1], feature_names=feature_names))
        kernel = self._bind_columns(feature_names)
        element_count = len(A) * len(A if B is None else B)
        check_memory(2 * element_count, "This kernel matrix", "kernel.diag(X) computes only the diagonal.")
        kernel.check_indices(A, "X1")
        kernel.check_indices(B, "X2")
        return _compute_matrix(kernel, float64(A), B, get_result_dtype(X1, X2))

    def diag(self, X: TableLike) -> RowValues:
        """Compute the diagonal of the Gram matrix in O(n) time.

        Args:
            X: Inputs of shape (n, d), or (n,) for one column.

        Returns:
            k(x, x) for each row, including white noise.

        Raises:
            ValueError: If an input is not finite or a categorical index is invalid.
        """
        inputs, kernel = validate_inputs(X), self._bind_columns(get_feature_names(X))
        kernel.check_indices(inputs)
        return _compute_diagonal(kernel, float64(inputs), get_result_dtype(X))

    def _bind_columns(self, feature_names: FeatureNames) -> "AbstractKernel":
        from ._columns import bind_columns

        return bind_columns(self, feature_names)

    def check_indices(self, X: NumericArray | None, name: str = "X", mask: NumericArray | None = None) -> None:
        """Check the columns of `X` that hold categorical indices.

        Args:
            X: The inputs. None and traced arrays are not checked.
            name: The name of `X` in the error message.
            mask: False for rows that are not checked.

        Raises:
            ValueError: If an index is not an integer, or is outside 0 to the number of levels minus 1.
        """
        index_columns = {} if X is None else self.get_index_columns(X.shape[1])
        for column, num_levels in index_columns.items():
            predicate = functools.partial(_is_valid_index, column=column, num_levels=num_levels)
            expected = "an integer code" if num_levels is None else f"an index from 0 to {num_levels - 1}"
            check_values(predicate, X, name, f"that column is {expected}.", mask=mask)

    def on(self, *columns: Any) -> "OnColumns":
        """Restrict the kernel to some input columns, as in `kernel.on(0, 2)` or `kernel.on("temperature")`.

        Args:
            *columns: Column indices or the string labels of a data frame's columns, or one sequence of them.
                Negative indices count from the last column.

        Returns:
            The kernel k(x[columns], x'[columns]).

        Raises:
            TypeError: If `columns` is empty or contains a value that is neither an integer nor a string.
        """
        from ._combination import OnColumns

        entries = [entry for group in columns for entry in np.asarray(group, object).flat]
        return OnColumns(self, [entry.item() if isinstance(entry, np.generic) else entry for entry in entries])

    def __add__(self, other: Any) -> "Sum":
        from ._combination import Sum

        return Sum(self, other)

    def __radd__(self, other: Any) -> "AbstractKernel":
        from ._combination import Sum

        return self if isinstance(other, int) and other == 0 else Sum(other, self)  # The built-in `sum` starts at 0.

    def __mul__(self, other: Any) -> "Product":
        from ._combination import Product

        return Product(self, other)

    def __rmul__(self, other: Any) -> "Product":
        from ._combination import Product

        return Product(other, self)


def _is_valid_index(X: np.ndarray, column: int, num_levels: int | None) -> np.ndarray:
    is_valid = X[:, column] % 1 == 0 if num_levels is None else np.isin(X[:, column], np.arange(num_levels))
    return is_valid[:, None] | (np.arange(X.shape[1]) != column)


@jit_compile
def _compute_matrix(kernel: AbstractKernel, A: Array, B: Array | None, dtype: np.dtype) -> Array:
    # Only the second argument of `cross` may be sharded.
    if B is None:
        return kernel.gram(replicate_array(A)).astype(dtype)
    return (kernel.cross(A, B) if replicate_array(A) is A else kernel.cross(replicate_array(B), A).T).astype(dtype)


@jit_compile
def _compute_diagonal(kernel: AbstractKernel, X: Array, dtype: np.dtype) -> Array:
    return kernel.variances(X).astype(dtype)


class Kernel(AbstractKernel):
    """The base class for custom kernels. A subclass that defines `evaluate` works in every model."""

    @abc.abstractmethod
    def evaluate(self, x1: Float[Array, " d"], x2: Float[Array, " d"]) -> Float[Array, ""]:
        """Compute the covariance of one pair of inputs.

        Args:
            x1: The first input, of shape (d,).
            x2: The second input, of shape (d,).

        Returns:
            The scalar k(x1, x2).
        """

    def cross(self, A: InducingInputs, B: Inputs) -> CrossCovariance:
        # Each pair has intermediates of size d, so batches of m / d rows use no more memory than the result.
        compute_row = jax.checkpoint(lambda a: jax.vmap(lambda b: self._evaluate_scalar(a, b))(B), prevent_cse=False)
        if not len(B):
            return jax.vmap(compute_row)(A)
        return jax.lax.map(compute_row, A, batch_size=max(len(A) // A.shape[1], 1))

    def variances(self, X: Inputs) -> RowValues:
        return jax.vmap(self._evaluate_scalar)(X, X)

    def _evaluate_scalar(self, x1: Array, x2: Array) -> Array:
        value = float64(self.evaluate(x1, x2))
        if value.size != 1:
            raise ValueError(f"{type(self).__name__}.evaluate must return a scalar, got shape {value.shape}.")
        return value.reshape(())


def broadcast_to_columns(parameter: Parameter, name: str, num_features: int) -> Float[Array, "*components d"]:
    """Return the value of `parameter` with a last axis of length `num_features`. Only a scalar is broadcast."""
    if parameter.shape and parameter.shape[-1] != num_features:
        raise ValueError(
            f"The kernel has {parameter.shape[-1]} values of {name}, but its inputs have {num_features} columns. "
            "Pass a scalar or one value for each column."
        )
    return jnp.broadcast_to(parameter.value, (*parameter.shape[:-1], num_features))


def validate_kernel(kernel: Any) -> AbstractKernel:
    """Return `kernel`, or raise a TypeError if it is not a kernel instance."""
    if isinstance(kernel, type) or not hasattr(kernel, "cross"):
        raise TypeError(f"kernel must be an instance such as gp.kernels.RBF(), not {kernel!r}.")
    return kernel
