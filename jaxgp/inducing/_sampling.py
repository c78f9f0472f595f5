"""What the initializers share: validation, candidate rows, and sequential selection by score."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._data.dataset import Dataset, count_valid_rows, validate_input_dataset
from .._data.validation import TableLike, validate_integer
from .._utils.compat import argmin
from .._utils.jit import jit_compile
from .._utils.random import sample_uniform
from .._utils.typing import InducingInputs, Mask, RowValues
from ..kernels._columns import bind_columns

_MIN_CANDIDATE_COUNT = 2**14
_CANDIDATES_PER_INDUCING_INPUT = 8


def run_initializer(
    initializer: Callable[..., InducingInputs], X: TableLike, num_inducing: int, mask: TableLike, *args: Any
) -> InducingInputs:
    """Validate the arguments, and return `initializer(data, num_inducing, *args)` compiled."""
    data = validate_input_dataset(X, mask)
    count_valid_rows(data)
    args = bind_columns(args, data.feature_names)
    return _run_compiled(initializer, data, validate_integer(num_inducing, "num_inducing"), *args)


@jit_compile
def _run_compiled(initializer: Callable[..., Array], data: Dataset, num_inducing: int, *args: Any) -> InducingInputs:
    return initializer(jax.lax.stop_gradient(data).fill_masked_rows(), num_inducing, *args).astype(data.dtype)


def get_candidate_count(num_inducing: int) -> int:
    """Return how many rows represent the distribution of the inputs. More would cost time and change little."""
    return max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_INDUCING_INPUT * num_inducing)


def sample_candidates(data: Dataset, num_inducing: int, key: Array) -> Dataset:
    return data.sample_subset(jax.random.fold_in(key, 1), get_candidate_count(num_inducing))


class WeightedSampler(NamedTuple):
    """Selects rows without replacement: the one with the highest score, or at random in proportion to the scores.

    A random selection minimizes Eᵢ / scoreᵢ over exponential keys Eᵢ. The keys that remain after the minimum ratio is
    subtracted are exponential again, so one draw serves every step.
    """

    scores: RowValues
    exponential_keys: RowValues | None
    is_available: Mask
    mask: Mask

    @classmethod
    def from_scores(cls, scores: RowValues, mask: Mask, key: Array | None) -> Self:
        return cls(scores, None if key is None else -jnp.log(sample_uniform(key, scores.shape)), mask, mask)

    def select_next(self) -> tuple[Self, Int[Array, ""]]:
        rates = jnp.maximum(self.scores, 0) + 1e-200
        keys = self.exponential_keys
        ratios = (1 if keys is None else keys) / rates
        index = argmin(jnp.where(self.is_available, ratios, jnp.inf))
        keys = None if keys is None else jnp.maximum(keys - rates * ratios[index], 1e-12)
        is_available = self.is_available & (jnp.arange(len(rates)) != index)
        is_available = jnp.where(is_available.any(), is_available, self.mask)  # Start again when none is left.
        return self._replace(exponential_keys=keys, is_available=is_available), index


def select_sequentially(
    update_scores: Callable[..., tuple[RowValues, PyTree]],
    sampler: WeightedSampler,
    state: PyTree,
    selection_count: int,
) -> tuple[WeightedSampler, PyTree, Int[Array, " selected"]]:
    """Select rows one at a time. After each, `update_scores(scores, state, index, step)` returns both updated."""

    def select_row(carry: tuple[WeightedSampler, PyTree], step: Array) -> tuple[tuple[WeightedSampler, PyTree], Array]:
        sampler, index = carry[0].select_next()
        scores, state = update_scores(sampler.scores, carry[1], index, step)
        return (sampler._replace(scores=scores), state), index

    (sampler, state), indices = jax.lax.scan(select_row, (sampler, state), jnp.arange(selection_count))
    return sampler, state, indices
