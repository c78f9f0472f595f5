"""Suites for default fits on small designs, of composite kernels, and on periodic data."""

from tiny import write_stand_in_series

SEED_COUNT = 20
SMALL_DESIGNS = [
    ("hartmann6", 5),
    ("hartmann6", 10),
    ("hartmann6", 30),
    ("borehole", 10),
    ("borehole", 20),
    ("friedman", 20),
    ("ackley", 15),
    ("branin", 10),
    ("otl_circuit", 15),
]
SMALL_DESIGN_METHODS = {
    "default": ("jaxgp", {}),
    "averaged": ("jaxgp", {"is_averaged": True}),
    "priors=False": ("jaxgp", {"priors": False}),
    "BoTorch": ("BoTorch", {}),
}
CO2_EXPRESSIONS = [
    "RBF + RBF * Periodic + RationalQuadratic",
    "RBF + Periodic + RationalQuadratic",
    "RBF + RBF * Periodic + Matern32",
    "RBF + RBF * Periodic + RBF",
    "RBF + Periodic + Matern32",
    "Polynomial + Periodic + Matern32",
    "RBF + Periodic",
]
UNITS_PER_YEAR = {"years": 1, "days": 365.25, "Unix seconds": 365.25 * 86400}
PERIOD_TOLERANCE = 0.01


def run_small_designs(harness):
    """Median 95% coverage and NLPD of default fits to a few random points of test functions, against BoTorch."""
    designs, seed_count = (SMALL_DESIGNS[1:2], 1) if harness.options.tiny else (SMALL_DESIGNS, SEED_COUNT)
    base_case = {"task": "small_design", "seed_count": seed_count, "test_row_count": 512, "max_steps": None}
    cases = [base_case | {"function": name, "n": n, "priors": True, "is_averaged": False} for name, n in designs]
    print(" " * 14 + "".join(f"{f'{name}, {n}':>17}" for name, n in designs))
    for label, (library, settings) in SMALL_DESIGN_METHODS.items():
        if harness.options.tiny and "priors" in settings:  # It would compile a second model.
            continue
        if all(reports := harness.run_cases(library, [case | settings for case in cases])):
            print(f"{label:14}" + "".join("{coverage:9.1%}{nlpd:8.3g}".format(**report) for report in reports))


def run_periods(harness):
    """Random periods, of 2.5 to 200 cycles across the data, that default fits recover to within 1%."""
    seed_count = 1 if harness.options.tiny else SEED_COUNT
    base_case = {"task": "period_recovery", "n": 500, "seed_count": seed_count, "max_steps": None}
    cases = {
        "on a trend, with a second harmonic": base_case | {"expression": "RBF + Periodic", "is_sinusoid": False},
        "plain sinusoids": base_case | {"expression": "Periodic", "is_sinusoid": True},
    }
    cases = dict(list(cases.items())[: 1 if harness.options.tiny else None])
    for (label, case), report in zip(cases.items(), harness.run_cases("jaxgp", list(cases.values())), strict=True):
        if report:
            errors = report["relative_errors"]
            recovered_count = sum(error < PERIOD_TOLERANCE for error in errors)
            print(f"{case['expression']}, {label}: {recovered_count} of {len(errors)}, largest error {max(errors):.2%}")


def run_composite(harness):
    """Kernel expressions with no starting values: co2's last ten years, in three units, and Melbourne's year."""
    is_tiny = harness.options.tiny
    rows = [(expression, "years") for expression in CO2_EXPRESSIONS]
    rows[1:1] = [(CO2_EXPRESSIONS[0], unit) for unit in list(UNITS_PER_YEAR)[1:]]
    for path in harness.select_datasets(["co2"]).values():
        with harness.open_worker("jaxgp") as run_case:
            for expression, unit in rows[-1:] if is_tiny else rows:
                case = {"expression": expression, "units_per_year": UNITS_PER_YEAR[unit], "max_steps": None}
                if report := run_case(case | {"task": "co2_forecast", "path": path}):
                    text = "RMSE {rmse:.2f} ppm   coverage {coverage:4.0%}   period {period:.4f} years "
                    print(f"co2, {expression:42}{unit:14}{text.format(**report)}")
    if "melbourne" in (harness.options.datasets or ["melbourne"]):
        path = harness.options.data / "melbourne_daily_min_temp.csv"
        if is_tiny:
            write_stand_in_series(path)
        case = {"task": "seasonal_period", "expression": "RBF + Periodic", "path": path, "max_steps": None}
        if report := harness.run_case("jaxgp", case):
            print("melbourne, RBF + Periodic: period {period:.2f} days, by {model_class}".format(**report))
