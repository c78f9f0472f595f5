"""Initializers for inducing inputs. Each returns an (m, d) array, and works under `jit` and `vmap`.

If the data have fewer than m distinct rows, some are repeated, which the jitter makes harmless.
"""

from ._kmeans import farthest, kmeans
from ._pivoted_cholesky import greedy_variance, pivoted_cholesky
from ._simple import grid, quantiles, random

__all__ = ["farthest", "greedy_variance", "grid", "kmeans", "pivoted_cholesky", "quantiles", "random"]
