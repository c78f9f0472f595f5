"""Status, checkpoints and interrupts in a fit across two CPU processes on loopback."""

import socket
import subprocess
import sys

WORKER = """
import os, signal, sys
import jax, numpy as np, pytest

address, index, directory = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
import jaxgp as gp
from jaxgp._optimizers import minimize as driver

x = np.random.default_rng(index).uniform(-3, 3, 30)
y = np.sin(x) + 0.1 * np.cos(50 * x)
model = gp.SparseGP(gp.kernels.RBF(), np.linspace(-3, 3, 4))

def fit(targets, **options):
    X, targets, mask = gp.shard_rows(x, targets)
    return gp.fit(model, X, targets, mask=mask, **options)

expected = fit(y)
assert expected.status is gp.Status.CONVERGED and expected.message.startswith("Converged")
with pytest.warns(RuntimeWarning, match="degenerate"):
    fit(0 * y)

run_segment = driver.run_segment

def interrupt_second_host(problem, solver, state, stop_step):
    if index == 1 and state.step == 0:
        signal.raise_signal(signal.SIGINT)
    return run_segment(problem, solver, state, stop_step)

signal.signal(signal.SIGINT, signal.default_int_handler)
driver.run_segment = interrupt_second_host
interrupted = fit(y, checkpoint=directory + "/shared")
driver.run_segment = run_segment
assert interrupted.status is gp.Status.INTERRUPTED and interrupted.steps == 1
np.testing.assert_array_equal(fit(y, checkpoint=directory + "/shared").history, expected.history)
with pytest.raises(ValueError, match="different data"):
    fit(y + index, checkpoint=directory + "/shared")

if index == 1:
    gp.minimize(lambda x: (x**2).sum(), np.ones(2), checkpoint=directory + "/local")
    assert os.path.exists(directory + "/local")
"""


def test_fit_agrees_across_hosts(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, address, str(index), tmp_path]) for index in range(2)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
