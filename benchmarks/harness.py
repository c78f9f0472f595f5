"""Run cases in each library's worker process, check that the results agree, and print them side by side."""

import contextlib
import fnmatch
import importlib.util
import json
import os
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from tiny import shrink_case, write_stand_in_dataset
from worker_process import WorkerError, WorkerProcess

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
ROUND_COUNT = 5
DEFAULT_SETTINGS = {
    "model": "VFE",
    "kernel": "RBF",
    "d": 8,
    "model_count": 0,  # The size of a vmapped batch of models; 0 for one unbatched model.
    "tile_count": 1,  # The data are this many copies of n / tile_count rows.
    "mode": "jit",
    "min_seconds": 1.5,
}
# Settings of the "fit_predict" task. None selects jaxgp's default, or generated data for `path`.
FIT_SETTINGS = dict.fromkeys(["m", "kernel", "seed", "max_steps", "batch_size", "path", "dataset"]) | {
    "task": "fit_predict",
    "model": "SparseGP",
    "standardize": False,
    "omitted_row_count": 0,
}
README_FIT = FIT_SETTINGS | {"n": 2000, "m": 64, "d": 2, "peer_iteration_count": 50}


class Library(NamedTuple):
    module: str
    """The import name. The worker is workers/<module>_worker.py."""
    environment: str | None = None
    """The name of its virtual environment under `--peers`."""
    settings: dict = {}


LIBRARIES = {
    "jaxgp": Library("jaxgp"),
    "jaxgp (direct)": Library("jaxgp", settings={"mode": "direct"}),
    "baseline": Library("jaxgp"),
    "GPflow": Library("gpflow", "gpflow"),
    "GPflow (XLA)": Library("gpflow", "gpflow", {"mode": "xla"}),
    "GPJax": Library("gpjax", "gpjax"),
    "tinygp": Library("tinygp", "gpjax"),
    "GPyTorch": Library("gpytorch", "gpytorch"),
    "BoTorch": Library("botorch", "gpytorch"),
    "GPBoost": Library("gpboost", "gpboost"),
    "scikit-learn": Library("sklearn"),
}
PEERS = ["GPflow", "GPflow (XLA)", "GPJax", "GPyTorch"]


def get_base_name(library):
    """Return the name that `--libraries` selects `library` by: "gpflow" for "GPflow (XLA)"."""
    return library.split()[0].lower()


def format_report(report):
    """Format the time, the peak memory, and the compile time or the test metrics of `report`."""
    peak = f"peak {'≤' if report['peak_is_upper_bound'] else ' '}{report['peak_gib']:5.2f} GiB"
    if "nlpd" not in report:
        return f"{report['seconds'] * 1e3:10.2f} ms   compile {report['compile_seconds']:5.1f} s   {peak}"
    text = "{seconds:10.2f} s    RMSE {rmse:.3f} (raw {raw_rmse:.4g})   NLPD {nlpd:.3f}   coverage {coverage:.1%}"
    details = "   {model_class}, {step_count} steps" if "step_count" in report else ""
    return f"{text}   {peak}{details}".format(**report)


