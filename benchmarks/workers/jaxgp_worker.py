"""jaxgp's worker. Its tasks are the `TASKS` of the other jaxgp_*.py modules in this directory."""

import importlib
from pathlib import Path

import jax
from protocol import run_worker

import jaxgp as gp

DEVICE = jax.devices()[0]
MODULE_NAMES = sorted({path.stem for path in Path(__file__).parent.glob("jaxgp_*.py")} - {Path(__file__).stem})

run_worker(
    [task for name in MODULE_NAMES for task in importlib.import_module(name).TASKS],
    f"jaxgp from {Path(gp.__file__).parents[1]} on JAX {jax.__version__} ({DEVICE.device_kind})",
    lambda: (DEVICE.memory_stats() or {}).get("peak_bytes_in_use"),
)
