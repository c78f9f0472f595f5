"""Checkpoints and interrupts in `fit` and `grow`."""

import functools
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression

import jaxgp as gp
from jaxgp._data import memmap
from jaxgp._training import fit, grow, restarts

X, Y = make_regression(n=40, d=1)
Z = np.linspace(-3, 3, 4)
MODEL = gp.SparseGP(gp.kernels.RBF(), Z)


@pytest.fixture
def send_sigint_in(monkeypatch, default_sigint_handler):
    """Return a function that makes the next call of `owner.name` raise SIGINT."""

    def patch(owner, name):
        original = getattr(owner, name)

        @functools.wraps(original)
        def raise_interrupt(*arguments, **keywords):
            monkeypatch.undo()
            signal.raise_signal(signal.SIGINT)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, raise_interrupt)

    return patch


@pytest.mark.parametrize(
    ("owner", "name", "restart_count"), [(restarts, "_perturb_parameters", 2000), (fit, "evaluate_fitted_model", 0)]
)
def test_fit_returns_the_best_result_after_an_interrupt(owner, name, restart_count, send_sigint_in, tmp_path):
    expected = gp.fit(MODEL, X, Y)
    send_sigint_in(owner, name)
    result = gp.fit(MODEL, X, Y, restarts=restart_count, checkpoint=tmp_path / "run")
    assert result.status is gp.Status.INTERRUPTED
    assert_allclose(result.posterior.mean(Z), expected.posterior.mean(Z))
    assert gp.fit(MODEL, X, Y, checkpoint=tmp_path / "run").status is gp.Status.CONVERGED


def test_grow_returns_completed_fits_after_an_interrupt(send_sigint_in):
    send_sigint_in(grow, "pivoted_cholesky")
    (result,) = gp.grow(MODEL, X, Y)
    assert result.status is gp.Status.INTERRUPTED
    assert_allclose(result.loss, gp.fit(MODEL, X, Y).loss)


def test_fit_on_disk_handles_an_interrupt_and_identifies_its_data(send_sigint_in, tmp_path):
    inputs, targets = make_regression(n=memmap.BLOCK_SIZE + 10, d=1)
    data = gp.spool([(inputs, targets)])
    send_sigint_in(memmap._Prefetcher, "read_block")
    assert gp.fit(MODEL, *data, max_steps=2, checkpoint=tmp_path / "run").status is gp.Status.INTERRUPTED
    assert gp.fit(MODEL, *data, max_steps=2, checkpoint=tmp_path / "run").steps == 2
    targets[-1] += 1
    with pytest.raises(ValueError, match=r"has different data\."):
        gp.fit(MODEL, *gp.spool([(inputs, targets)]), max_steps=2, checkpoint=tmp_path / "run")


def test_fit_refuses_the_checkpoint_of_other_minibatches(tmp_path):
    model, labels = gp.VariationalGP(gp.kernels.RBF(), Z, likelihood=gp.likelihoods.Bernoulli()), Y > 0
    options = {"batch_size": 4, "max_steps": 30, "checkpoint": tmp_path / "run"}
    gp.fit(model, X, labels, **options)
    for other_labels in (~labels, labels ^ (np.arange(40) == 17)):
        with pytest.raises(ValueError, match=r"has different data\."):
            gp.fit(model, X, other_labels, **options)
    with pytest.raises(ValueError, match=r"has different settings \(key="):
        gp.fit(model, X, labels, key=1, **options)


SCRIPT = """
import sys, numpy as np, optax, jaxgp as gp
from jaxgp._optimizers import minimize as driver

path, mode = sys.argv[1:]
x = np.linspace(0, 6, 200)
model = gp.VariationalGP(gp.kernels.RBF(), x[::40], mean=lambda row: 0.1 * row[0])
optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 100))
run_segment, start_steps = driver.run_segment, []

def observe_segment(problem, solver, state, stop_step):
    start_steps.append(int(state.step))
    if mode == "block" and state.step > 0:
        sys.stdin.read()
    return run_segment(problem, solver, state, stop_step)

def run(checkpoint):
    return gp.fit(model, x, np.sin(x), optimizer=optimizer, batch_size=20, max_steps=100, checkpoint=checkpoint).history

driver.run_segment = observe_segment
resumed = run(path)
np.savez(path + ".npz", resumed=resumed, resumed_step=start_steps[1], expected=run(None))
"""


def test_fit_resumes_in_a_new_process_after_sigkill(tmp_path):
    path = tmp_path / "run"
    with subprocess.Popen([sys.executable, "-c", SCRIPT, path, "block"], stdin=subprocess.PIPE) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    subprocess.run([sys.executable, "-c", SCRIPT, path, "resume"], check=True)
    with np.load(tmp_path / "run.npz") as results:
        assert results["resumed_step"] > 0
        assert_allclose(results["resumed"], results["expected"], rtol=0)
