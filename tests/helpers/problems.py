"""Seeded data sets and small models."""

import numpy as np

import jaxgp as gp

from .dense import POWER_EP_ALPHA, make_kernel

APPROXIMATIONS = {
    "SoR": gp.SoR(),
    "DTC": gp.DTC(),
    "FITC": gp.FITC(),
    "VFE": gp.VFE(),
    "TightVFE": gp.TightVFE(),
    "PowerEP": gp.PowerEP(POWER_EP_ALPHA),
}


def make_regression(n=40, d=2, seed=0, noise=0.2):
    """Uniform inputs on (-3, 3), and a sum of sines plus Gaussian noise with standard deviation `noise`."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-3, 3, (n, d))
    return X, np.sin(X).sum(1) + noise * rng.standard_normal(n)


def make_model(name, kernel, Z, noise=0.1, mean=None, **options):
    """An `ExactGP` if `name` is "exact", and otherwise a `SparseGP` with that approximation."""
    likelihood = gp.likelihoods.Gaussian(noise)
    if name == "exact":
        return gp.ExactGP(kernel, likelihood=likelihood, mean=mean)
    return gp.SparseGP(kernel, Z, likelihood=likelihood, mean=mean, approximation=APPROXIMATIONS[name], **options)


def make_field(n, lengthscale, kernel_name="Matern32", noise=0.2, seed=0):
    """Uniform inputs in the unit square, a GP sample of unit variance there, and that sample plus noise."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, 2))
    f = np.linalg.cholesky(make_kernel(kernel_name, lengthscale)(X, X) + 1e-8 * np.eye(n)) @ rng.standard_normal(n)
    return X, f, f + noise * rng.standard_normal(n)
