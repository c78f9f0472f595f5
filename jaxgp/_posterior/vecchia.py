"""The posterior of a Vecchia GP."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _linalg as linalg
from .._data.dataset import Dataset, compute_masked_mean_std
from .._data.memmap import AnyDataset
from .._data.padding import count_combined_rows, get_bucket_size, pad_rows
from .._data.sharding import replicate_dataset, shard_map_rows
from .._data.validation import NumericArray
from .._inference.exact import fill_optional_columns
from .._inference.functionals import AbstractFunctional
from .._inference.observations import fold_weights, to_latent_targets
from .._inference.vecchia.conditionals import MIN_RELATIVE_NOISE, Conditionals, ConditionedRows, VecchiaPrior
from .._inference.vecchia.covariance import compute_error_covariance
from .._inference.vecchia.embedding import embed_inputs
from .._inference.vecchia.objective import compute_distribution
from .._inference.vecchia.rows import select_rows
from .._inference.vecchia.search import find_nearest
from .._utils.module import replace
from .._utils.typing import Flag, InducingInputs, Inputs, RowValues, Scalar, Square
from ..kernels import AbstractKernel
from ..likelihoods import AbstractGaussian
from .base import AbstractPosterior, get_num_features
from .diagnostics import get_noise_scale, is_signal_negligible

_MIN_HARMFUL_JITTER = 1e-4
"""Relative to the variance of y."""


class VecchiaPosterior(AbstractPosterior):
    """A `VecchiaGP` conditioned on its data. It holds the training rows, and so does a file that it is saved to.

    A test input is conditioned on its nearest training rows N. With b, ã and λ as in `VecchiaGP`, its mean is
    mean(x) + bᵀ r_N + ãᵀ E[v], and its latent variance is λ − σ² + ãᵀ Cov[v] ã. Derivatives hold N fixed.

    `covariance` is that of the errors of those predictions, so its diagonal equals their variances. Its time grows
    with the square of the number of distinct neighbors. `update` conditions on all rows again.
    """

    likelihood: AbstractGaussian
    prior: VecchiaPrior
    data: Dataset
    q_mean: Float[Array, " m"]
    q_covariance_factor: Square
    num_neighbors: int = eqx.field(static=True)
    num_prediction_neighbors: int = eqx.field(static=True)

    @classmethod
    def from_prior(
        cls,
        likelihood: AbstractGaussian,
        prior: VecchiaPrior,
        data: Dataset,
        num_neighbors: int,
        num_prediction_neighbors: int,
    ) -> tuple[Self, Scalar]:
        """Return the posterior and the objective. Without inducing inputs, only the objective needs a pass."""
        rows, training_rows = select_rows(prior.kernel, data, num_neighbors)
        q = compute_distribution(rows, prior, training_rows)
        counts = num_neighbors, num_prediction_neighbors
        posterior = cls(
            likelihood, prior, training_rows, q.mean, q.covariance_factor, *counts, feature_names=data.feature_names
        )
        return posterior, q.objective

    @property
    def num_features(self) -> int:
        return get_num_features(self.conditioning_inputs)

    @property
    def elements_per_row(self) -> int:
        return self.prior.count_row_elements(self.num_prediction_neighbors)

    @property
    def inducing_inputs(self) -> InducingInputs | None:
        return self.prior.inducing_inputs if self.q_mean.shape[-1] else None

    @property
    def conditioning_inputs(self) -> Float[Array, "*batch m d"]:
        return self.data.X

    @property
    def jitter(self) -> Float[Array, "*batch"]:
        return self.prior.jitter

    def check_inputs(self, X: NumericArray, mask: Array | None = None) -> None:
        self.prior.kernel.check_indices(X, mask=mask)

    @property
    def kernel(self) -> AbstractKernel:
        return self.prior.kernel

    @property
    def row_arguments(self) -> tuple[str, ...]:
        return "noise", "mask", "weights", "offset"

    def compute_marginals(self, X: Inputs) -> tuple[RowValues, RowValues]:
        return self.compute_functional_marginals(X, None)

    def compute_functional_marginals(
        self, X: Inputs, functional: AbstractFunctional | None
    ) -> tuple[RowValues, RowValues]:
        def compute_moments(conditionals: Conditionals) -> tuple[Array, Array]:
            A, residual, variance, *_ = conditionals
            return self.q_mean @ A - residual, variance + self._compute_q_variance(A)

        return self.prior.map_conditionals(compute_moments, self._attach_neighbors(X), self.data, functional)

    def compute_covariance(self, X: Inputs) -> Float[Array, "n n"]:
        rows = self._attach_neighbors(X)
        columns = self.prior.map_conditionals(lambda c: jnp.hstack([c.whitened.T, c.coefficients]), rows, self.data)
        whitened, coefficients = jnp.split(columns, [len(self.q_mean)], 1)
        # The inducing values contribute ÃᵀÃ to the prior covariance of the errors, and Ãᵀ Cov[v] Ã to the posterior's.
        factor = whitened @ self.q_covariance_factor.T
        covariance = compute_error_covariance(self.prior, rows, coefficients, self.data)
        covariance += factor @ factor.T - whitened @ whitened.T
        return jnp.where(jnp.eye(len(X), dtype=bool) & (covariance < 0), 0, covariance)

    def compute_prior_variance(self, X: Inputs) -> RowValues:
        return self.prior.kernel.variances(X)

    def reserve_rows(self, data: AnyDataset) -> Self:
        assert isinstance(data, Dataset)
        row_count = count_combined_rows(self.data, data)
        required = len(self.data) + len(data) if row_count is None else get_bucket_size(row_count)
        return replace(self, data=pad_rows(self.data, max(required, len(self.data))))

    def compute_update(self, data: AnyDataset) -> Self:
        assert isinstance(data, Dataset)
        data, _ = fold_weights(self.prior.noise_variance, to_latent_targets(self.likelihood, data))
        parts = (jax.tree.leaves(fill_optional_columns(part)) for part in (self.data, replicate_dataset(data)))
        X, y, noise, mask = map(jnp.concatenate, zip(*parts, strict=True))
        # Unmasked rows move to the front and keep their order, which determines their predecessors.
        combined = Dataset(X, y, noise, mask, self.feature_names).take(jnp.argsort(~mask)[: len(self.data)])
        counts = self.num_neighbors, self.num_prediction_neighbors
        return self.from_prior(self.likelihood, self.prior, combined, *counts)[0]

    def compute_leave_one_out(self, data: AnyDataset) -> tuple[RowValues, RowValues]:
        """Return the mean and variance of each y in the training `data`, given its nearest other rows."""
        assert isinstance(data, Dataset)
        indices = jnp.arange(len(data), dtype=jnp.int32)
        return _compute_leave_one_out(Dataset(data.X, indices, mask=data.mask, sharding=data.sharding), self)

    def is_jitter_dominant(self, data: AnyDataset) -> Flag:
        # A fit to noiseless targets reaches the minimum noise as well, but there it is negligible.
        minimum_noise = MIN_RELATIVE_NOISE * self.prior.kernel.variances(self.data.X).max()
        target_variance = compute_masked_mean_std(self.data.y, self.data.row_mask)[1] ** 2
        threshold = jnp.maximum(get_noise_scale(self.likelihood, self.data), _MIN_HARMFUL_JITTER * target_variance)
        return minimum_noise > threshold

    def compute_diagnostics(self, data: AnyDataset) -> dict[str, Flag]:
        # The prior bounds the signal, and needs no pass over the rows.
        signal = jnp.sqrt(self.prior.kernel.variances(self.data.X).max()).reshape(1, 1)
        noise_scale = get_noise_scale(self.likelihood, self.data)
        return {"signal_collapsed": is_signal_negligible(self.data.X[:1], signal, noise_scale)}

    def _attach_neighbors(self, X: Inputs, extra_count: int = 0) -> ConditionedRows:
        points, queries = (embed_inputs(self.prior.kernel, inputs, self.data) for inputs in (self.data.X, X))
        count = min(self.num_prediction_neighbors + extra_count, len(self.data))
        return ConditionedRows(X, neighbors=find_nearest(points, self.data.row_mask, queries, count))

    def _compute_q_variance(self, A: Float[Array, "m n"]) -> RowValues:
        return linalg.compute_squared_norms(self.q_covariance_factor, A)

    def _remove_from_q(self, conditionals: Conditionals) -> tuple[RowValues, RowValues]:
        """Return the error and variance of each row after a rank-one downdate of q(v), as if it were last in order."""
        A, residual, variance, *_ = conditionals
        # q(v) saw the row with other neighbors, so the result is limited to the variance under the prior of v.
        retained = jnp.maximum(1 - self._compute_q_variance(A) / variance, variance / (variance + (A**2).sum(0)))
        return (residual - self.q_mean @ A) / retained, variance / retained

    def __repr__(self) -> str:
        sizes = f"{self.q_mean.shape[-1]} inducing inputs, {self.num_prediction_neighbors} neighbors"
        return f"VecchiaPosterior({sizes}, {self.data.X.shape[-1]} columns)"


@shard_map_rows(has_row_outputs=True)
def _compute_leave_one_out(queries: Dataset, posterior: VecchiaPosterior) -> tuple[RowValues, RowValues]:
    """`queries.y` holds the indices of the training rows to predict."""
    own = posterior.data.take(queries.y)
    nearest = posterior._attach_neighbors(own.X, extra_count=1).neighbors
    # Among duplicated inputs, the row itself can have any rank.
    follows_self = jnp.cumsum(nearest == queries.y[:, None], 1)[:, :-1] > 0
    rows = ConditionedRows(own.X, own.y, own.noise, neighbors=jnp.where(follows_self, nearest[:, 1:], nearest[:, :-1]))
    error, variance = posterior.prior.map_conditionals(posterior._remove_from_q, rows, posterior.data)
    return own.y - error, variance
