"""Suites that time single operations on synthetic data."""

from harness import PEERS

GRADIENT = {"task": "gradient", "n": 50_000, "m": 256}
REGRESSION_CASES = {
    **{f"vfe_m{m}": GRADIENT | {"m": m} for m in (128, 256, 512)},
    **{f"matern_d{d}": GRADIENT | {"kernel": "Matern52", "m": 128, "d": d} for d in (1, 3, 40)},
    "fitc": GRADIENT | {"model": "FITC"},
    "svgp": GRADIENT | {"model": "SVGP", "n": 1024, "m": 512},
    "exact": GRADIENT | {"model": "exact", "n": 2000, "m": 1},
    "predict": {"task": "predict", "n": 5000, "m": 256, "test_row_count": 100_000},
}
SHAPE_CASES = {
    # Kuu is nearly singular here too, so the gradient in Z depends on the jitter, which GPyTorch omits.
    "vfe": {"n": 70_001, "m": 300, "d": 5, "checked_count": 1},
    "fitc": {"model": "FITC", "n": 50_021, "m": 200, "d": 11},
    "matern52_d40": {"kernel": "Matern52", "n": 9001, "m": 90, "d": 40},
    "matern52_d1": {"kernel": "Matern52", "n": 5003, "m": 97, "d": 1},
    "matern32_d100": {"kernel": "Matern32", "n": 50_021, "m": 150, "d": 100},
    "matern12_d2": {"kernel": "Matern12", "n": 200_003, "m": 61, "d": 2},
}


def count_checked_values(d):
    """With d = 1, Kuu is singular and the gradient in Z depends on the jitter, so only the objective is compared."""
    return 1 if d == 1 else 2


def run_regression(harness):
    """The main steps against the --baseline checkout, in alternating rounds."""
    with harness.open_versions() as workers:
        for name, case in harness.select_cases(REGRESSION_CASES).items():
            print(name)
            case = case | {"checked_count": count_checked_values(case.get("d"))}
            harness.print_comparison(case, harness.run_alternating(workers, case))


def run_steps(harness):
    """Value and gradient, against every peer that implements the objective."""
    for n, m in [(2000, 128), (50_000, 128), (50_000, 256), (50_000, 512), (20_000, 1024)]:
        harness.compare_libraries(task="gradient", n=n, m=m)
    harness.compare_libraries([*PEERS, "tinygp"], task="gradient", model="exact", n=2000, m=1)
    harness.compare_libraries(task="gradient", model="SVGP", n=1024, m=512)


def run_shapes(harness):
    """Value and gradient at sizes that were not used for tuning."""
    for case in harness.select_cases(SHAPE_CASES).values():
        harness.compare_libraries(**{"task": "gradient", "checked_count": count_checked_values(case["d"])} | case)


def run_predictions(harness):
    """Mean and variance from a cached posterior."""
    for row_count in (100_000, 1):
        harness.compare_libraries(["jaxgp (direct)", *PEERS], task="predict", n=5000, m=256, test_row_count=row_count)
    for m in (256, 1024):
        harness.compare_libraries([], task="mean", mode="direct", n=5000, m=m, test_row_count=100_000)


def run_batches(harness):
    """Many models under vmap."""
    harness.compare_libraries(["GPJax"], task="gradient", model_count=256, n=4096, m=128, d=4)
    harness.compare_libraries(["GPJax"], task="gradient", model_count=1024, n=1024, m=32, d=4)
    print("64 complete fits, n=200, m=15")
    for library in ("jaxgp", "baseline", "GPJax"):
        if report := harness.run_case(library, {"task": "vmapped_fits", "model_count": 64, "n": 200, "m": 15, "d": 1}):
            template = "first call {first_seconds:.2f} s   second call {seconds:.3f} s   mean loss {loss:.3f}"
            print(f"  {library:14}{template.format(**report)}")


def run_scale(harness):
    """Peak memory, scaling with n, and data on disk."""
    for n in (10**5, 10**6, 10**7):
        harness.compare_libraries([], task="gradient", n=n, m=64, d=4)
    for case in (
        {"task": "gradient_and_predict", "n": 3_000_000, "m": 256},
        {"task": "gradient_on_disk", "n": 50_000_000, "m": 64, "d": 4},
    ):
        if report := harness.run_case("jaxgp", case):
            print(f"{case}: {report['seconds']:.1f} s, peak {report['peak_gib']:.2f} GiB")
