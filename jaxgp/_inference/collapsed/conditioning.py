"""Conditioning, online updates and leave-one-out predictions for collapsed approximations."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from ... import _linalg as linalg
from ..._data.chunking import count_chunk_elements, reduce_chunks
from ..._data.dataset import Dataset
from ..._data.memmap import AnyDataset
from ..._data.sharding import shard_map_rows
from ..._transforms.chunked_vmap import with_chunked_vmap
from ..._utils.device import get_chunk_size
from ..._utils.typing import RowValues, Scalar
from ..conditional import LatentPosterior, PriorFactorization
from ..update_state import AbstractUpdateState
from .approximations import Approximation
from .statistics import SufficientStatistics, accumulate_statistics, compute_optimal_distribution, make_kernel_terms_fn


class CollapsedUpdateState(AbstractUpdateState):
    """The sufficient statistics, which are O(m²) however many rows they summarize."""

    approximation: Approximation
    statistics: SufficientStatistics
    chunk_size: int | None = eqx.field(static=True)
    has_inducing_inputs: ClassVar[bool] = True

    def update(
        self, prior: PriorFactorization, noise_variance: Scalar, data: AnyDataset
    ) -> tuple["CollapsedUpdateState", LatentPosterior]:
        return condition(prior, noise_variance, data, self.approximation, self.chunk_size, self.statistics)

    @shard_map_rows(has_row_outputs=True)
    def compute_leave_one_out(
        self, latent: LatentPosterior, noise_variance: Scalar, data: AnyDataset
    ) -> tuple[RowValues, RowValues]:
        """Remove each row from q(v) by a rank-one downdate."""
        prior = latent.prior
        assert latent.q_covariance_factor is not None
        q_mean, q_covariance_factor = latent.q_mean[0], latent.q_covariance_factor[0]

        def process_chunk(chunk: Dataset) -> tuple[None, tuple[RowValues, RowValues]]:
            A, conditional_variance = prior.whiten(chunk.X)
            conditional_variance = linalg.clip_negative(conditional_variance)
            noise = chunk.get_noise_variances(noise_variance)
            q_variance = linalg.compute_squared_norms(q_covariance_factor, A)
            weights = 1 if chunk.weights is None else chunk.weights
            leverage = weights * q_variance / self.approximation.terms(noise, conditional_variance)[0]
            error = chunk.y - prior.mean.values(chunk.X) - q_mean @ A
            variance = (
                q_variance / (1 - leverage)
                + latent.includes_conditional_variance * conditional_variance
                + noise / weights
            )
            return None, (chunk.y - error / (1 - leverage), variance)

        return reduce_chunks(process_chunk, data, self.chunk_size or get_chunk_size(len(q_mean)))[1]

    def compute_jitter_variance(self, prior: PriorFactorization) -> Scalar:
        # The jitter is independent noise in the m inducing values. Averaging reduces it by at most a factor of m.
        return prior.diagonal_offset.max() / len(prior.diagonal_offset)

    def compute_effective_noise(self, noise_variance: Scalar) -> Scalar:
        conditional_variance = self.statistics.conditional_variance_sum / jnp.maximum(self.statistics.row_count, 1)
        return self.approximation.terms(noise_variance[None], conditional_variance[None])[0][0]

    @property
    def clipped_variance_count(self) -> Scalar:
        return self.statistics.clipped_variance_count


def condition(
    prior: PriorFactorization,
    noise_variance: Scalar,
    data: AnyDataset,
    approximation: Approximation,
    chunk_size: int | None,
    previous: SufficientStatistics | None = None,
) -> tuple[CollapsedUpdateState, LatentPosterior]:
    """Condition on `data`, and on the rows that `previous` summarizes."""
    num_inducing = len(prior.conditioning_inputs)

    def compute_posterior() -> tuple[CollapsedUpdateState, LatentPosterior]:
        statistics = _compute_statistics(
            prior, noise_variance, data, approximation, chunk_size or get_chunk_size(num_inducing)
        )
        statistics = statistics if previous is None else jax.tree.map(jnp.add, statistics, previous)
        q = compute_optimal_distribution(statistics)
        latent = LatentPosterior(prior, q.mean[None], q.covariance_factor[None], approximation.predicts_unexplained)
        return CollapsedUpdateState(approximation, statistics, chunk_size), latent

    return with_chunked_vmap(compute_posterior, count_chunk_elements(len(data), num_inducing, chunk_size))


@shard_map_rows()
def _compute_statistics(
    prior: PriorFactorization, noise_variance: Scalar, data: AnyDataset, approximation: Approximation, chunk_size: int
) -> SufficientStatistics:
    terms_fn = make_kernel_terms_fn(prior.kernel, prior.mean, prior.conditioning_inputs, noise_variance)
    return accumulate_statistics(terms_fn, prior.inverse_cholesky, approximation, data, chunk_size)
