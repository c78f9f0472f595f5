"""The pass over chunks of rows, which keeps memory from growing with n × m."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from .._utils.device import get_chunk_size
from .._utils.module import replace
from .._utils.typing import Inputs
from .dataset import Dataset
from .memmap import BLOCK_SIZE, AnyDataset, MemmapDataset

ChunkFn = Callable[[Dataset], tuple[PyTree, PyTree]]
"""Maps a chunk to `(partial_sums, row_outputs)`. Either may be None."""


def count_chunk_elements(row_count: int, num_inducing: int, chunk_size: int | None = None) -> int:
    """Return the size of the largest array in a pass over `row_count` rows."""
    return num_inducing * max(num_inducing, min(row_count, chunk_size or get_chunk_size(num_inducing)))


def get_first_chunk(data: AnyDataset, max_chunk_size: int) -> Dataset:
    """Return the first chunk that `reduce_chunks` passes to its function."""
    data = data.read_block(0) if isinstance(data, MemmapDataset) else data
    chunk = data.take(slice(_balance_chunk_size(len(data), max_chunk_size))).fill_masked_rows()
    return replace(chunk, mask=chunk.row_mask)


def reduce_chunks(chunk_fn: ChunkFn, data: AnyDataset, max_chunk_size: int) -> tuple[PyTree, PyTree]:
    """Run `chunk_fn` on every chunk. Return the total of its partial sums, and its row outputs concatenated.

    Every chunk has a mask. Masked rows hold finite values, which `chunk_fn` must give no weight.
    """
    if isinstance(data, MemmapDataset):
        block_indices = jnp.arange(-(-len(data) // BLOCK_SIZE), dtype=jnp.int32)
        totals, row_outputs = _scan_and_sum(
            lambda index: reduce_chunks(chunk_fn, data.read_block(index), max_chunk_size), block_indices
        )
        return totals, jax.tree.map(lambda output: output[: len(data)], row_outputs)
    if len(data) <= max_chunk_size:
        totals, row_outputs = chunk_fn(get_first_chunk(data, max_chunk_size))
    else:
        totals, row_outputs = _scan_chunks(chunk_fn, data.fill_masked_rows(), max_chunk_size)
    return totals if data.axes is None else jax.lax.psum(totals, data.axes), row_outputs


def map_rows(fn: Callable[[Array], PyTree], X: Inputs, elements_per_row: int) -> PyTree:
    """Return `fn(X)`, computed one chunk of rows at a time."""
    return reduce_chunks(lambda chunk: (None, fn(chunk.X)), Dataset(X), get_chunk_size(elements_per_row))[1]


def _balance_chunk_size(row_count: int, max_chunk_size: int) -> int:
    """Return a size for equal chunks that wastes little of the last one."""
    chunk_count = -(-row_count // max_chunk_size)
    return row_count if chunk_count <= 1 else min(max_chunk_size, -(-row_count // (16 * chunk_count)) * 16)


def _scan_chunks(chunk_fn: ChunkFn, data: Dataset, max_chunk_size: int) -> tuple[PyTree, PyTree]:
    """The last chunk overlaps the previous one and masks the overlap, because padding would copy all the data."""
    chunk_size = _balance_chunk_size(len(data), max_chunk_size)
    last_start = (len(data) - 1) // chunk_size * chunk_size
    overlap = last_start + chunk_size - len(data)

    def stack_chunks(column: Array) -> Array:
        return jnp.concatenate([column[:last_start], column[-chunk_size:]]).reshape(-1, chunk_size, *column.shape[1:])

    def process_chunk(item: tuple[Int[Array, ""], Dataset]) -> tuple[PyTree, PyTree]:
        first_new_row, tangent_carriers = item
        start = jnp.minimum(first_new_row, len(data) - chunk_size)
        constant_data = jax.lax.stop_gradient(data)
        chunk = jax.tree.map(lambda column, carrier: _slice(column, start, carrier), constant_data, tangent_carriers)
        is_new = start + jnp.arange(chunk_size, dtype=jnp.int32) >= first_new_row
        return chunk_fn(replace(chunk, mask=chunk.row_mask & is_new))

    items = jnp.arange(0, len(data), chunk_size, jnp.int32), jax.tree.map(stack_chunks, data)
    totals, row_outputs = _scan_and_sum(process_chunk, items)
    return totals, jax.tree.map(lambda x: jnp.concatenate([x[:last_start], x[last_start + overlap :]]), row_outputs)


@jax.custom_jvp
def _slice(column: Array, start: Int[Array, ""], tangent_carrier: Array) -> Array:
    """Slice `column` without a copy, and take the tangent from `tangent_carrier`, which holds the same values.

    The cotangent of a plain slice would be as long as `column`, for every chunk.
    """
    return jax.lax.dynamic_slice_in_dim(column, start, len(tangent_carrier))


_slice.defjvp(lambda primals, tangents: (_slice(*primals), tangents[2]))


def _scan_and_sum(fn: Callable[[PyTree], tuple[PyTree, PyTree]], items: PyTree) -> tuple[PyTree, PyTree]:
    # `checkpoint` makes reverse mode recompute each chunk instead of storing all of them.
    # `jit` lets the type inference below and the loop share one trace.
    jitted_fn = jax.jit(jax.checkpoint(fn, prevent_cse=False))

    def accumulate(totals: PyTree, item: PyTree) -> tuple[PyTree, PyTree]:
        partial_sums, row_outputs = jitted_fn(item)
        return jax.tree.map(jnp.add, totals, partial_sums), row_outputs

    # Only the types of this result are used. Unlike those from `eval_shape`, they carry their mesh.
    zeros = jax.tree.map(jnp.zeros_like, jitted_fn(jax.tree.map(lambda leaf: leaf[0], items))[0])
    totals, row_outputs = jax.lax.scan(accumulate, zeros, items)
    return totals, jax.tree.map(lambda output: output.reshape(-1, *output.shape[2:]), row_outputs)
