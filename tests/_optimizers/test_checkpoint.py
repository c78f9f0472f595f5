"""Checkpoints and interrupts in `minimize`."""

import signal

import numpy as np
import optax
import pytest
from helpers import assert_allclose

import jaxgp as gp
from jaxgp._optimizers import minimize as driver
from jaxgp._optimizers.interrupts import defer_interrupts

START, TARGET = np.array([-1.2, 1.0]), np.array([1.0, 100.0])


def rosenbrock(x, coefficients):
    return (coefficients[0] - x[0]) ** 2 + coefficients[1] * (x[1] - x[0] ** 2) ** 2


def make_optimizer(final_rate=0.01):
    return optax.sgd(optax.linear_schedule(0.001, final_rate, 10, transition_begin=500))


@pytest.fixture
def send_sigint(monkeypatch, default_sigint_handler):
    """Return a function that schedules `count` SIGINTs for the first segment after step 5."""
    run_segment = driver.run_segment

    def schedule(count):
        def run_interrupted_segment(problem, solver, state, stop_step):
            if state.step > 5:
                monkeypatch.undo()
                for _ in range(count):
                    signal.raise_signal(signal.SIGINT)
            return run_segment(problem, solver, state, stop_step)

        monkeypatch.setattr(driver, "run_segment", run_interrupted_segment)
        monkeypatch.setattr(driver, "_SECONDS_PER_SEGMENT", 0)

    return schedule


@pytest.mark.parametrize("optimizer", [None, optax.noisy_sgd(1e-4, key=0)], ids=["default", "PRNG key in the state"])
def test_minimize_resumes_after_an_interrupt(optimizer, send_sigint, tmp_path):
    send_sigint(1)
    interrupted = gp.minimize(rosenbrock, START, TARGET, optimizer=optimizer, checkpoint=tmp_path / "run")
    assert interrupted.status is gp.Status.INTERRUPTED and interrupted.steps == 7
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_allclose(rosenbrock(np.asarray(interrupted.model), TARGET), np.min(interrupted.history))
    resumed = gp.minimize(rosenbrock, START, TARGET, optimizer=optimizer, checkpoint=tmp_path / "run")
    assert_allclose(resumed.history, gp.minimize(rosenbrock, START, TARGET, optimizer=optimizer).history, rtol=0)


def test_minimize_saves_and_raises_at_a_second_interrupt(send_sigint, tmp_path):
    send_sigint(2)
    with pytest.raises(KeyboardInterrupt):
        gp.minimize(rosenbrock, START, TARGET, checkpoint=tmp_path / "run")
    with np.load(tmp_path / "run") as saved:
        assert len(saved["history"]) == 6


def test_minimize_keeps_an_application_signal_handler(send_sigint):
    def raise_interrupt(signal_number, frame):
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, raise_interrupt)
    send_sigint(1)
    assert gp.minimize(rosenbrock, START, TARGET).status is gp.Status.INTERRUPTED
    assert signal.getsignal(signal.SIGINT) is raise_interrupt


def test_defer_interrupts_raises_an_unpolled_interrupt_on_exit(send_sigint):
    with pytest.raises(KeyboardInterrupt), defer_interrupts() as interrupt:
        signal.raise_signal(signal.SIGINT)
    assert interrupt.is_requested


OPTIMIZER = make_optimizer()


def run_with_checkpoint(path, loss=rosenbrock, start=START, data=TARGET, optimizer=OPTIMIZER, max_steps=3, **options):
    return gp.minimize(loss, start, data, optimizer=optimizer, max_steps=max_steps, checkpoint=path, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": TARGET + [0, 1e-12]}, r"has different data\."),
        ({"start": START + 1}, r"has different model\."),
        ({"optimizer": make_optimizer(0.02)}, r"has different optimizer\."),
        ({"patience": 7}, r"has different settings \(patience=7, saved 20\)"),
        ({"tolerance": 0.5, "max_steps": 4}, "max_steps=4, saved 3; tolerance=0.5, saved 0.0"),
        ({"loss": lambda x, data: rosenbrock(x, data * np.array([1, 2]))}, "the loss differs"),
    ],
    ids=["data", "model", "late schedule", "patience", "two settings", "loss"],
)
def test_checkpoint_names_what_differs(changes, message, tmp_path):
    run_with_checkpoint(tmp_path / "run")
    contents = (tmp_path / "run").read_bytes()
    with pytest.raises(ValueError, match=f"not a checkpoint of this run.*{message}"):
        run_with_checkpoint(tmp_path / "run", **changes)
    assert (tmp_path / "run").read_bytes() == contents


def test_checkpoint_compares_closures_by_value(tmp_path):
    def make_loss(weights):
        return lambda x, data: rosenbrock(x, data * np.array(weights))

    expected = run_with_checkpoint(tmp_path / "run", make_loss([1.0, 2.0]))
    actual = run_with_checkpoint(tmp_path / "run", make_loss([1.0, 2.0]), optimizer=make_optimizer())
    assert_allclose(actual.history, expected.history, rtol=0)
    with pytest.raises(ValueError, match="the loss differs"):
        run_with_checkpoint(tmp_path / "run", make_loss([1.0, 3.0]))
