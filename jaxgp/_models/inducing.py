"""What the models with inducing inputs share."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float

from .._data.dataset import RowArguments
from .._data.rows import select_row_arguments
from .._data.validation import TableLike, validate_inputs, validate_integer
from .._inference.conditional import PriorFactorization, stack_latents
from .._initialization.components import to_tuple
from .._initialization.from_data import KernelSpec, LikelihoodSpec, MeanSpec, initialize_parameters
from .._parameters.parameter import Parameter
from .._utils.device import check_memory
from .._utils.jit import jit_compile
from .._utils.precision import float64, get_result_dtype
from .._utils.typing import KeyLike
from ..kernels import AbstractKernel, Matern52
from ..likelihoods import Gaussian
from ..means import Zero
from .base import AbstractModel


class AbstractInducingModel(AbstractModel):
    kernel: eqx.AbstractVar[AbstractKernel | tuple[AbstractKernel, ...]]
    inducing: eqx.AbstractVar[Parameter]
    jitter: eqx.AbstractVar[float]
    streams_from_disk: ClassVar[bool] = True

    @classmethod
    def from_data(
        cls,
        X: TableLike,
        y: TableLike,
        *,
        num_inducing: int = 128,
        kernel: KernelSpec = Matern52,
        key: KeyLike = None,
        likelihood: LikelihoodSpec = Gaussian,
        mean: MeanSpec = None,
        priors: bool = True,
        **options: Any,
    ) -> Self:
        """Create a model whose initial values suit the data, in their own units.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, p).
            num_inducing: The number of inducing inputs, which is reduced to n if that is smaller.
            kernel: A class, an instance or an expression of them. Given values are kept, and the others are scaled to
                the data, with a lengthscale for each column.
            key: A PRNG key or a seed for the random choices; 0 by default.
            likelihood: A class, which is scaled to the data, or an instance, which is used as given.
            mean: Used as given. By default it is a trainable constant.
            priors: Whether the values that are scaled to the data get weak priors.
            options: `gp.RowArguments`, such as `noise=` and `mask=`. Other keywords are passed to the constructor.

        Returns:
            A model to pass to `gp.fit`.

        Raises:
            ValueError: If there are no unmasked rows, the shapes disagree, or an unmasked value is not finite.
        """
        num_inducing = validate_integer(num_inducing, "num_inducing")
        rows = {name: options.pop(name) for name in RowArguments.__annotations__ if name in options}
        initial = initialize_parameters(
            X,
            y,
            select_row_arguments(rows, cls.row_arguments, cls.__name__),
            kernel,
            likelihood,
            mean,
            num_inducing,
            key,
            priors,
        )
        constructor: Callable[..., Self] = cls
        model = constructor(
            initial.kernel, initial.inducing, likelihood=initial.likelihood, mean=initial.mean, **options
        )
        return initial.attach_columns(model)

    def nystrom(self, X1: TableLike, X2: TableLike = None) -> Float[Array, "n1 n2 *k"]:
        """Compute the Nyström approximation to the kernel matrix, Q = K(X1, Z) K(Z, Z)⁻¹ K(Z, X2).

        Args:
            X1: Inputs, (n1, d) or (n1,).
            X2: Inputs, (n2, d) or (n2,). `X1` by default.

        Returns:
            Q, with a last axis over the kernels if the model has several.

        Raises:
            MemoryError: If Q exceeds the device's memory.
        """
        A, B = (
            float64(
                validate_inputs(
                    X, name, num_features=self.inducing.shape[1], feature_names=self.feature_names, infer_encoding=False
                )
            )
            for X, name in ((X1, "X1"), (X1 if X2 is None else X2, "X2"))
        )
        check_memory(len(A) * len(B), "This Nyström matrix", "model.bounds(X, y).unexplained gives tr(K − Q).")
        return _compute_nystrom(self, A, B, get_result_dtype(X1, X2))

    def get_inducing_parameter(self) -> Parameter:
        return self.inducing


@jit_compile
def _compute_nystrom(model: AbstractInducingModel, A: Array, B: Array, dtype: np.dtype) -> Array:
    Z = model.inducing.value
    priors = [PriorFactorization.from_inducing(kernel, Zero(), Z, model.jitter) for kernel in to_tuple(model.kernel)]
    return stack_latents([(prior.whiten(A)[0].T @ prior.whiten(B)[0])[None] for prior in priors]).astype(dtype)
