"""Nearest-neighbor searches with SciPy and NumPy, which compiled code runs on the host through a callback.

An index of `MISSING` stands for a neighbor or a row that does not exist. Masked rows are removed before each search,
so no result depends on them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ..._utils.typing import Mask

Query = Callable[[np.ndarray, int], np.ndarray]
"""Maps `(queries, count)` to the indices of the nearest points, nearest first."""

MISSING = -1

_MAX_COORDINATE = 1e100
"""Squared distances between such coordinates are finite."""
_MAX_QUERY_ELEMENTS = 2**21
_MIN_EXHAUSTIVE_DIMENSIONS = 12


def find_nearest(
    points: Float[Array, "n e"], mask: Mask, queries: Float[Array, "q e"], count: int
) -> Int[Array, "q count"]:
    """Return the indices of the `count` unmasked `points` nearest to each query, nearest first."""
    return _call_on_host(_find_nearest, (len(queries), count), points, mask, queries)


def find_nearest_predecessors(
    points: Float[Array, "n e"], mask: Mask, positions: Int[Array, " q"], count: int
) -> tuple[Int[Array, " q"], Int[Array, "q count"]]:
    """Put the unmasked `points` in a fixed pseudorandom order, and look up `positions` in that order.

    Returns the index of the point at each position, and the indices of the `count` nearest points that precede it.
    """
    indices = _call_on_host(_find_nearest_predecessors, (len(positions), count + 1), points, mask, positions)
    return indices[:, 0], indices[:, 1:]


def _call_on_host(search: Callable[..., None], shape: tuple[int, int], *arguments: Array) -> Int[Array, "q count"]:
    """Return the indices that `search(indices, *arguments)` writes."""
    if 0 in shape:
        return jnp.full(shape, MISSING, jnp.int32)
    # With x64 off, JAX rounds a callback's float64 arguments to float32.
    operands = [
        jax.lax.bitcast_convert_type(array, jnp.uint32) if array.dtype == np.float64 else array
        for array in jax.lax.stop_gradient(arguments)
    ]
    callback = functools.partial(_run_search, search, shape)
    return jax.pure_callback(callback, jax.ShapeDtypeStruct(shape, jnp.int32), *operands, vmap_method="sequential")


def _run_search(search: Callable[..., None], shape: tuple[int, int], *operands: Array) -> np.ndarray:
    arrays = [np.ascontiguousarray(operand) for operand in operands]
    indices = np.full(shape, MISSING, np.int32)
    search(indices, *(array.view(np.float64)[..., 0] if array.dtype == np.uint32 else array for array in arrays))
    return indices


def _clip_coordinates(points: np.ndarray) -> np.ndarray:
    """Traced values are not validated, and the tree rejects any that are not finite."""
    return np.fmin(np.fmax(points, -_MAX_COORDINATE), _MAX_COORDINATE)


def _build_index(points: np.ndarray) -> Query:
    """Return a k-d tree's search, or an exhaustive one if the points span too many dimensions for a tree to prune."""
    from scipy.spatial import KDTree  # Slow to import.

    if _count_effective_dimensions(points) > max(np.log2(len(points)), _MIN_EXHAUSTIVE_DIMENSIONS):
        return functools.partial(_search_exhaustively, points)
    tree = KDTree(points, leafsize=32, balanced_tree=False)
    return lambda queries, count: tree.query(queries, count, workers=-1)[1].reshape(len(queries), count)


def _count_effective_dimensions(points: np.ndarray) -> float:
    """Return the exponential of the entropy of the columns' shares of the variance."""
    variances = points[:: len(points) // 1024 + 1].var(0) + 1e-100
    shares = variances / variances.sum() + 1e-100
    return float(np.exp(-shares @ np.log(shares)))


def _search_exhaustively(points: np.ndarray, queries: np.ndarray, count: int) -> np.ndarray:
    points, queries = points - points[0], queries - points[0]
    half_norms, indices = (points**2).sum(1) / 2, []
    for batch in np.array_split(queries, -(-len(queries) * len(points) // (2 * _MAX_QUERY_ELEMENTS))):
        distances = half_norms - batch @ points.T  # Up to a term and a factor that do not change the ranks.
        nearest = distances.argpartition(count - 1)[:, :count]
        indices.append(np.take_along_axis(nearest, np.take_along_axis(distances, nearest, 1).argsort(), 1))
    return np.concatenate(indices)


class _IndexCache:
    """Holds the latest index, because a prediction searches the same points once for each chunk of test inputs."""

    def __init__(self) -> None:
        self._entry: tuple[np.ndarray, np.ndarray, Query] | None = None

    def get_index(self, points: np.ndarray, mask: np.ndarray) -> Query:
        entry = self._entry
        if entry is None or not (np.array_equal(entry[0], points) and np.array_equal(entry[1], mask)):
            entry = self._entry = points.copy(), mask.copy(), _build_index(_clip_coordinates(points[mask]))
        return entry[2]


_index_cache = _IndexCache()


def _find_nearest(indices: np.ndarray, points: np.ndarray, mask: np.ndarray, queries: np.ndarray) -> None:
    rows = np.flatnonzero(mask)
    if count := min(indices.shape[1], len(rows)):
        indices[:, :count] = rows[_index_cache.get_index(points, mask)(_clip_coordinates(queries), count)]


def _find_nearest_predecessors(
    indices: np.ndarray, points: np.ndarray, mask: np.ndarray, positions: np.ndarray
) -> None:
    """Search prefixes of the order that halve in length, so that at least half of each prefix precedes its queries."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(mask))
    points, count = _clip_coordinates(points[order]), indices.shape[1] - 1
    is_valid = positions < len(order)
    indices[is_valid, 0] = order[positions[is_valid]]
    stop = len(order)
    while count and stop > 1:
        pending = np.flatnonzero((stop // 2 <= positions) & (positions < stop))
        query, candidate_count = _build_index(points[:stop]), 3 * count // 2 + 1
        while len(pending):
            candidate_count = min(candidate_count, stop)
            is_complete = []
            for batch in np.array_split(pending, -(-len(pending) * candidate_count // _MAX_QUERY_ELEMENTS)):
                candidates = query(points[positions[batch]], candidate_count)
                is_earlier = candidates < positions[batch, None]
                ranks = is_earlier.cumsum(1)
                row, column = np.nonzero(is_earlier & (ranks <= count))
                indices[batch[row], ranks[row, column]] = order[candidates[row, column]]
                is_complete.append(ranks[:, -1] >= np.minimum(count, positions[batch]))
            pending, candidate_count = pending[~np.concatenate(is_complete)], 2 * candidate_count
        stop //= 2
