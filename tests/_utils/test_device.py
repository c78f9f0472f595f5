"""The choice of policy and the memory limit, with mock devices and mock control groups."""

import math
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxgp as gp
from jaxgp._utils import device
from jaxgp._utils.device import ACCELERATOR_POLICY, CPU_POLICY, get_memory_limit, get_policy
from jaxgp._utils.jit import jit_compile

pytestmark = pytest.mark.platform

GIB = 2**30
SAMPLE_UNDER_ADDRESS_LIMIT = """
import resource

import numpy as np
import psutil

import jaxgp as gp
from jaxgp._utils.device import get_memory_limit

x = np.linspace(0, 1, 5)
posterior = gp.ExactGP(gp.kernels.RBF()).condition(x, x)
posterior.sample(0, x, 2).block_until_ready()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, resource.RLIM_INFINITY))
assert 0 < get_memory_limit() <= 2**29 + 2**26, get_memory_limit()
assert posterior.sample(0, x, 2).shape == (2, 5)
for sample_count in (10**9, 10**7):  # The second fits in physical memory, but not in the address space.
    try:
        posterior.sample(0, x, sample_count)
    except MemoryError as error:
        print(error)
"""


@pytest.fixture
def mock_gpu(monkeypatch):
    """Make a mock GPU the default backend's device. Computations still run on the real devices."""
    gpu, cpus = SimpleNamespace(platform="gpu", memory_stats=lambda: None), jax.local_devices(backend="cpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend == "cpu" else [gpu])
    yield gpu
    jax.clear_caches()  # The cache key does not distinguish the mock from the real default device.


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, limits):
        for name, text in {"cgroup": membership, **limits}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(device, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(device, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 * GIB))
    monkeypatch.delattr(psutil, "RLIMIT_AS", raising=False)
    with jax.default_device("cpu"):
        yield write_files


def test_policy_follows_default_device(mock_gpu):
    assert get_policy() == ACCELERATOR_POLICY
    for cpu in ("cpu", jax.devices("cpu")[-1]):
        with jax.default_device(cpu):
            assert get_policy() == CPU_POLICY
    assert get_policy() == ACCELERATOR_POLICY


def test_policy_follows_committed_arrays(mock_gpu):
    uses_cpu_policy = jit_compile(lambda tree: get_policy().is_cpu)
    uncommitted = jnp.ones(3)
    committed = jax.device_put(uncommitted, jax.devices("cpu")[0])
    assert not uses_cpu_policy({"x": uncommitted})
    assert uses_cpu_policy({"x": committed})
    assert uses_cpu_policy(tree=[uncommitted, committed])
    assert not uses_cpu_policy({"x": uncommitted})


@pytest.mark.parametrize("statistics", [None, {}, {"bytes_limit": 0}])
def test_memory_limit_is_infinite_if_allocator_reports_none(mock_gpu, statistics):
    mock_gpu.memory_stats = lambda: statistics
    assert get_memory_limit() == math.inf
    assert device.get_vmap_chunk_size(2**20) == ACCELERATOR_POLICY.vmap_elements // 2**20
    assert gp.SparseGP(gp.kernels.RBF(), np.arange(5.0)).inducing.shape == (5, 1)


def test_memory_limit_follows_allocator(mock_gpu):
    mock_gpu.memory_stats = lambda: {"bytes_limit": GIB}
    assert get_memory_limit() == GIB
    assert device.get_vmap_chunk_size(2**20) == 2
    device.check_memory(GIB // 8, "An array", "Use less.")
    with pytest.raises(MemoryError, match=r"An array needs about 2\.0 GiB, but the memory limit is 1\.0 GiB"):
        device.check_memory(GIB // 4, "An array", "Use less.")


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/", {"memory.max": GIB}, GIB),
        ("0::/job/task", {"job/task/memory.max": "max", "job/memory.max": 2 * GIB}, 2 * GIB),
        ("0::/job/task", {"job/task/memory.max": GIB, "job/memory.max": 2 * GIB}, GIB),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": GIB}, 8 * GIB),
        ("5:cpu,cpuacct:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 3 * GIB}, 3 * GIB),
        ("4:memory:/host/container", {"memory/memory.limit_in_bytes": GIB}, GIB),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 8 * GIB),
    ],
    ids=["v2 root", "v2 ancestor", "v2 own", "v2 unlimited", "v1 own", "v1 container", "v1 unlimited"],
)
def test_memory_limit_follows_cgroup(write_cgroups, membership, limits, expected):
    write_cgroups(membership, limits)
    assert get_memory_limit() == expected


def test_memory_limit_is_physical_memory_without_cgroups(write_cgroups):
    assert get_memory_limit() == 8 * GIB


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs RLIMIT_AS")
def test_sample_raises_memory_error_under_address_space_limit(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-c", SAMPLE_UNDER_ADDRESS_LIMIT]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert "n=1,000,000,000 samples" in process.stdout
    assert "n=10,000,000 samples" in process.stdout
