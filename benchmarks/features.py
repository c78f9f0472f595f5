"""Operations that no peer has in the same form: each through every interface, with its growth in n."""

SMALL_ROW_COUNT, LARGE_ROW_COUNT = 211, 100_003
# (operation, model, large row count). Exact and iterative work gets fewer rows.
CASES = [
    ("gradient", "Vecchia", LARGE_ROW_COUNT),
    ("predict", "Vecchia", 20_011),
    ("gradient, weights", "VFE", LARGE_ROW_COUNT),
    ("gradient, 8 targets", "VFE", LARGE_ROW_COUNT),
    ("condition, 8 targets", "VFE", LARGE_ROW_COUNT),
    ("predict, 8 targets", "VFE", LARGE_ROW_COUNT),
    ("gradient, derivatives", "VFE", 20_011),
    ("predict_gradient", "VFE", LARGE_ROW_COUNT),
    ("predict_component", "VFE", LARGE_ROW_COUNT),
    ("sample_functions, linear", "VFE", 20_011),
    ("interval, Binomial", "SVGP", 2003),
    ("interval, Gamma", "SVGP", 2003),
    ("from_data, periodic", "VFE", LARGE_ROW_COUNT),
    ("average_hyperparameters", "VFE", 5003),
    ("GPRegressor", "VFE", 20_011),
]
COLUMNS = ["small direct", "small jit", "small vmap", "large direct", "large jit"]


def run_features(harness):
    """Each operation's first call in seconds and later calls in ms, on small and large data, and its growth."""
    print(f"{'':34}" + "".join(f"{column:>18}" for column in COLUMNS) + "   10× rows   peak GiB")
    for operation, model, row_count in CASES[: 1 if harness.options.tiny else None]:
        label = f"{operation}, {model}" if model == "Vecchia" else operation
        if harness.options.cases and label not in harness.options.cases:
            continue
        base = {"task": "feature", "operation": operation, "model": model, "m": 97, "d": 3, "min_seconds": 0.2}
        small = [base | {"n": SMALL_ROW_COUNT, "m": 23, "mode": mode} for mode in ("direct", "jit", "vmap")]
        large = [base | {"n": row_count, "mode": mode} for mode in ("direct", "jit")]
        cases = [*small, *large, base | {"n": row_count // 10, "mode": "direct"}]
        if operation == "GPRegressor":  # An estimator cannot be traced.
            cases = [case if case["mode"] == "direct" else None for case in cases]
        with harness.open_worker("jaxgp") as run_case:
            *reports, tenth = [case and run_case(case) for case in cases]
        cells = [
            f"{r['compile_seconds'] + r['seconds']:6.1f} s{r['seconds'] * 1e3:7.0f} ms" if r else "" for r in reports
        ]
        line = f"  {label:32}" + "".join(f"{cell:>18}" for cell in cells)
        if tenth and reports[3]:
            line += f"{reports[3]['seconds'] / tenth['seconds']:10.1f}×{tenth['peak_gib']:11.2f}"
        print(line)
