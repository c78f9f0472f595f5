"""Neighbor searches against sorted distances."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.vecchia import find_predecessors
from scipy.spatial.distance import cdist

import jaxgp as gp
from jaxgp import kernels
from jaxgp._inference.vecchia.embedding import embed_inputs
from jaxgp._inference.vecchia.search import MISSING, find_nearest, find_nearest_predecessors

ROW_COUNT, COUNT = 300, 7
POINTS = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
MASK = np.arange(ROW_COUNT) % 5 > 0


@jax.jit
def search_predecessors(points, mask):
    return find_nearest_predecessors(points, mask, jnp.arange(ROW_COUNT, dtype=jnp.int32), COUNT)


@pytest.mark.parametrize("offset", [0, 1e9])  # In float32, the offset would make all points equal.
def test_predecessors_match_sorted_distances(offset):
    rows, neighbors = map(np.asarray, search_predecessors(gp.asarray(POINTS + offset), MASK))
    valid_rows = np.flatnonzero(MASK)
    expected = find_predecessors(POINTS[MASK], COUNT)
    assert rows.tolist() == valid_rows[list(expected)].tolist() + [MISSING] * (~MASK).sum()
    for actual, N in zip(neighbors, expected.values(), strict=False):
        assert actual.tolist() == valid_rows[N].tolist() + [MISSING] * (COUNT - len(N))


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_predecessors_of_equal_points_are_distinct_and_earlier(value):
    rows, neighbors = map(np.asarray, search_predecessors(gp.asarray(np.full_like(POINTS, value)), MASK))
    for rank in range(MASK.sum()):
        assert len(set(neighbors[rank]) & set(rows[:rank])) == min(rank, COUNT)


def test_predecessors_in_many_columns_match_sorted_distances():
    points = np.random.default_rng(0).normal(size=(ROW_COUNT, 40)) + 1e9
    _, neighbors = search_predecessors(gp.asarray(points), np.ones(ROW_COUNT, bool))
    expected = list(find_predecessors(points, COUNT).values())
    np.testing.assert_array_equal(np.asarray(neighbors)[COUNT:], expected[COUNT:])


def test_nearest_matches_sorted_distances_when_the_points_or_the_mask_change():
    search, queries = jax.jit(find_nearest, static_argnums=3), POINTS[:9] + 0.1
    for points, mask in [(POINTS, MASK), (POINTS, ~MASK), (-POINTS, ~MASK)]:
        expected = np.flatnonzero(mask)[cdist(queries, points[mask]).argsort()[:, :COUNT]]
        np.testing.assert_array_equal(search(gp.asarray(points), mask, gp.asarray(queries), COUNT), expected)


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.Matern32([0.5, 5.0, 50.0]) + kernels.White() + 1,
        kernels.RBF(0.5).on(2) * kernels.RBF(3.0).on(0),
        kernels.Periodic(period=1.3).on(1),
        kernels.Deep(lambda x: jnp.abs(x[:2]), kernels.RBF([1.0, 4.0])),
    ],
    ids=["sum", "product", "periodic", "deep"],
)
def test_embedding_ranks_rows_as_the_kernel_does(kernel):
    data = gp.Dataset(gp.asarray(POINTS))
    points = np.asarray(eqx.filter_jit(embed_inputs)(kernel, data.X, data))
    expected = (-np.asarray(kernel(POINTS[:5], POINTS))).argsort()[:, :COUNT]
    np.testing.assert_array_equal(cdist(points[:5], points).argsort()[:, :COUNT], expected)
