"""What posteriors that consist of several others of one structure share."""

import abc
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._data.memmap import AnyDataset
from .._data.validation import NumericArray
from .._inference.functionals import AbstractFunctional
from .._transforms.members import get_member_shapes, map_members, take_member
from .._utils.module import replace
from .._utils.precision import preserve_float64
from .._utils.typing import Flag, InducingInputs, Inputs, LatentValues, Scalar
from ..kernels import AbstractKernel
from ..likelihoods import Likelihood
from .base import AbstractPosterior


class AbstractStackedPosterior(AbstractPosterior):
    likelihood: Likelihood
    members: AbstractPosterior
    """One posterior whose arrays have a leading axis over the members."""

    @abc.abstractmethod
    def _combine_marginals(self, means: Array, variances: Array) -> tuple[LatentValues, LatentValues]: ...

    @abc.abstractmethod
    def _select_data(self, data: AnyDataset, index: Array | int) -> AnyDataset:
        """Return the data that the member at `index` is conditioned on."""

    @property
    def num_members(self) -> int:
        return int(jax.tree.leaves(self.members)[0].shape[0])

    @property
    def num_features(self) -> int:
        return get_member_shapes(self.members).num_features

    @property
    def kernel(self) -> AbstractKernel:
        return take_member(self.members, 0).kernel

    @property
    def row_arguments(self) -> tuple[str, ...]:
        return self.members.row_arguments

    @property
    def elements_per_row(self) -> int:
        return get_member_shapes(self.members).elements_per_row

    @property
    def inducing_inputs(self) -> InducingInputs | None:
        return take_member(self.members, 0).inducing_inputs

    @property
    def conditioning_inputs(self) -> Float[Array, "*batch m d"] | None:
        return take_member(self.members, 0).conditioning_inputs

    @property
    def jitter(self) -> Float[Array, "*batch"]:
        return self.members.jitter.max(-1)

    @property
    def clipped_variance_count(self) -> Scalar:
        return map_members(lambda member: member.clipped_variance_count, self.members).max()

    def check_inputs(self, X: NumericArray, mask: Array | None = None) -> None:
        get_member_shapes(self.members).check_inputs(X, mask)

    def compute_marginals(self, X: Inputs) -> tuple[LatentValues, LatentValues]:
        return self._combine_marginals(*map_members(lambda member: member.compute_marginals(X), self.members))

    def compute_functional_marginals(
        self, X: Inputs, functional: AbstractFunctional
    ) -> tuple[LatentValues, LatentValues]:
        marginals = map_members(lambda member: member.compute_functional_marginals(X, functional), self.members)
        return self._combine_marginals(*marginals)

    def compute_mean(self, X: Inputs) -> LatentValues:
        means = map_members(lambda member: member.compute_mean(X), self.members)
        return self._combine_marginals(means, means)[0]

    def compute_prior_variance(self, X: Inputs) -> LatentValues:
        variances = map_members(lambda member: member.compute_prior_variance(X), self.members)
        return self._combine_marginals(jnp.zeros_like(variances), variances)[1]

    def reserve_rows(self, data: AnyDataset) -> Self:
        """Give all members the capacity that the fullest one needs, outside `jit`, where their masks are concrete."""
        members = [
            take_member(self.members, i).reserve_rows(self._select_data(data, i)) for i in range(self.num_members)
        ]
        return replace(self, members=jax.tree.map(_stack_padded, *members))

    def compute_update(self, data: AnyDataset) -> Self:
        return replace(self, members=self._map_with_data(lambda member, data: member.compute_update(data), data))

    def is_jitter_dominant(self, data: AnyDataset) -> Flag:
        return self._map_with_data(lambda member, data: member.is_jitter_dominant(data), data).any()

    def compute_diagnostics(self, data: AnyDataset) -> dict[str, Flag]:
        flags = self._map_with_data(lambda member, data: member.compute_diagnostics(data), data)
        return {name: flag.all() if name == "signal_collapsed" else flag.any() for name, flag in flags.items()}

    def _map_with_data(self, fn: Callable[[AbstractPosterior, AnyDataset], Any], data: AnyDataset) -> Any:
        indices = jnp.arange(self.num_members, dtype=jnp.int32)
        return map_members(lambda member, index: fn(member, self._select_data(data, index)), self.members, indices)


def _stack_padded(*leaves: Any) -> Any:
    """Stack arrays, after appending zeros, which are masked rows, to those that are shorter."""
    if not eqx.is_array(leaves[0]):
        return leaves[0]
    leaves = tuple(map(preserve_float64, leaves))
    shape = max(leaf.shape for leaf in leaves)
    return jnp.stack([x if x.shape == shape else jnp.zeros(shape, x.dtype).at[: len(x)].set(x) for x in leaves])
