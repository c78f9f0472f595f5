"""Every decision that depends on the device: chunk sizes, the `vmap` budget, factorization routes and memory limits."""

import contextlib
import dataclasses
import functools
import math
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import psutil

from .precision import is_traced, is_tracing

_BYTES_PER_ELEMENT = 8
_MIN_CHUNK_SIZE = 1024
_MAX_SMALL_ELEMENTS = 2**17
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


@dataclasses.dataclass(frozen=True)
class DevicePolicy:
    """Sizes and algorithms for one kind of device. They change speed and memory use, and results only by rounding."""

    is_cpu: bool
    compiler_options: tuple[tuple[str, bool | int], ...]
    """XLA options for the package's own programs in direct calls. They do not affect any other program."""
    chunk_elements: int
    """The target size of a chunk's (m, chunk_size) arrays."""
    max_chunk_size: int
    vmap_elements: int | None
    """The budget for the largest array of all the batch members that run at once, or None to run them all."""
    max_branchless_elements: int
    """Up to this chunk size in elements, the more accurate gradient costs less than a conditional that avoids it."""
    max_blocked_cholesky_size: int
    """Larger matrices go to LAPACK or cuSOLVER whole."""
    max_direct_distance_elements: int
    """Up to this m · n · d, distances always come from direct differences, which need no conditional."""
    max_unrolled_features: int
    """Up to this d, a sum over the input columns is unrolled into one fused operation."""
    max_triangular_blocks: int
    """Into how many row blocks a triangular product is split, to skip its zeros."""
    peels_retry_loops: bool
    """Whether a retry loop's first attempt is compiled ahead of the loop, which saves one test of its predicate."""


CPU_POLICY = DevicePolicy(
    is_cpu=True,
    # In JAX 0.10, the older code generator compiles in under half the time, and its code is as fast.
    compiler_options=(("xla_cpu_use_fusion_emitters", False),) if jax.__version_info__ < (0, 11) else (),
    # Fits the last-level cache, and keeps scratch space under the 32 MiB above which glibc maps it at every call.
    chunk_elements=2**19,
    max_chunk_size=8192,
    vmap_elements=2**17,
    max_branchless_elements=2**15,
    max_blocked_cholesky_size=1536,
    max_direct_distance_elements=2**13,
    max_unrolled_features=4,
    max_triangular_blocks=4,
    peels_retry_loops=False,
)
SMALL_CPU_POLICY = dataclasses.replace(
    CPU_POLICY,
    compiler_options=(*CPU_POLICY.compiler_options, ("xla_backend_optimization_level", 0)),
    vmap_elements=None,
    max_branchless_elements=_MAX_SMALL_ELEMENTS,
    max_direct_distance_elements=4 * _MAX_SMALL_ELEMENTS,
    max_triangular_blocks=1,
)
"""For direct calls whose compile time exceeds their run time: the fewest operations, and no LLVM optimization."""
ACCELERATOR_POLICY = DevicePolicy(
    is_cpu=False,
    compiler_options=(),
    chunk_elements=2**25,
    max_chunk_size=2**20,
    vmap_elements=2**27,
    max_branchless_elements=2**21,
    max_blocked_cholesky_size=0,
    max_direct_distance_elements=2**22,
    max_unrolled_features=16,
    max_triangular_blocks=1,
    peels_retry_loops=True,
)

override_policy = jax.make_user_context(None)
"""`with override_policy(ACCELERATOR_POLICY)` selects a policy on any device. It is part of `jit`'s cache key."""


def get_device() -> Any:
    """Return the device that work is placed on: the one set by `jax.default_device`, or the backend's first."""
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def find_committed_device(tree: Any) -> Any:
    """Return the device that an array in `tree` is committed to, if that is of another platform than the default."""
    platform = get_device().platform
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            device: Any = next(iter(leaf.sharding.addressable_devices))
            return None if device.platform == platform else device
    return None


def is_on_mesh(tree: Any) -> bool:
    """Return whether the compiler may have sharded any leaf over several devices."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    return any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes if not mesh.empty)


def get_policy() -> DevicePolicy:
    """Return the policy of the device that work is placed on."""
    return override_policy.value or (CPU_POLICY if get_device().platform == "cpu" else ACCELERATOR_POLICY)


def select_policy(args: Any, element_count: int, row_count: int = 0) -> contextlib.AbstractContextManager[Any]:
    """Return the policy context for a call on `args` whose largest array has `element_count` elements.

    `row_count` is the number of rows that the call passes over, one such array at a time.
    """
    is_small = element_count <= _MAX_SMALL_ELEMENTS and row_count <= CPU_POLICY.max_chunk_size
    if not is_small or get_policy() is not CPU_POLICY or is_traced(args) or is_tracing() or find_committed_device(args):
        return contextlib.nullcontext()
    return override_policy(SMALL_CPU_POLICY)


def get_chunk_size(elements_per_row: int) -> int:
    """Return how many rows to process at once, when each needs a few arrays of `elements_per_row` elements."""
    policy = get_policy()
    return min(max(policy.chunk_elements // max(elements_per_row, 1), _MIN_CHUNK_SIZE), policy.max_chunk_size)


def get_vmap_chunk_size(elements_per_member: int) -> int | None:
    """Return how many batch members to run at once, or None for all. Each holds up to 64 such arrays."""
    if (budget := get_policy().vmap_elements) is None:
        return None
    return int(min(budget, _get_memory_capacity(get_device()) / (64 * _BYTES_PER_ELEMENT))) // max(
        elements_per_member, 1
    )


def get_memory_limit() -> float:
    """Return how many bytes a computation can allocate on the current device, or infinity if that is unknown."""
    device = get_device()
    limit = _get_memory_capacity(device)
    if device.platform == "cpu" and hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            limit = min(limit, address_space - process.memory_info().vms)
    return limit


def check_memory(element_count: int, description: str, remedy: str) -> None:
    """Raise a `MemoryError` if `element_count` float64 values exceed the device's memory limit."""
    required, limit = _BYTES_PER_ELEMENT * element_count, get_memory_limit()
    if required > limit:
        raise MemoryError(
            f"{description} needs about {required / 2**30:,.1f} GiB, "
            f"but the memory limit is {limit / 2**30:,.1f} GiB. {remedy}"
        )


def _get_memory_capacity(device: Any) -> float:
    if device.platform == "cpu":
        return min(psutil.virtual_memory().total, _read_cgroup_limit(_PROCESS_CGROUPS, _CGROUP_ROOT))
    # Allocators that grow on demand, such as cuda_async without preallocation, report 0 or nothing.
    return (device.memory_stats() or {}).get("bytes_limit") or math.inf


@functools.cache
def _read_cgroup_limit(process_cgroups: Path, root: Path) -> float:
    """Return the lowest memory limit of this process's control group and its ancestors, in version 1 or 2."""
    limits = [math.inf]
    for line in process_cgroups.read_text().splitlines() if process_cgroups.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        path = PurePosixPath(group.lstrip("/"))
        for directory in (path, *path.parents):
            file = root / controllers / directory / ("memory.limit_in_bytes" if controllers else "memory.max")
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)
