"""`--tiny`: reduced case sizes and generated stand-in data sets, which check that the suites run."""

import numpy as np

# Equal sizes let cases share compiled programs.
MAX_SETTINGS = {
    "n": 48,
    "m": 4,
    "test_row_count": 48,
    "model_count": 2,
    "tile_count": 2,
    "batch_size": 16,
    "peer_iteration_count": 2,
    "epoch_count": 1,
    "iteration_count": 1,
    "candidate_count": 16,
}
FIXED_SETTINGS = {"d": 2, "max_steps": 2, "min_seconds": 0}


def shrink_case(case):
    """Return `case` with each setting limited to `MAX_SETTINGS` or replaced from `FIXED_SETTINGS`."""
    limited = {name: min(case[name], limit) for name, limit in MAX_SETTINGS.items() if case.get(name) is not None}
    return case | limited | FIXED_SETTINGS


def write_stand_in_dataset(name, path):
    """Write random data that have the keys and column counts that the suites require of the data set `name`."""
    rng, row_count = np.random.default_rng(0), 2 * MAX_SETTINGS["n"]
    X = rng.uniform(0, 30, (row_count, 1 if name in ("snelson", "mcycle", "co2") else FIXED_SETTINGS["d"]))
    y = np.sin(X[:, 0] / 5) + 0.1 * rng.standard_normal(row_count)
    np.savez(
        path,
        X=X,
        y=np.sign(y) if name == "banana" else y,
        is_test=np.arange(row_count) % 2 == 1,
        Y=np.exp(y[:, None] + 0.1 * rng.standard_normal((row_count, 3))),
        Y_names=["Cd", "Ni", "Zn"],
    )


def write_stand_in_series(path):
    """Write a CSV file of dates and values."""
    days = np.arange(MAX_SETTINGS["n"])
    rows = np.column_stack([days.astype("datetime64[D]").astype(str), np.sin(days / 5) + 0.1 * np.sin(days**2)])
    np.savetxt(path, rows, "%s", delimiter=",", header="Date,Value", comments="")
