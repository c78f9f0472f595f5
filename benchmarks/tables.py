"""The suite on tables: CSV files as pandas reads them, and several targets."""

from statistics import median

import numpy as np
from harness import ROUND_COUNT
from tiny import MAX_SETTINGS

TARGET_COUNT = 8
CSV_FILES = {"melbourne": "melbourne_daily_min_temp.csv", "beijing": "beijing_pm25.csv"}


def run_tables(harness):
    """Melbourne and Beijing as pandas reads them, and a VFE step with eight targets against one."""
    for name, file_name in CSV_FILES.items():
        if name not in (harness.options.datasets or CSV_FILES):
            continue
        path = harness.options.data / file_name
        if harness.options.tiny:
            path = write_stand_in_table(name, path.with_stem(f"{name}_table"))
        if report := harness.run_case("jaxgp", {"task": f"{name}_table", "path": path, "max_steps": None}):
            print(format_table_report(name, report))
    compare_target_counts(harness)


def format_table_report(name, report):
    template = (
        "{name:10}{seconds:7.1f} s   RMSE {rmse:.2f}   {reference} {reference_rmse:.2f}   coverage {coverage:.1%}   "
        "lowest interval limit {lowest_limit:.2f}   {model_class}"
    )
    return template.format(name=name, **report)


def compare_target_counts(harness):
    """Time both steps in alternating rounds, so that a change in machine load affects them equally."""
    if not harness.select_libraries(["jaxgp"]):
        return
    case, seconds = {"task": "target_gradient", "n": 50_000, "m": 256}, {1: [], TARGET_COUNT: []}
    with harness.open_worker("jaxgp") as run_single, harness.open_worker("jaxgp") as run_multiple:
        for _ in range(ROUND_COUNT):
            for count, run_case in zip(seconds, (run_single, run_multiple), strict=True):
                if not (report := run_case(case | {"target_count": count})):
                    return
                seconds[count].append(report["seconds"])
    single, multiple = (1e3 * median(values) for values in seconds.values())
    print(
        f"VFE value and gradient, n = {case['n']:,}, m = {case['m']}: 1 target {single:.0f} ms, "
        f"{TARGET_COUNT} targets {multiple:.0f} ms, {multiple / single:.2f}×"
    )


def write_stand_in_table(name, path):
    """Write a CSV file with the column types of the data set `name`, and return `path`."""
    index = np.arange(MAX_SETTINGS["n"])
    values = np.exp(np.sin(index / 5) + 0.1 * np.sin(index**2)).round(3)
    if name == "melbourne":
        columns = {"Date": (30 * index).astype("datetime64[D]"), "Temp": values}
    else:
        columns = {"No": index, "pm2.5": np.where(index % 9, values, np.nan), "cbwd": np.where(index % 2, "NW", "SE")}
    rows = np.column_stack([column.astype(str) for column in columns.values()])
    np.savetxt(path, rows, "%s", delimiter=",", header=",".join(columns), comments="")
    return path
