"""The code in the current and the 0.6.0 README and manual runs. A page's Python blocks share one namespace."""

import re
import runpy
from collections.abc import Iterator
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxgp as gp

ROOT = Path(__file__).parents[2]


def read_blocks(paths):
    """Map the name of each page that has Python blocks to those blocks."""
    pages = {path.stem: re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.S) for path in paths}
    return {name: blocks for name, blocks in pages.items() if blocks}


CURRENT_PAGES = read_blocks([ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))])
RELEASED_PAGES = read_blocks(sorted(ROOT.glob("tests/data/manual_0_6_0/*.txt")))
# A released page whose blocks also begin the current page is covered by running the current page.
PAGES = CURRENT_PAGES | {
    f"0.6.0-{name}": blocks
    for name, blocks in RELEASED_PAGES.items()
    if blocks != CURRENT_PAGES.get(name, [])[: len(blocks)]
}


def collect_arrays(values):
    """Return the concrete floating-point arrays in `values`, and assert that each `FitResult` in it succeeded."""
    arrays = []
    for leaf in jax.tree.leaves(values, is_leaf=lambda node: isinstance(node, eqx.Module | Iterator)):
        if isinstance(leaf, gp.FitResult):
            if not isinstance(leaf.loss, jax.core.Tracer):
                assert not np.any(np.asarray(leaf.status == gp.Status.FAILED)), leaf.message
                assert not np.any(np.asarray(leaf.degenerate)), leaf.message
                arrays.append(leaf.loss)
        elif isinstance(leaf, gp.Prediction):
            arrays += [leaf.mean, leaf.variance]
        elif eqx.is_inexact_array(leaf):
            arrays.append(leaf)
    return arrays


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("page", PAGES)
def test_page_produces_successful_fits_and_finite_arrays(page, tmp_path, monkeypatch):
    fit, fit_results, array_count = gp.fit, [], 0

    def record_fit(*args, **kwargs):
        fit_results.append(fit(*args, **kwargs))
        return fit_results[-1]

    monkeypatch.setattr(gp, "fit", record_fit)  # Pages also use results without assigning them to a name.
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for index, block in enumerate(PAGES[page]):
        exec(compile(block, f"<{page}, block {index}>", "exec"), namespace)
        variables = {name: value for name, value in namespace.items() if not name.startswith("__")}
        for name, value in (variables | {"gp.fit(...)": fit_results}).items():
            for array in collect_arrays(value):
                assert np.isfinite(np.asarray(array)).all(), f"{name} is not finite after block {index}"
                array_count += 1
    assert array_count > 0


def test_released_manual_has_all_pages():
    assert len(RELEASED_PAGES) == 9


def test_quickstart_predicts_accurately():
    namespace = runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    assert gp.metrics.rmse(namespace["prediction"], namespace["y_new"]) < 0.52
