"""The sparse variational GP, for any likelihood and for minibatches."""

from collections.abc import Sequence
from typing import ClassVar, Self, Unpack

import equinox as eqx
import numpy as np

from .._data.chunking import count_chunk_elements
from .._data.dataset import Dataset, RowArguments
from .._data.memmap import AnyDataset
from .._data.validation import TableLike, check_values, to_numeric_array
from .._inference.variational.distribution import WhitenedGaussian
from .._inference.variational.elbo import compute_elbo
from .._initialization.components import (
    DEFAULT_JITTER,
    check_data_compatibility,
    check_noise_is_positive,
    to_tuple,
    validate_likelihood,
)
from .._initialization.from_data import MeanSpec
from .._parameters.parameter import Parameter, get_objective_dtype
from .._posterior.posterior import Posterior
from .._utils.jit import jit_compile
from .._utils.module import copy_fields, replace
from .._utils.precision import float64
from .._utils.typing import Scalar
from ..kernels import AbstractKernel
from ..likelihoods import Likelihood
from ..means import Mean
from .base import call_with_padded_data
from .inducing import AbstractInducingModel
from .layer import VariationalLayer, compute_layer_posterior, split_latent_groups
from .sparse import SparseGP


class VariationalGP(AbstractInducingModel):
    """A whitened sparse variational GP: GPflow's SVGP (Hensman, Fusi and Lawrence, 2013).

    The objective is the evidence lower bound, Σᵢ E[log p(yᵢ | f)] − KL(q ‖ prior).

    Args:
        kernel: The prior covariance that all latent functions share, or a tuple with one for each.
        inducing: The inducing inputs Z, (m, d), which all latent functions share.
        likelihood: Any likelihood; Gaussian noise of variance 1 by default.
        mean: A mean function, or a tuple that matches a tuple of kernels. Zero by default.
        jitter: Added to the diagonal of Kuu, relative to that diagonal. It grows if the factorization fails.

    Raises:
        TypeError: If a component is a class instead of an instance.
        ValueError: If the number of kernels or means is not the likelihood's number of latent functions.
    """

    kernel: AbstractKernel | tuple[AbstractKernel, ...]
    inducing: Parameter
    likelihood: Likelihood
    mean: Mean | tuple[Mean, ...]
    q: WhitenedGaussian
    jitter: float = eqx.field(static=True)
    row_arguments: ClassVar[tuple[str, ...]] = ("noise", "mask", "weights", "offset", "trials")
    supports_minibatches: ClassVar[bool] = True
    default_max_steps: ClassVar[int] = 10_000

    def __init__(
        self,
        kernel: AbstractKernel | Sequence[AbstractKernel],
        inducing: TableLike,
        *,
        likelihood: Likelihood | None = None,
        mean: MeanSpec = None,
        jitter: float = DEFAULT_JITTER,
    ) -> None:
        self.likelihood = validate_likelihood(likelihood)
        layer = VariationalLayer(kernel, inducing, self.likelihood.num_latent, mean=mean, jitter=jitter)
        self.kernel, self.inducing, self.mean, self.q = layer.kernel, layer.inducing, layer.mean, layer.q
        self.jitter, self.feature_names, self.target_names = layer.jitter, layer.feature_names, None

    @property
    def layer(self) -> VariationalLayer:
        """The latent functions, without the likelihood."""
        return copy_fields(VariationalLayer, self)

    @classmethod
    def from_sparse(cls, model: SparseGP, X: TableLike, y: TableLike, **rows: Unpack[RowArguments]) -> Self:
        """Create a model with the parameters of a `SparseGP`, and its posterior on the data as q.

        Args:
            model: The sparse model. For `gp.VFE()`, the new model's objective equals its objective.
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, 1).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The variational model.

        Raises:
            TypeError: If `gradients` is given.
            ValueError: If `y` has several columns.
        """
        new = cls(model.kernel, model.inducing, likelihood=model.likelihood, mean=model.mean, jitter=model.jitter)
        new, _ = replace(new, feature_names=model.feature_names).bind_data(X, y, **rows)
        posterior = model.condition(X, y, **rows)
        assert isinstance(posterior, Posterior)
        (latent,) = posterior.latents
        assert latent.q_covariance_factor is not None
        return replace(new, q=WhitenedGaussian(latent.q_mean, latent.q_covariance_factor))

    def objective(
        self, X: TableLike, y: TableLike, *, num_data: TableLike = None, **rows: Unpack[RowArguments]
    ) -> Scalar:
        """Evaluate the evidence lower bound. Higher is better.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, 1).
            num_data: For a minibatch, the number of rows in the whole data set.
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

        Returns:
            The bound, summed over rows and without priors. With `num_data`, an unbiased estimate for the whole set.

        Raises:
            ValueError: If the shapes disagree, or an unmasked value is not finite or outside the likelihood's support.
        """
        if num_data is None:
            return super().objective(X, y, **rows)
        check_values(lambda n: n > 0, to_numeric_array(num_data, "num_data"), "num_data", "it must be positive.")
        model, data = self.bind_data(X, y, **rows)
        return call_with_padded_data(
            _estimate_objective, model, data, float64(num_data), get_objective_dtype(data.dtype, self)
        )

    def posterior(self) -> Posterior:
        """Compute the posterior that q defines, which needs no data.

        Returns:
            The posterior.
        """
        return compute_layer_posterior(self.layer, self.likelihood)

    def compute_objective(self, data: AnyDataset) -> Scalar:
        return self.estimate_objective(data, None)

    def estimate_objective(self, minibatch: AnyDataset, num_data: Scalar | None) -> Scalar:
        groups = split_latent_groups(self.layer)
        return compute_elbo(groups, self.inducing.value, self.likelihood, minibatch, num_data, self.jitter)

    def compute_posterior(self, data: AnyDataset) -> Posterior:
        return replace(self, feature_names=data.feature_names).posterior()

    def check_data(self, data: Dataset) -> None:
        check_data_compatibility(to_tuple(self.kernel), self.likelihood, data)
        check_noise_is_positive(self.likelihood, data)

    def get_peak_element_count(self, data: AnyDataset) -> int:
        return self.likelihood.num_latent * count_chunk_elements(len(data), self.inducing.shape[0])


@jit_compile
def _estimate_objective(model: VariationalGP, data: AnyDataset, num_data: Scalar, dtype: np.dtype) -> Scalar:
    return model.estimate_objective(data, num_data).astype(dtype)
