"""The full-scale Vecchia approximation on dense matrices in NumPy, with neighbors found by sorting."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

from . import dense


def find_predecessors(points, count):
    """Map each row to its `count` nearest predecessors in the model's order."""
    order, distances = np.random.default_rng(0).permutation(len(points)), cdist(points, points)
    return {row: order[:rank][distances[row, order[:rank]].argsort()[:count]] for rank, row in enumerate(order)}


def compute_nystrom(kernel, Z, A, B):
    return np.zeros((len(A), len(B))) if Z is None else dense.compute_nystrom(kernel, Z, A, B)


def compute_target_covariance(kernel, Z, X, noise, neighbors):
    """Q plus the covariance whose precision is Bᵀ D⁻¹ B."""
    Q = compute_nystrom(kernel, Z, X, X)
    R, B = kernel(X, X) - Q + noise * np.eye(len(X)), np.eye(len(X))
    for row, N in neighbors.items():
        B[row, N] = -np.linalg.solve(R[np.ix_(N, N)], R[N, row])
    return Q + np.linalg.inv(B.T @ (B / np.diag(B @ R @ B.T)[:, None]))


def compute_objective(kernel, Z, X, y, noise, neighbors):
    return multivariate_normal(cov=compute_target_covariance(kernel, Z, X, noise, neighbors)).logpdf(y)


def compute_marginals(kernel, Z, X, y, noise, neighbors, X_new, new_neighbors):
    """The latent mean and variance of each test input, appended as the last row of the approximation."""
    moments = []
    for x, N in zip(X_new, new_neighbors, strict=True):
        noises = np.append(np.broadcast_to(noise, len(X)), 0)
        C = compute_target_covariance(kernel, Z, np.vstack([X, x]), noises, neighbors | {len(X): N})
        weights = np.linalg.solve(C[:-1, :-1], C[-1, :-1])
        moments.append((weights @ y, C[-1, -1] - weights @ C[-1, :-1]))
    return np.transpose(moments)
