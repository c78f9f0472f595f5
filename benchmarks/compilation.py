"""Suites in which compilation dominates: first fits, and refits at new row counts."""

from statistics import median

from harness import README_FIT

FIRST_FIT_SIZES = [(2000, 64, 2), (200, 15, 1), (5000, 128, 5)]


def run_first_fit(harness):
    """A first fit and prediction after imports, then a refit with one row fewer, against GPflow's SGPR."""
    for n, m, d in FIRST_FIT_SIZES:
        case = README_FIT | {"n": n, "m": m, "d": d}
        cases = {"first fit": case, "refit with n - 1": case | {"omitted_row_count": 1}}
        libraries = harness.select_libraries(["jaxgp", "baseline", "GPflow"])
        reports = {library: harness.run_cases(library, list(cases.values())) for library in libraries}
        for index, (name, case) in enumerate(cases.items()):
            print(f"n={n}, m={m}, d={d}: {name}")
            harness.print_comparison(case, {library: reports[library][index] for library in libraries})
        startups = [f"{library} {first['startup_seconds']:.1f} s" for library, (first, _) in reports.items() if first]
        print(f"  Interpreter startup and imports, excluded above: {', '.join(startups)}")


def run_bayesian_optimization(harness):
    """40 iterations on Hartmann-6 (minimum -3.322), refitting at each, against BoTorch. One process per seed."""
    case = {"task": "bayesian_optimization", "iteration_count": 40, "candidate_count": 2048}
    seeds, median_seconds = range(1 if harness.options.tiny else 3), {}
    for library in harness.select_libraries(["jaxgp", "baseline", "BoTorch"]):
        reports = []
        for seed in seeds:
            if report := harness.run_case(library, case | {"seed": seed}):
                reports.append(report)
                line = f"  {library:14}seed {seed}{report['seconds']:8.1f} s   best value {report['best_value']:.3f}"
                count = report.get("compiled_iteration_count")
                print(line if count is None else f"{line}   compiled in {count} iterations")
        if reports:
            median_seconds[library], best_value = (median(r[key] for r in reports) for key in ("seconds", "best_value"))
            line = f"  {library:14}median{median_seconds[library]:8.1f} s   best value {best_value:.3f}"
            if library != "jaxgp" and "jaxgp" in median_seconds:
                line += f"   {median_seconds[library] / median_seconds['jaxgp']:.2f}× the time of jaxgp"
            print(line)


def run_many_fits(harness):
    """Memory maps and RSS over 1,000 fits at different n in one process. Every tenth has a new optax object."""
    fit_count, report_interval = (1, 1) if harness.options.tiny else (1000, 50)
    case = {"task": "many_fits", "n": 100, "m": 8, "d": 2, "max_steps": 20}
    for library in harness.select_libraries(["jaxgp"]):
        with harness.open_worker(library) as run_case:
            for start in range(0, fit_count, report_interval):
                stop = start + report_interval
                if not (report := run_case(case | {"indices": list(range(start, stop))})):
                    break
                template = "{seconds:7.1f} s   {map_count} memory maps   RSS {resident_gib:.2f} GiB"
                print(f"  fits {start + 1:4} to {stop:4}{template.format(**report)}")
