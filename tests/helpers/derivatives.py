"""Numerical derivatives."""


def finite_difference(function, step=1e-4):
    """The derivative at zero of a function of one scalar, by the fourth-order central difference."""
    return (8 * (function(step) - function(-step)) - function(2 * step) + function(-2 * step)) / (12 * step)
