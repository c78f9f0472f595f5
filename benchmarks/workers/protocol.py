"""The worker side of the harness protocol, and timing.

A worker runs as `python <library>_worker.py` in that library's environment. It prints its version, then reads one
JSON case per line of stdin and prints one JSON report for each. A task is a function of the case. `prepare_<task>`
returns an `Operation` to time repeatedly, and `run_<task>` returns a finished report. Either returns None if the
library does not support the case.
"""

import gc
import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

MAX_CALL_COUNT = 5000


class Operation(NamedTuple):
    """A call to time."""

    run: Callable
    summarize: Callable = lambda result: []
    """Maps the result of `run` to the scalars that all libraries must agree on."""
    batch_size: int = 1
    """The number of copies of the operation that one call evaluates. Reported times are per copy."""


def time_call(function, *arguments):
    """Return the seconds that `function(*arguments)` takes, and its result."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def measure_time(operation, min_seconds, is_compiled):
    """Report the median time of calls that total `min_seconds`, after one untimed call unless `is_compiled`."""
    first_seconds = 0 if is_compiled else time_call(operation.run)[0]
    durations = []
    while not durations or (sum(durations) < min_seconds and len(durations) < MAX_CALL_COUNT):
        result = None  # Exclude the previous result from the peak memory of the next call.
        seconds, result = time_call(operation.run)
        durations.append(seconds)
    seconds = float(np.median(durations))
    return {
        "seconds": seconds / operation.batch_size,
        "compile_seconds": max(first_seconds - seconds, 0),
        "values": [float(np.asarray(value)) for value in operation.summarize(result)],
    }


def get_peak_resident_bytes():
    """Return the peak resident set size of this process."""
    if sys.platform == "linux":  # There, ru_maxrss includes the peak of the parent process.
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmHWM"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_worker(tasks, version, get_peak_device_bytes=lambda: None, reset_peak_device_bytes=lambda: None):
    """Answer cases from stdin until it closes. An exception in a task is reported and ends only that case."""
    tasks = {task.__name__.partition("_")[2]: task for task in tasks}
    # Native libraries print to file descriptor 1, so reports use a duplicate of it.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print(json.dumps({"version": version}), file=output, flush=True)

    def get_peak_bytes():
        return get_peak_device_bytes() or get_peak_resident_bytes()

    previous_request, outcome = None, None
    for request in sys.stdin:
        case = SimpleNamespace(**json.loads(request))
        # A repeated request reuses the compiled operation, so alternating rounds compile once.
        is_compiled = request == previous_request and isinstance(outcome, Operation)
        previous_request = request
        try:
            if not is_compiled:
                outcome = None
                gc.collect()
                reset_peak_device_bytes()
                previous_peak = get_peak_bytes()
                outcome = tasks[case.task](case) if case.task in tasks else None
            report = measure_time(outcome, case.min_seconds, is_compiled) if isinstance(outcome, Operation) else outcome
            if report is not None:
                peak = get_peak_bytes()
                # A peak that cannot be reset and did not increase belongs to an earlier case.
                report = {"peak_gib": peak / 2**30, "peak_is_upper_bound": peak <= previous_peak} | report
        except Exception as error:
            outcome = None
            report = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
        print(json.dumps(report), file=output, flush=True)
