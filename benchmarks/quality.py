"""Suites on public data: the accuracy of default fits, and the time to reach a target accuracy."""

from statistics import geometric_mean

import numpy as np
from harness import FIT_SETTINGS
from tiny import write_stand_in_series

# Test NLPD of VFE with m = 128 on standardized data, after 500 L-BFGS evaluations from a tuned initialization.
REFERENCE_NLPD = {
    "kin40k": -0.012,
    "elevators": 0.419,
    "pol": -0.417,
    "protein": 1.017,
    "bike": -2.084,
    "keggdirected": -0.959,
    "pumadyn32nm": -0.145,
}
SCALING_DATASETS = ["power", "naval", "concrete"]
ACCURACY_DATASETS = [*REFERENCE_NLPD, *SCALING_DATASETS, "satellite"]
APPLICATION_DATASETS = ["snelson", "banana", "mcycle", "jura", "co2"]
DATASETS = [*ACCURACY_DATASETS, *APPLICATION_DATASETS, "field", "large_field", "melbourne"]
ACCURACY_MODELS = ["select_model"]
NLPD_TOLERANCE = 0.01
ITERATION_COUNTS = (8, 32, 128)


def run_quality(harness):
    """Test NLPD of the default fit on raw data (RBF, m = 128), in units of the targets' standard deviation."""
    case = FIT_SETTINGS | {"m": 128, "kernel": "RBF"}
    for name, path in harness.select_datasets(REFERENCE_NLPD).items():
        if all(reports := harness.run_cases("jaxgp", [case | {"path": path, "seed": seed} for seed in range(3)])):
            nlpd, steps, seconds = (np.array([r[key] for r in reports]) for key in ("nlpd", "step_count", "seconds"))
            print(f"{name:14}{nlpd.round(3)}  reference {REFERENCE_NLPD[name]}  steps {steps}  {seconds.round()} s")
    for name, path in harness.select_datasets(SCALING_DATASETS).items():
        cases = [case | {"path": path, "standardize": standardize} for standardize in (False, True)]
        if all(reports := harness.run_cases("jaxgp", cases)):
            print(f"{name:14}raw {reports[0]['nlpd']:.3f}  standardized {reports[1]['nlpd']:.3f}")


def run_accuracy(harness):
    """Time, RMSE, NLPD and 95% coverage of each of --models on raw data, against GPBoost's Vecchia GP."""
    for name, path in harness.select_datasets(ACCURACY_DATASETS).items():
        print(name)
        case = FIT_SETTINGS | {"dataset": name, "path": path}
        reports = {model: harness.run_case("jaxgp", case | {"model": model}) for model in harness.options.models}
        harness.print_comparison(
            case, reports | {peer: harness.run_case(peer, case) for peer in ("baseline", "GPBoost")}
        )
    for label, case in list_field_cases(harness):
        print(label)
        for model in harness.options.models:
            if report := harness.run_case("jaxgp", FIT_SETTINGS | case | {"model": model}):
                print(f"  {model:14}{format_field_report(report)}")


def list_field_cases(harness):
    """Yield `(label, case)` for the generated fields and the gaps in Melbourne's daily temperatures."""
    selected = harness.options.datasets or DATASETS
    if "field" in selected:
        yield "field, against kriging with the true parameters", {"task": "field", "n": 5000, "test_row_count": 1000}
    if "large_field" in selected:
        for n in (250_000, 1_000_000):
            yield f"large_field, n = {n:,}", {"task": "large_field", "n": n, "test_row_count": 10_000}
    if "melbourne" in selected:
        path = harness.options.data / "melbourne_daily_min_temp.csv"
        if harness.options.tiny:
            write_stand_in_series(path)
        for length in (1, 7, 30):
            case = {"task": "gap_filling", "path": path, "gap_length": length}
            yield f"melbourne, gaps of {length} days, against np.interp", case


