"""Benchmarks: `python benchmarks/run.py [suite ...]`. Run them on an otherwise idle machine."""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

import calibration
import compilation
import embedding
import features
import frames
import gpu
import quality
import speed
import sweep
import tables
from harness import BENCHMARK_DIRECTORY, LIBRARIES, Harness, get_base_name

EXPLICIT_SUITES = [gpu.run_gpu, speed.run_regression]  # These run only when named, or with --tiny.
SYNTHETIC_SUITES = [
    speed.run_steps,
    speed.run_shapes,
    speed.run_predictions,
    speed.run_batches,
    speed.run_scale,
    compilation.run_first_fit,
    compilation.run_bayesian_optimization,
    compilation.run_many_fits,
    calibration.run_small_designs,
    calibration.run_periods,
    embedding.run_embedding,
    frames.run_frames,
    features.run_features,
    sweep.run_sweep,
]
DATA_SUITES = [
    quality.run_quality,
    quality.run_accuracy,
    quality.run_learning_curves,
    quality.run_time_to_target,
    quality.run_minibatch_time_to_target,
    quality.run_applications,
    calibration.run_composite,
    tables.run_tables,
]
SUITES = {suite.__name__.removeprefix("run_"): suite for suite in (*EXPLICIT_SUITES, *SYNTHETIC_SUITES, *DATA_SUITES)}


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:26}{suite.__doc__}" for name, suite in SUITES.items())
        + f"\n\ngpu cases: {' '.join(gpu.CASES)}\nregression cases: {' '.join(speed.REGRESSION_CASES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_option, library_names = parser.add_argument, sorted(set(map(get_base_name, LIBRARIES)))
    add_option("suites", nargs="*", help="default: all except gpu and regression")
    add_option("--peers", type=Path, default=BENCHMARK_DIRECTORY / ".peers", help="directory of peer environments")
    add_option("--data", type=Path, help="directory of the public data sets")
    add_option("--figures", type=Path, help="output directory for plots (default: the working directory)")
    add_option("--baseline", type=Path, help="checkout of another jaxgp version, to time as the library 'baseline'")
    add_option("--libraries", nargs="+", type=str.lower, choices=library_names, help="run only these libraries")
    add_option(
        "--cases",
        nargs="+",
        metavar="PATTERN",
        help="run only these gpu, regression, shapes or features cases, such as 'vfe_*'",
    )
    add_option("--datasets", nargs="+", choices=[*quality.DATASETS, "beijing"], help="run only these data sets")
    add_option("--models", nargs="+", default=quality.ACCURACY_MODELS, help="jaxgp names for the accuracy suite")
    add_option("--timeout", type=float, default=1800, help="seconds per case (default: %(default)s)")
    add_option("--time-limit", type=float, default=460, help="seconds for the gpu suite (default: %(default)s)")
    add_option("--tiny", action="store_true", help="check that the suites run, at tiny sizes and on generated data")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(sorted(unknown))}; expected one of: {', '.join(SUITES)}")
    if options.baseline and not (options.baseline / "jaxgp" / "__init__.py").exists():
        parser.error(f"--baseline={options.baseline} must be a checkout that contains jaxgp/__init__.py")
    if options.data and not options.data.is_dir():
        parser.error(f"--data={options.data} is not a directory")
    if not (options.timeout > 0 and options.time_limit > 0):
        parser.error(f"--timeout={options.timeout} and --time-limit={options.time_limit} must be positive")
    return options


def main():
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    names = options.suites or [name for name, suite in SUITES.items() if options.tiny or suite not in EXPLICIT_SUITES]
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.closing(Harness(options)) as harness:
        if options.tiny:
            options.data = Path(temporary_directory)
        options.figures = options.figures or Path(temporary_directory if options.tiny else ".")
        options.figures.mkdir(parents=True, exist_ok=True)
        for name in names:
            print(f"\n## {name}: {SUITES[name].__doc__}")
            if SUITES[name] in DATA_SUITES and options.data is None:
                print("Skipped: this suite requires --data.")
                continue
            start_time = time.monotonic()
            SUITES[name](harness)
            print(f"Finished {name} in {time.monotonic() - start_time:.0f} s")
    print("", *sorted(harness.versions), sep="\n")
    if harness.failures:
        sys.exit("\n".join(["Failures:", *harness.failures]))


if __name__ == "__main__":
    main()
