"""Assertions and independent reference implementations that the tests share."""

from .assertions import assert_allclose, assert_trees_allclose
from .derivatives import finite_difference
from .shapes import check_shapes

__all__ = ["assert_allclose", "assert_trees_allclose", "check_shapes", "finite_difference"]
