import gc
import os
import signal

# Test problems are small, so compilation dominates the run time.
FAST_COMPILATION_FLAGS = " --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if not os.environ.get("JAXGP_TEST_DEFAULT_XLA_FLAGS"):
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + FAST_COMPILATION_FLAGS
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes may share one GPU.
os.environ["MPLBACKEND"] = "Agg"

import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(200_000)  # At the default threshold, garbage collection takes 10% of tracing time.


@pytest.fixture(params=[False, True], ids=["x64 off", "x64 on"])
def x64_mode(request):
    """Run a test with x64 off, which is the suite's default, and with x64 on."""
    with jax.enable_x64(request.param):
        yield


@pytest.fixture(params=["CPU_POLICY", "ACCELERATOR_POLICY"])
def policy(request):
    """Run a test under each device policy, on whichever device is the default."""
    from jaxgp._utils import device  # --jaxtyping-packages must install its import hook first.

    with device.override_policy(getattr(device, request.param)):
        yield


@pytest.fixture
def default_sigint_handler():
    """Install Python's SIGINT handler, which a process that a shell starts in the background lacks."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def on_cpu():
    """Skip a test that depends on the CPU backend's chunk sizes on other backends."""
    if jax.default_backend() != "cpu":
        pytest.skip("assumes a CPU's chunk sizes")


@pytest.fixture
def compilations():
    """A list with one entry for each compilation, including hits in the persistent compilation cache."""
    events = []

    def record_event(event, duration, **_):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    jax.jit(lambda x: x + 1)(0)  # Positive control: a new function always compiles.
    assert events, "JAX emitted no backend_compile event"
    events.clear()
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture(autouse=True, scope="module")
def clear_jax_caches():
    """Thousands of executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
