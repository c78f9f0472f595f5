"""A posterior that is averaged over draws of the hyperparameters."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.memmap import AnyDataset
from .._parameters.parameter import Parameter
from .._transforms.members import get_member_shapes, map_members, take_member
from .._utils.module import replace
from .._utils.typing import Inputs, LatentValues
from ..likelihoods import AbstractGaussian
from .base import AbstractPosterior
from .pathwise import SampledFunctions, stack_samples
from .stacked import AbstractStackedPosterior


class AveragedPosterior(AbstractStackedPosterior):
    """An equal mixture of posteriors, one for each draw of the hyperparameters.

    Predictions are Gaussian, with the mixture's mean and covariance. Each of `sample_functions` comes from one random
    member. `update` conditions every member on the new rows, and does not reweight them.
    """

    @classmethod
    def from_members(cls, members: AbstractPosterior) -> Self:
        """Return the mixture of stacked posteriors. Its likelihood has their mean noise variance."""
        likelihood = members.likelihood
        assert isinstance(likelihood, AbstractGaussian)
        likelihood = replace(take_member(likelihood, 0), variance=Parameter(likelihood.variance.value.mean(0)))
        return cls(likelihood, members, feature_names=members.feature_names, target_names=members.target_names)

    @property
    def num_targets(self) -> int | None:
        return get_member_shapes(self.members).num_targets

    def compute_covariance(self, X: Inputs) -> Float[Array, "n n *k"]:
        mean = self.compute_mean(X)

        def compute_second_moment(index: Array) -> Array:
            member = take_member(self.members, index)
            deviation = member.compute_mean(X) - mean
            return member.compute_covariance(X) + deviation[:, None] * deviation

        # A running sum needs the memory of one member.
        zeros, indices = jnp.zeros((len(X), *mean.shape), jnp.float64), jnp.arange(self.num_members, dtype=jnp.int32)
        total, _ = jax.lax.scan(lambda total, index: (total + compute_second_moment(index), None), zeros, indices)
        return total / self.num_members

    def compute_sampled_functions(self, key: Array, sample_count: int, fourier_feature_count: int) -> SampledFunctions:
        def sample_function(key: Array) -> SampledFunctions:
            member_key, function_key = jax.random.split(key)
            member = take_member(self.members, jax.random.randint(member_key, (), 0, self.num_members, jnp.int32))
            return member.compute_sampled_functions(function_key, 1, fourier_feature_count)

        return stack_samples(map_members(sample_function, jax.random.split(key, sample_count)))

    def _combine_marginals(self, means: Array, variances: Array) -> tuple[LatentValues, LatentValues]:
        mean = means.mean(0)
        return mean, (variances + (means - mean) ** 2).mean(0)

    def _select_data(self, data: AnyDataset, index: Array | int) -> AnyDataset:
        return data

    def __repr__(self) -> str:
        return f"AveragedPosterior({self.num_members} hyperparameter samples, {self.num_features} columns)"
