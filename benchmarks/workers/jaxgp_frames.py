"""jaxgp's task for data frames."""

import importlib
import importlib.util

import numpy as np
from protocol import Operation

import jaxgp as gp


def prepare_encode_frame(case):
    """Select one random row, which validates and encodes all rows and does little else."""
    if importlib.util.find_spec(case.frame_library) is None:
        return None
    rng = np.random.default_rng(0)
    times = np.datetime64("2020-01-01", "ms") + np.arange(case.n) * np.timedelta64(1, "m")
    columns = {f"x{index}": rng.standard_normal(case.n) for index in range(4)} | {
        "direction": rng.choice(["NE", "NW", "SE", "calm"], case.n),
        "station": rng.choice([f"station {index}" for index in range(1000)], case.n),
        "is_holiday": rng.uniform(size=case.n) < 0.1,
        "time": np.datetime_as_string(times, "s") if case.has_text_dates else times,
    }
    library = importlib.import_module(case.frame_library)
    frame = library.table(columns) if case.frame_library == "pyarrow" else library.DataFrame(columns)
    return Operation(lambda: gp.inducing.random(frame, 1).block_until_ready())


TASKS = [prepare_encode_frame]
