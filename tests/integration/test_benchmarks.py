import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_allclose
from scipy import stats

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
STARTUP_TIMEOUT = 120
FAULTY_WORKER = """
import os, time
from protocol import run_worker

def run_get_pid(case):
    os.write(1, b"null\\n")  # Output of a native library must not be read as a report.
    return {"pid": os.getpid()}

def run_sleep(case):
    time.sleep(600)

def run_exit(case):
    os._exit(3)

def run_raise(case):
    raise RuntimeError(case.message)

run_worker([run_get_pid, run_sleep, run_exit, run_raise], "1.0")
"""


def run_benchmarks(*arguments):
    command = [sys.executable, BENCHMARK_DIRECTORY / "run.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


def test_tiny_run_completes_every_suite(tmp_path):
    process = run_benchmarks("--tiny", "--peers", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    sources = "".join(path.read_text() for path in BENCHMARK_DIRECTORY.glob("*.py"))
    expected = set(re.findall(r"^def run_(\w+)\(harness\)", sources, re.MULTILINE))
    # A suite prints at least one measurement between its heading and its last line.
    actual = set(re.findall(r"^## (\w+):.*\n(?s:.*?\d\.\d.*?)^Finished \1 ", process.stdout, re.MULTILINE))
    assert "gpu" in expected
    assert actual == expected


def test_tiny_run_fails_if_the_baseline_worker_fails(tmp_path):
    (tmp_path / "jaxgp").mkdir()
    (tmp_path / "jaxgp" / "__init__.py").write_text("raise ImportError('broken checkout')")
    options = ["--baseline", tmp_path, "--libraries", "baseline", "--cases", "exact"]
    process = run_benchmarks("regression", "--tiny", *options)
    assert process.returncode == 1
    assert "ImportError: broken checkout" in process.stderr


@pytest.mark.parametrize(
    ("case", "timeout", "message", "is_restarted"),
    [
        ({"task": "sleep"}, 0.1, "timeout", True),
        ({"task": "exit"}, STARTUP_TIMEOUT, "exited with status 3", True),
        ({"task": "raise", "message": "bad shape"}, STARTUP_TIMEOUT, "RuntimeError: bad shape", True),
        ({"task": "raise", "message": "RESOURCE_EXHAUSTED: 9 GiB"}, STARTUP_TIMEOUT, "out of memory", False),
    ],
)
def test_worker_process_continues_after_a_failed_case(case, timeout, message, is_restarted):
    module = runpy.run_path(str(BENCHMARK_DIRECTORY / "worker_process.py"))
    environment = os.environ | {"PYTHONPATH": str(BENCHMARK_DIRECTORY / "workers")}
    worker = module["WorkerProcess"]([sys.executable, "-c", FAULTY_WORKER], environment)
    try:
        first_pid = worker.run_case({"task": "get_pid"}, STARTUP_TIMEOUT)["pid"]
        with pytest.raises(module["WorkerError"], match=message):
            worker.run_case(case, timeout)
        second_pid = worker.run_case({"task": "get_pid"}, STARTUP_TIMEOUT)["pid"]
        assert (second_pid != first_pid) == is_restarted
        assert worker.run_case({"task": "unsupported"}, STARTUP_TIMEOUT) is None
    finally:
        worker.close()


@pytest.mark.parametrize(("value", "failure_count"), [(100.001, 0), (100.1, 1), (np.nan, 1)])
def test_check_agreement_records_values_that_differ(monkeypatch, value, failure_count):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    harness = runpy.run_path(str(BENCHMARK_DIRECTORY / "harness.py"))["Harness"](options=None)
    harness.check_agreement("GPJax", {}, {"values": [value]}, {"values": [100.0]})
    assert len(harness.failures) == failure_count


@pytest.fixture(scope="module")
def problems():
    return runpy.run_path(str(BENCHMARK_DIRECTORY / "workers" / "problems.py"))


def test_hartmann6_has_its_published_minimum(problems):
    minimizer = np.array([[0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]])
    assert_allclose(problems["evaluate_hartmann6"](minimizer), np.array([-3.32237]), rtol=1e-5)


def test_compute_metrics_matches_scipy(problems):
    mean, y_test, y_train = 3 * np.random.default_rng(0).standard_normal((3, 50))
    variance = np.linspace(1, 9, 50)
    actual = problems["compute_metrics"](mean, variance, y_test, y_train)
    distribution = stats.norm(mean / y_train.std(), np.sqrt(variance) / y_train.std())
    lower, upper = distribution.interval(0.95)
    y_scaled = y_test / y_train.std()
    assert_allclose(actual["nlpd"], -distribution.logpdf(y_scaled).mean(), rtol=1e-12)
    assert_allclose(actual["rmse"], np.linalg.norm(y_scaled - distribution.mean()) / np.sqrt(50), rtol=1e-12)
    assert actual["coverage"] == np.mean((lower <= y_scaled) & (y_scaled <= upper))
