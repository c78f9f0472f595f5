"""Matplotlib plots. Each function draws on `ax`, or on a new figure, and returns the axes.

A plot with several panels, such as one for each target, takes and returns an array of axes.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("jaxgp.plot needs matplotlib: pip install matplotlib") from error

from ._components import components
from ._diagnostics import calibration, history
from ._effects import partial_effects, relevance
from ._posterior import posterior

__all__ = ["calibration", "components", "history", "partial_effects", "posterior", "relevance"]
