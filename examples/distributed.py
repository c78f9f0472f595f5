"""One fit across several processes, each holding only its own rows.

With no arguments, this starts two CPU processes on loopback and checks their fit against a single process's.
On a cluster, run `python distributed.py --cluster` once on each host, for example with `srun` or `mpirun`.
"""

import argparse
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxgp as gp

X_NEW = np.linspace(-3, 3, 16)


def load_shard(host_index):
    """Generate one host's rows, instead of reading its file. Row counts may differ between hosts."""
    rng = np.random.default_rng(host_index)
    X = rng.uniform(-3, 3, 2000 + 501 * host_index)
    return X, np.sin(2 * X) + 0.1 * rng.standard_normal(len(X))


def fit_and_predict(X, y, mask=None):
    model = gp.SparseGP(gp.kernels.RBF(), np.linspace(-3, 3, 10))
    result = gp.fit(model, X, y, mask=mask, max_steps=15)
    return np.append(result.posterior.mean(X_NEW), result.loss)


def run_worker():
    X, y, mask = gp.shard_rows(*load_shard(jax.process_index()))
    return fit_and_predict(X, y, mask)


def launch_workers():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as output_directory:
        command = [
            sys.executable,
            __file__,
            "--coordinator",
            address,
            "--output-directory",
            output_directory,
            "--process-index",
        ]
        workers = [subprocess.Popen([*command, str(index)]) for index in range(2)]
        try:
            expected = fit_and_predict(*map(np.concatenate, zip(load_shard(0), load_shard(1), strict=True)))
            if any(worker.wait(240) for worker in workers):
                sys.exit("A worker process exited with a nonzero status.")
        finally:
            for worker in workers:
                worker.kill()
        for index in range(2):
            np.testing.assert_allclose(np.load(Path(output_directory) / f"{index}.npy"), expected, rtol=1e-6, atol=1e-6)
    print(f"The two-process fit equals the single-process one: loss {expected[-1]:.4f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", action="store_true", help="let JAX find the other hosts")
    for option in ("--coordinator", "--output-directory", "--process-index"):
        parser.add_argument(option, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.cluster:
        jax.distributed.initialize()
        print(f"Loss {run_worker()[-1]:.4f}")
    elif arguments.coordinator:
        jax.config.update("jax_platforms", "cpu")
        address = arguments.coordinator
        jax.distributed.initialize(address, 2, int(arguments.process_index), coordinator_bind_address=address)
        np.save(Path(arguments.output_directory) / f"{arguments.process_index}.npy", run_worker())
    else:
        launch_workers()
