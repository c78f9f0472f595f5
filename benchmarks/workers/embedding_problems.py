"""The data and initial values of the embedding suite, which jaxgp and GPyTorch share."""

import itertools

import numpy as np
from problems import make_problem

LAYER_WIDTHS = (128, 128, 4)
LEARNING_RATE = 1e-3
TOTAL_ROW_COUNT = 100_000  # The size of the data set that a minibatch is scaled to.


def make_network_problem(case):
    """Return float32 `X, y, weights`, and float64 `Z, q_mean`. At the prior q, the network would get no gradient."""
    X, y, _, _ = make_problem(case)
    rng, shapes = np.random.default_rng(2), itertools.pairwise((case.d, *LAYER_WIDTHS))
    weights = [np.float32(rng.standard_normal(shape) / shape[0] ** 0.5) for shape in shapes]
    return np.float32(X), np.float32(y), weights, rng.standard_normal((case.m, LAYER_WIDTHS[-1])), rng.random(case.m)


def make_derivative_problem(case):
    """Return `X, y, gradients, lengthscales` for y = sin(Σ x)."""
    X, y, _, lengthscales = make_problem(case)
    noise = 0.1 * np.random.default_rng(2).standard_normal(X.shape)
    return X, y, np.cos(X.sum(1, keepdims=True)) + noise, lengthscales
