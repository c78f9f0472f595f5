"""Textbook formulas on dense n × n matrices in NumPy, independent of the package."""

import numpy as np
from scipy.stats import multivariate_normal

POWER_EP_ALPHA = 0.3
CORRELATIONS = {
    "RBF": lambda r: np.exp(-(r**2) / 2),
    "Matern12": lambda r: np.exp(-r),
    "Matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "Matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
}


def make_kernel(name="RBF", lengthscale=1.0, variance=1.0):
    return lambda A, B: variance * CORRELATIONS[name](np.linalg.norm((A[:, None] - B) / lengthscale, axis=-1))


def compute_nystrom(kernel, Z, A, B, jitter=1e-8):
    Kuu = kernel(Z, Z)
    return kernel(A, Z) @ np.linalg.solve(Kuu + jitter * np.diag(np.diag(Kuu)), kernel(Z, B))


def compute_target_covariance(name, kernel, Z, X, noise, jitter=1e-8):
    """The covariance of y under the approximation `name`, and the approximation's penalty."""
    if name == "exact":
        return kernel(X, X) + np.eye(len(X)) * noise, 0
    Q = compute_nystrom(kernel, Z, X, X, jitter)
    conditional_variance, alpha = np.diag(kernel(X, X) - Q), POWER_EP_ALPHA
    fraction = {"FITC": 1, "PowerEP": alpha}.get(name, 0)
    penalty = {
        "VFE": conditional_variance / (2 * noise),
        "TightVFE": np.log(1 + conditional_variance / noise) / 2,
        "PowerEP": (1 - alpha) / (2 * alpha) * np.log(1 + alpha * conditional_variance / noise),
    }.get(name, 0)
    return Q + np.diag(noise + fraction * conditional_variance), np.sum(penalty)


def compute_objective(name, kernel, Z, X, y, noise, jitter=1e-8):
    covariance, penalty = compute_target_covariance(name, kernel, Z, X, noise, jitter)
    return multivariate_normal(cov=covariance).logpdf(y) - penalty


def compute_predictive(name, kernel, Z, X, y, noise, X_new, jitter=1e-8):
    """The latent mean and joint covariance at `X_new`."""
    covariance, _ = compute_target_covariance(name, kernel, Z, X, noise, jitter)
    cross = kernel(X_new, X) if name == "exact" else compute_nystrom(kernel, Z, X_new, X, jitter)
    prior = compute_nystrom(kernel, Z, X_new, X_new, jitter) if name == "SoR" else kernel(X_new, X_new)
    return cross @ np.linalg.solve(covariance, y), prior - cross @ np.linalg.solve(covariance, cross.T)
