"""Minibatches as a pure function of the step index, so that the loop holds no sampler state."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from .._data.dataset import Dataset
from .._data.memmap import AnyDataset, MemmapDataset
from .._data.sharding import all_gather_subset
from .._utils.jit import jit_compile
from .._utils.module import Module

# A stride must be coprime to the row count, as any larger prime is. Fermat's test is exact on this range.
_PRIME_STRIDES = np.array([number for number in range(2**31, 2**31 + 600) if pow(2, number - 1, number) == 1])


class InMemoryMinibatches(Module):
    """Traverses one random permutation with a different stride in each epoch, visiting each row once per epoch."""

    data: Dataset
    permutation: Int[Array, " n"]
    strides: Int[Array, " strides"]
    valid_row_count: Int[Array, ""]
    batch_size: int = eqx.field(static=True)

    def __getitem__(self, step: Int[Array, ""]) -> Dataset:
        positions = step.astype(jnp.int64) * self.batch_size + jnp.arange(self.batch_size, dtype=jnp.int64)
        epochs, offsets = positions // self.valid_row_count, positions % self.valid_row_count
        strides = self.strides[epochs % len(self.strides)]
        return self.data.take(self.permutation[strides * offsets % self.valid_row_count])


class MemmapMinibatches(Module):
    """Samples each minibatch independently, because a permutation of the rows might not fit in memory."""

    data: MemmapDataset
    key: PRNGKeyArray
    batch_size: int = eqx.field(static=True)

    def __getitem__(self, step: Int[Array, ""]) -> Dataset:
        return self.data.sample_rows(step, self.batch_size, self.key)


@jit_compile
def make_minibatches(data: AnyDataset, batch_size: int, key: PRNGKeyArray) -> InMemoryMinibatches | MemmapMinibatches:
    """Return a pytree that maps a step index to a minibatch of `batch_size` rows."""
    if isinstance(data, MemmapDataset):
        return MemmapMinibatches(data, key, batch_size)
    # Masked rows may hold NaN, which `jax_debug_nans` would report in the output.
    data = all_gather_subset(data, key, len(data)).fill_masked_rows()
    valid_row_count = jnp.maximum(data.valid_row_count, 1).astype(jnp.int64)
    strides = jnp.asarray(_PRIME_STRIDES, jnp.int64)
    return InMemoryMinibatches(data, data.sample_indices(key, len(data)), strides, valid_row_count, batch_size)
