"""Column labels in summaries."""

import numpy as np
import pandas as pd

import jaxgp as gp
from jaxgp import kernels

LABELS = list("abcdefghijkl")
LENGTHSCALE = np.arange(1.0, 13)


def split_lines(tree):
    return [line.split() for line in gp.summary(tree).splitlines()]


def test_summary_names_every_column():
    Z = pd.DataFrame(np.eye(12), columns=LABELS)
    lines = split_lines(gp.SparseGP(kernels.RBF(LENGTHSCALE), Z, mean=gp.means.Linear(-LENGTHSCALE)))
    assert lines[0][:3] == ["parameter", "column", "value"]
    for path, sign in (("kernel.lengthscale", 1), ("mean.weights", -1)):
        expected = [[f"{path}[{index}]", label, str(sign * (index + 1))] for index, label in enumerate(LABELS)]
        assert [line[:3] for line in lines if line[0].startswith(path)] == expected


def test_summary_shows_all_values_without_labels():
    assert [line[1:3] for line in split_lines(kernels.RBF(LENGTHSCALE))[1:13]] == [
        [str(k), str(k + 1)] for k in range(12)
    ]


def test_summary_shows_durations_for_time_columns():
    Z = pd.DataFrame({"date": pd.date_range("2025-01-01", periods=2), "x": [0.0, 1.0]})
    kernel = kernels.Periodic(500.0, period=pd.Timedelta(weeks=1)).on("date") * kernels.RBF([10_800, 500])
    lines = [" ".join(line) for line in split_lines(gp.SparseGP(kernel, Z))]
    assert "kernel.parts[0].kernel.period date 6.048e+05 s (7 days) (0, inf) yes" in lines
    assert "kernel.parts[0].kernel.lengthscale 500 (0, inf) yes" in lines
    assert "kernel.parts[1].lengthscale[0] date 1.08e+04 s (3 hours) (0, inf) yes" in lines
    assert "kernel.parts[1].lengthscale[1] x 500 (0, inf) yes" in lines


def test_summary_follows_column_selections():
    mixture = kernels.SpectralMixture(variance=[1, 2], frequency=[[1, 2], [3, 4]])
    lines = [" ".join(line) for line in split_lines(mixture.on("t", "u") + kernels.Coregion(1).on("site"))]
    assert "parts[0].kernel.frequency[:, 1] u [2, 4] yes" in lines
    assert "parts[0].kernel.variance [1, 2] (0, inf) yes" in lines
    assert lines[-1] == "parts[1].kernel: Coregion on site"
