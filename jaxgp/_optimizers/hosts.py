"""Agreement among the hosts that run one minimization, which may be any subset of the JAX processes."""

from operator import attrgetter

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array


def is_primary_host(array: Array) -> bool:
    """Return whether this process has the lowest index among those that hold `array`."""
    return jax.process_index() == min(map(attrgetter("process_index"), array.sharding.device_set))


def all_gather(value: np.ndarray, array: Array) -> np.ndarray:
    """Stack `value` from every host that holds `array`, once for each device. Each of those hosts must call this."""
    if array.is_fully_addressable:
        return value[None]
    mesh = Mesh(np.array(sorted(array.sharding.device_set, key=attrgetter("id"))), "devices")
    sharding = NamedSharding(mesh, PartitionSpec("devices"))
    with jax.set_mesh(mesh):
        values = jax.make_array_from_callback((mesh.size, *value.shape), sharding, lambda _: value[None])
        return np.asarray(jax.jit(_identity, out_shardings=NamedSharding(mesh, PartitionSpec()))(values))


def _identity(array: Array) -> Array:
    return array
