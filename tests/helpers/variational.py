"""The sparse model and data that the variational tests share."""

import jaxgp as gp

from .problems import make_model, make_regression

X, Y = make_regression(n=10)
SPARSE_MODEL = make_model("VFE", gp.kernels.RBF(1.3), X[:6] + 0.2, mean=gp.means.Constant(0.5), jitter=1e-4)
