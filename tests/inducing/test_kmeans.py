"""The k-means initializer."""

import numpy as np
import pandas as pd
from helpers import assert_allclose
from helpers.problems import make_regression

import jaxgp as gp
from jaxgp import inducing

X = make_regression(n=60)[0] * [1, 1000]


def test_kmeans_finds_clusters_at_any_scale():
    rng = np.random.default_rng(0)
    centers = np.array([[0, 0], [1, 0], [2, 1], [3, 1]])
    points = np.repeat(centers, 5000, 0) + 0.01 * rng.standard_normal((20_000, 2))
    Z = (np.asarray(inducing.kmeans(points * [1e-6, 1e9] + [1, 0], 4)) - [1, 0]) / [1e-6, 1e9]
    assert_allclose(Z[Z[:, 0].argsort()], centers, rtol=1e-3, atol=1e-3)


def test_kmeans_centers_are_means_of_nearest_unmasked_rows():
    mask = np.arange(len(X)) % 4 > 0
    Z, X_valid = np.asarray(inducing.kmeans(X, 8, mask=mask, scale=[1, 1000])), X[mask]
    nearest = (((X_valid[:, None] - Z) / [1, 1000]) ** 2).sum(-1).argmin(1)
    assert_allclose(Z, [X_valid[nearest == index].mean(0) for index in range(8)], rtol=1e-12, atol=1e-12)


def test_kmeans_keeps_precision_with_outlier():
    Z = np.sort(inducing.kmeans(np.append(np.linspace(0, 1, 16_000), 1e15), 5), 0)
    assert_allclose(Z[:4, 0], [1 / 8, 3 / 8, 5 / 8, 7 / 8], rtol=0.02, atol=0.02)


def test_kmeans_resolves_centers_within_distant_clusters():
    times = np.random.default_rng(0).uniform(0, 10, 1000) + np.repeat([0, 1e9], 500)
    assert len(np.unique(gp.inducing.kmeans(times, 20))) == 20


def test_kmeans_subsample_covers_short_ranges_and_interleaved_series():
    rows = np.arange(2**15)
    Z = np.asarray(inducing.kmeans(np.column_stack([rows % 2, rows >= 2**15 - 50]), 4))
    assert_allclose(Z[np.lexsort(Z.T.round())], [[0, 0], [1, 0], [0, 1], [1, 1]], atol=1e-9)


def test_kmeans_spreads_numeric_columns_when_levels_outnumber_centers():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 40, (2000, 2))
    frame = pd.DataFrame({"x": rng.uniform(0, 1, 2000), "a": codes[:, 0].astype(str), "b": codes[:, 1].astype(str)})
    Z = np.asarray(inducing.kmeans(frame, 32))
    assert np.isin(Z[:, 1:], np.arange(40)).all()
    assert Z[:, 0].std() > 0.2  # The data have 0.29, and clusters by level alone would have about 0.04.
