"""Rows that are sharded over devices. Each device processes its own shard, and `reduce_chunks` sums across them."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from .._utils.module import replace
from .dataset import Dataset
from .validation import TableLike, check_row_labels, to_numeric_array

P = ParamSpec("P")
T = TypeVar("T")


def shard_rows(*arrays: TableLike, mask: TableLike = None, mesh: Mesh | None = None) -> tuple[Array, ...]:
    """Shard arrays over devices by rows, padded to divide evenly: `X, y, mask = gp.shard_rows(X, y)`.

    On several hosts, each calls this with its own rows, and their row counts may differ.

    Args:
        arrays: Arrays with the same number of rows.
        mask: False for rows to exclude.
        mesh: The devices to use; all of them by default.

    Returns:
        Each array in float64, and then a mask that also excludes the padding. Pass that mask on with the data.

    Raises:
        ValueError: If the row counts differ.
    """
    from jax.experimental.multihost_utils import process_allgather

    check_row_labels(**{f"arrays[{index}]": array for index, array in enumerate(arrays)}, mask=mask)
    mesh = mesh or Mesh(np.array(jax.devices()), "rows")
    columns = [np.asarray(to_numeric_array(array, f"arrays[{index}]")) for index, array in enumerate(arrays)]
    row_count = len(columns[0])
    columns.append(np.ones(row_count, bool) if mask is None else np.asarray(to_numeric_array(mask, "mask")) == 1)
    if any(len(column) != row_count for column in columns):
        raise ValueError(f"`arrays` and `mask` must have equal row counts, got {[len(c) for c in columns]}.")
    device_count = len(mesh.local_devices)
    shard_size = int(process_allgather(np.int32(-(-row_count // device_count))).max())
    padding = device_count * shard_size - row_count
    padded = [np.pad(column, [(0, padding)] + [(0, 0)] * (column.ndim - 1)) for column in columns]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    with jax.enable_x64(True):  # The transfer would otherwise narrow float64 to float32.
        return tuple(jax.make_array_from_process_local_data(sharding, column) for column in padded)


def get_row_sharding(X: object) -> NamedSharding | None:
    """Return the sharding of an array's rows, or None if they are on one device."""
    if not isinstance(X, jax.Array):
        return None
    is_tracer = isinstance(X, jax.core.Tracer)
    sharding = jax.typeof(X).sharding if is_tracer else X.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    mesh, row_spec = sharding.mesh, sharding.spec[0] if len(sharding.spec) else None
    axes = () if row_spec is None else (row_spec,) if isinstance(row_spec, str) else tuple(row_spec)
    if is_tracer and not axes:
        # On automatic axes a tracer's layout is unspecified, so shard its rows.
        axes = tuple(name for name, kind in zip(mesh.axis_names, mesh.axis_types, strict=True) if kind == AxisType.Auto)
    shard_count = math.prod(mesh.shape[axis] for axis in axes)
    is_sharded = shard_count > 1 and len(X) % shard_count == 0
    return NamedSharding(mesh.abstract_mesh, PartitionSpec(axes)) if is_sharded else None


def attach_sharding(data: Dataset) -> Dataset:
    """Record the sharding of `data.X` in `data.sharding`."""
    return replace(data, sharding=get_row_sharding(data.X))


def shard_map_rows(*, has_row_outputs: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Run the decorated function on each shard of its `Dataset` argument, with its other arguments replicated.

    Unless `has_row_outputs`, its outputs must be equal on every device, as the totals of `reduce_chunks` are.
    """

    def decorate(fn: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(fn)
        def call(*args: Any) -> T:
            data = next((arg for arg in args if isinstance(arg, Dataset)), None)
            if data is None or data.sharding is None:
                return fn(*args)
            sharding = data.sharding
            arrays, static = eqx.partition([None if arg is data else arg for arg in args], eqx.is_array)

            def call_on_shard(arrays: list[Any], shard: Dataset) -> T:
                shard = replace(shard, sharding=None, axes=sharding.spec[0])
                local_args = zip(args, eqx.combine(arrays, static), strict=True)
                return fn(*(shard if arg is data else local_arg for arg, local_arg in local_args))

            return jax.shard_map(
                call_on_shard,
                mesh=sharding.mesh,
                in_specs=(PartitionSpec(), sharding.spec),
                out_specs=sharding.spec if has_row_outputs else PartitionSpec(),
                check_vma=False,
            )(arrays, jax.reshard(data, sharding) if AxisType.Explicit in sharding.mesh.axis_types else data)

        return call

    return decorate


def all_gather_subset(data: Dataset, key: PRNGKeyArray, size: int) -> Dataset:
    """Return a replicated random subset of about `size` sharded rows. Unsharded data are returned whole."""
    return data if data.sharding is None else _all_gather_subset(data, key, size)


@shard_map_rows()
def _all_gather_subset(shard: Dataset, key: PRNGKeyArray, size: int) -> Dataset:
    subset = shard.sample_subset(key, -(-size // jax.lax.axis_size(shard.axes)))
    return replace(jax.tree.map(lambda column: jax.lax.all_gather(column, shard.axes, tiled=True), subset), axes=None)


def replicate_array(X: Array) -> Array:
    """Replicate `X` over explicit mesh axes, on which the compiler may not do so itself."""
    sharding = jax.typeof(X).sharding
    return jax.reshard(X, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else X


def replicate_dataset(data: Dataset) -> Dataset:
    """Put all rows on every device, for work that pairs each row with every other."""
    return replace(jax.tree.map(replicate_array, data), sharding=None)
