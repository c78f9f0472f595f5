"""The GPU suite."""

import time

from harness import FIT_SETTINGS, README_FIT, format_report

MAX_CASE_SECONDS = 120
# Each library's weight in the division of the remaining time limit. jaxgp runs the most cases.
TIME_WEIGHTS = {"jaxgp": 3, "baseline": 3, "GPJax": 1, "GPyTorch": 1}
GRADIENT = {"task": "gradient", "min_seconds": 0.5}
# In order of priority, because the time limit skips the last cases.
CASES = {
    "vfe_m512": GRADIENT | {"n": 2**20, "m": 512},
    "vmap_256": GRADIENT | {"model_count": 256, "n": 4096, "m": 128, "d": 4},
    "vfe_m1024": GRADIENT | {"n": 2**20, "m": 1024},
    "vfe_m2048": GRADIENT | {"n": 2**17, "m": 2048},
    "vfe_n2000": GRADIENT | {"n": 2000, "m": 128},
    "vfe_n50000": GRADIENT | {"n": 50_000, "m": 256},
    "matern": GRADIENT | {"kernel": "Matern52", "n": 300_007, "m": 211, "d": 13},
    "fitc": GRADIENT | {"model": "FITC", "n": 2**20, "m": 512},
    "exact": GRADIENT | {"model": "exact", "n": 8192, "m": 1},
    "svgp": GRADIENT | {"model": "SVGP", "n": 1024, "m": 512},
    "predict": {"task": "predict", "n": 5000, "m": 256, "test_row_count": 10**6, "min_seconds": 0.5},
    "fit_readme": README_FIT,
    "fit_kin40k": FIT_SETTINGS | {"n": 36_000, "m": 512, "d": 8, "peer_iteration_count": 200},
    "vfe_n1e8": GRADIENT | {"n": 10**8, "m": 512, "tile_count": 100},
}


def run_gpu(harness):
    """Steps, predictions and complete fits for one GPU, in one process per library and within --time-limit."""
    cases = harness.select_cases(CASES)
    if "fit_kin40k" in cases:
        if path := harness.options.data and harness.select_datasets(["kin40k"]).get("kin40k"):
            cases["fit_kin40k"] = cases["fit_kin40k"] | {"path": path}
        else:
            print("fit_kin40k uses generated data with the shape of kin40k. Pass --data for the real data set.")
    libraries = harness.select_libraries(TIME_WEIGHTS)
    reports = {name: {} for name in cases}
    suite_deadline = time.monotonic() + harness.options.time_limit
    for index, library in enumerate(libraries):
        fraction = TIME_WEIGHTS[library] / sum(TIME_WEIGHTS[name] for name in libraries[index:])
        deadline = time.monotonic() + fraction * (suite_deadline - time.monotonic())
        with harness.open_worker(library) as run_case:
            for name, case in cases.items():
                if "tile_count" in case and library not in ("jaxgp", "baseline"):
                    continue  # The peers allocate n × m arrays, which no GPU can hold at this size.
                print(f"{name:12}", end="")
                remaining_seconds = deadline - time.monotonic()
                if remaining_seconds < 1 and not harness.options.tiny:
                    print(f"  {library:14}skipped: --time-limit={harness.options.time_limit:g} is exhausted")
                elif report := run_case(case, min(remaining_seconds, MAX_CASE_SECONDS)):
                    reports[name][library] = report
                    print(f"  {library:14}{format_report(report)}")
                else:
                    print(f"  {library:14}no result")
    print("\nSide by side. A peak marked ≤ is that of an earlier case in the same process.")
    for name, case in cases.items():
        print(f"{name}: " + ", ".join(f"{key}={case[key]}" for key in ("n", "m", "d") if key in case))
        harness.print_comparison(case, reports[name])