class Harness:
    """The state of one run: the command-line `options`, the library versions, and the failures."""

    def __init__(self, options):
        self.options = options
        self.versions, self.failures = set(), []
        self._missing_libraries = set()
        # With --tiny, all suites share one process per library and evaluate each distinct case once.
        self._shared_workers, self._cached_reports = {}, {}

    def close(self):
        for worker in self._shared_workers.values():
            worker.close()

    def select_libraries(self, libraries):
        """Return those of `libraries` that are installed and that `--libraries` selects."""
        selected = []
        for library in libraries:
            name = get_base_name(library)
            if name not in (self.options.libraries or [name]) or (name == "baseline" and not self.options.baseline):
                continue
            if self._find_interpreter(library):
                selected.append(library)
            elif name not in self._missing_libraries:
                self._missing_libraries.add(name)
                print(f"  {library} is not installed: run benchmarks/install_peers.sh")
        return selected

    def select_cases(self, cases):
        """Return the entries of the dictionary `cases` whose names match a `--cases` pattern."""
        patterns = self.options.cases or ["*"]
        selected = {name: case for name, case in cases.items() if any(fnmatch.fnmatch(name, p) for p in patterns)}
        if not selected:
            self.failures.append(f"--cases {' '.join(patterns)} matches none of: {', '.join(cases)}")
        return selected

    def select_datasets(self, names):
        """Return the path of each data set in `names` that `--datasets` selects, by name."""
        paths = {name: self.options.data / f"{name}.npz" for name in names if name in (self.options.datasets or names)}
        if self.options.tiny:
            for name, path in paths.items():
                write_stand_in_dataset(name, path)
        return paths

    @contextlib.contextmanager
    def open_worker(self, library):
        """Yield a function `(case, timeout=None) -> report` that runs cases in one new process of `library`.

        The report is None if the library does not support the case, or if the case fails.
        """
        script = BENCHMARK_DIRECTORY / "workers" / f"{LIBRARIES[library].module}_worker.py"
        worker = WorkerProcess([self._find_interpreter(library), script], self._build_environment(library))
        if self.options.tiny:
            worker = self._shared_workers.setdefault(get_base_name(library), worker)
        try:
            yield lambda case, timeout=None: self._request_report(worker, library, case, timeout)
        finally:
            if not self.options.tiny:
                worker.close()

    def run_cases(self, library, cases):
        """Return a report or None for each of `cases`, from one new process."""
        if not self.select_libraries([library]):
            return [None] * len(cases)
        with self.open_worker(library) as run_case:
            return [run_case(case) for case in cases]

    def run_case(self, library, case):
        """Return the report of `case` from a new process, or None."""
        return self.run_cases(library, [case])[0]

    def run_alternating(self, workers, case):
        """Time `case` in alternating rounds, so that a change in machine load affects all `workers` equally.

        `workers` maps library names to functions from `open_worker`. Each report has the median time of its rounds.
        """
        rounds = {library: [] for library in workers}
        for round_index in range(ROUND_COUNT):
            for library in list(rounds)[:: -1 if round_index % 2 else 1]:
                if report := workers[library]({"min_seconds": 0.3} | case):
                    rounds[library].append(report)
                else:
                    del rounds[library]
        return {
            library: reports[0] | {"seconds": median(report["seconds"] for report in reports)}
            for library, reports in rounds.items()
        }

    def check_agreement(self, library, case, actual, expected):
        """Return the relative error between two reports' values, and record a failure if it exceeds the tolerance."""
        actual, expected = (np.array(report["values"][: case.get("checked_count")]) for report in (actual, expected))
        error = np.max(np.abs(actual - expected) / np.maximum(np.abs(expected), 1), initial=0)
        # GPyTorch adds jitter only if a factorization fails. GPflow and GPJax clip probit probabilities.
        tolerance = 2e-2 if library == "GPyTorch" or case.get("model") == "probit" else 1e-4
        if not error < tolerance:
            self.failures.append(f"{library} has relative error {error:.1e}, above {tolerance}, on {case}")
        return error

    def print_comparison(self, case, reports):
        """Print and check the reports of one case, by library, and each library's time as a multiple of the first's."""
        reports = {library: report for library, report in reports.items() if report}
        for index, (library, report) in enumerate(reports.items()):
            line = f"  {library:14}{format_report(report)}"
            if index:
                reference_library, reference = next(iter(reports.items()))
                line += f"   {report['seconds'] / reference['seconds']:.2f}× the time of {reference_library}"
                if "values" in report:
                    line += f"   relative error {self.check_agreement(library, case, report, reference):.0e}"
            print(line)

    def compare_libraries(self, peers=PEERS, **case):
        """Time `case` in jaxgp, the baseline and `peers`, each in a new process, and print the comparison."""
        print(", ".join(f"{name}={value}" for name, value in case.items()))
        with self.open_versions() as workers:
            reports = self.run_alternating(workers, case)
        self.print_comparison(case, reports | {peer: self.run_case(peer, case) for peer in peers})

    @contextlib.contextmanager
    def open_versions(self):
        """Yield the workers of jaxgp and of the `--baseline` checkout, if there is one, by library name."""
        with contextlib.ExitStack() as stack:
            libraries = self.select_libraries(["jaxgp", "baseline"])
            yield {library: stack.enter_context(self.open_worker(library)) for library in libraries}

    def _find_interpreter(self, library):
        module, environment, _ = LIBRARIES[library]
        if environment and (interpreter := self.options.peers / environment / "bin" / "python").exists():
            return interpreter
        return sys.executable if module == "jaxgp" or importlib.util.find_spec(module) else None

    def _build_environment(self, library):
        environment = dict(os.environ)
        if LIBRARIES[library].module == "jaxgp":
            checkout = self.options.baseline if library == "baseline" else BENCHMARK_DIRECTORY.parent
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        if self.options.tiny:
            environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        else:
            environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # A persistent cache would hide compile time.
        if self.options.tiny or self.options.baseline:  # Several workers then share one GPU.
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        return environment

    def _request_report(self, worker, library, case, timeout):
        request = DEFAULT_SETTINGS | case | LIBRARIES[library].settings
        if not self.options.tiny:
            return self._send_request(worker, library, request, timeout)
        request = shrink_case(request)
        request.pop("checked_count", None)  # Workers ignore it, so it must not distinguish cases.
        key = get_base_name(library), json.dumps(request, default=str, sort_keys=True)
        if key not in self._cached_reports:
            self._cached_reports[key] = self._send_request(worker, library, request, None)
        return self._cached_reports[key]

    def _send_request(self, worker, library, request, timeout):
        timeout = min(timeout or self.options.timeout, self.options.timeout)
        is_jaxgp = get_base_name(library) == "jaxgp"
        try:
            report = worker.run_case(request, timeout)
        except WorkerError as error:
            reason = f"timeout after {timeout:.0f} s" if str(error) == "timeout" else str(error)
            print(f"  {library:14}failed: {reason}")
            # A peer that exhausts its time or memory at full size is a result, not a failure of the run.
            if is_jaxgp or self.options.tiny or str(error) not in ("timeout", "out of memory"):
                self.failures.append(f"{library} failed on {request}: {reason}\n{error.details}")
            return None
        self.versions.add(worker.version)
        if report is None and is_jaxgp:
            self.failures.append(f"The jaxgp worker does not support {request}")
        return report and report | {"startup_seconds": worker.startup_seconds}