def format_field_report(report):
    parts = [f"{report['seconds']:10.2f} s    RMSE {report['rmse']:.4f}"]
    if "reference_rmse" in report:
        parts.append(f"reference {report['reference_rmse']:.4f}")
    if "latent_coverage" in report:
        parts.append(f"latent coverage {report['latent_coverage']:.1%}")
    parts += [f"peak {report['peak_gib']:.2f} GiB", report["description"]]
    return "   ".join(parts + ["insufficient_inducing"] * report["insufficient_inducing"])


def measure_time_to_target(harness, name, case):
    """Return the speedup over GPflow, or None if a result is missing.

    Fits are deterministic, so one process searches for the `max_steps` that reaches the target, and a new process
    times that fit. Without GPflow, the target is `REFERENCE_NLPD`. The speedup is 0 if jaxgp misses the target.
    """
    case = FIT_SETTINGS | {"kernel": "RBF"} | case
    peer_report = harness.run_case("GPflow", case | {"task": "learning_curve"})
    peer_seconds, peer_nlpd = peer_report["curve"][-1] if peer_report else (None, REFERENCE_NLPD[name])
    target_nlpd = peer_nlpd + NLPD_TOLERANCE
    search = harness.run_case("jaxgp", case | {"task": "step_search", "target_nlpd": target_nlpd})
    if not (report := search and harness.run_case("jaxgp", case | {"max_steps": search["max_steps"]})):
        return None
    line = f"{name:14}jaxgp {report['nlpd']:.3f} in {report['fit_seconds']:.1f} s ({report['step_count']} steps)"
    if not peer_report:
        print(f"{line}  reference {peer_nlpd:.3f}")
        return None
    speedup = peer_seconds / report["fit_seconds"] if report["nlpd"] <= target_nlpd else 0
    print(f"{line}  GPflow {peer_nlpd:.3f} in {peer_seconds:.1f} s  speedup {speedup:.1f}×")
    return speedup


def run_learning_curves(harness):
    """Test NLPD against seconds on pol (Matérn-5/2, m = 256), with each point a complete fit in a new process."""
    import matplotlib.pyplot as plt

    figure, ax = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    for path in harness.select_datasets(["pol"]).values():
        for library in harness.select_libraries(["jaxgp", "GPflow", "GPJax", "GPyTorch"]):
            budgets = ({"max_steps": count, "peer_iteration_count": count} for count in ITERATION_COUNTS)
            reports = [harness.run_case(library, FIT_SETTINGS | {"m": 256, "path": path} | case) for case in budgets]
            if points := [(report["fit_seconds"], report["nlpd"]) for report in reports if report]:
                print(f"  {library:14}" + "   ".join("{:.1f} s, NLPD {:.3f}".format(*point) for point in points))
                ax.plot(*np.transpose(points), "o-", label=library)
                ax.legend(frameon=False)
    ax.set(xlabel="seconds, with initialization and compilation", ylabel="test NLPD (lower is better)", xlim=0)
    figure.savefig(harness.options.figures / "learning_curves.png", dpi=110)


def run_time_to_target(harness):
    """Time to the test NLPD of GPflow's SGPR (m = 256, 200 iterations), initialization and compilation included."""
    case, paths = {"m": 256, "max_steps": 1000, "peer_iteration_count": 200}, harness.select_datasets(REFERENCE_NLPD)
    speedups = [measure_time_to_target(harness, name, case | {"path": path}) for name, path in paths.items()]
    if speedups and None not in speedups:
        print(f"geometric mean {geometric_mean(speedups) if all(speedups) else 0:.1f}×")


def run_minibatch_time_to_target(harness):
    """Time to the test NLPD of GPflow's SVGP on kin40k after 20 epochs (m = 512, batches of 1,024)."""
    case = {"model": "VariationalGP", "m": 512, "batch_size": 1024, "max_steps": 10_000, "epoch_count": 20}
    for name, path in harness.select_datasets(["kin40k"]).items():
        measure_time_to_target(harness, name, case | {"path": path})


def run_applications(harness):
    """Regression, classification, heteroscedastic noise, correlated outputs and a composite kernel."""
    for name, path in harness.select_datasets(APPLICATION_DATASETS).items():
        if report := harness.run_case("jaxgp", {"task": "application", "dataset": name, "path": path}):
            print(f"{name:10}{report['summary']}")
