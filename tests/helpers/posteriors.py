"""The regression problem that the posterior tests share."""

import jax
import numpy as np

import jaxgp as gp
from jaxgp.kernels import Matern32

from . import dense
from .problems import APPROXIMATIONS, make_model, make_regression

X, Y = make_regression(n=30)
Z, X_NEW = make_regression(n=8, seed=1)[0], make_regression(n=6, seed=2)[0]
NOISE = np.random.default_rng(3).uniform(0, 0.2, len(X))
MASK = np.arange(len(X)) % 7 != 0
KERNEL, DENSE_KERNEL = Matern32(1.5, 2.0), dense.make_kernel("Matern32", 1.5, 2.0)
KEY = jax.random.key(0)
MODEL_NAMES = [*APPROXIMATIONS, "exact"]


def make_model_with_trend(name, kernel=KERNEL):
    return make_model(name, kernel, Z, mean=gp.means.Linear([0.5, -1.0], 2.0))


def compute_trend(X):
    return X @ [0.5, -1.0] + 2
