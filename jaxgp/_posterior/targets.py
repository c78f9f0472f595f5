"""The posterior of several targets, which are independent given the hyperparameters."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.memmap import AnyDataset
from .._transforms.members import map_members, take_member
from .._utils.typing import Inputs, LatentValues, RowValues, Scalar
from ..kernels import AbstractKernel, Product
from ..means import Mean
from .base import AbstractPosterior
from .pathwise import SampledFunctions, stack_targets
from .stacked import AbstractStackedPosterior


class TargetMean(Mean):
    """One target's column of `mean`."""

    mean: Mean
    index: Scalar
    """A float, because `jax.grad` takes no integer leaves."""

    def values(self, X: Inputs) -> RowValues:
        values = self.mean.values(X)
        return values if values.ndim == 1 else values[:, self.index.astype(jnp.int32)]


class MultiTargetPosterior(AbstractStackedPosterior):
    """The posterior for y of shape (n, p). Its results have a last axis over the p targets."""

    def get_target(self, index: int) -> AbstractPosterior:
        """Return the posterior of one target.

        Args:
            index: The target's column in y.

        Returns:
            The posterior that a model of that column alone would have, at the same hyperparameters.
        """
        return take_member(self.members, range(self.num_members)[index])

    @property
    def num_targets(self) -> int:
        return self.num_members

    @property
    def kernel(self) -> AbstractKernel:
        scaled = super().kernel
        assert isinstance(scaled, Product)
        return scaled.parts[1] if len(scaled.parts) == 2 else Product(*scaled.parts[1:])

    def compute_covariance(self, X: Inputs) -> Float[Array, "n n p"]:
        return jnp.moveaxis(map_members(lambda member: member.compute_covariance(X), self.members), 0, -1)

    def compute_sampled_functions(self, key: Array, sample_count: int, fourier_feature_count: int) -> SampledFunctions:
        def sample_member(member: AbstractPosterior, key: Array) -> SampledFunctions:
            return member.compute_sampled_functions(key, sample_count, fourier_feature_count)

        return stack_targets(map_members(sample_member, self.members, jax.random.split(key, self.num_members)))

    def _combine_marginals(self, means: Array, variances: Array) -> tuple[LatentValues, LatentValues]:
        return means.T, variances.T

    def _select_data(self, data: AnyDataset, index: Array | int) -> AnyDataset:
        return data.select_target(index)

    def __repr__(self) -> str:
        return f"MultiTargetPosterior({self.num_targets} targets, {self.num_features} columns)"
