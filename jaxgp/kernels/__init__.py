"""Covariance functions. Combine them with `+` and `*`, and select their input columns with `.on(...)`."""

from ._base import AbstractKernel, Kernel
from ._categorical import Categorical
from ._combination import OnColumns, Product, Sum
from ._constant import Constant, White
from ._coregion import Coregion
from ._deep import Deep
from ._dot_product import Linear, Polynomial
from ._metaclass import KernelMetaclass as KernelMetaclass
from ._periodic import Cosine, Periodic, SpectralMixture
from ._stationary import RBF, Matern12, Matern32, Matern52, RationalQuadratic, Stationary

__all__ = [
    "RBF",
    "AbstractKernel",
    "Categorical",
    "Constant",
    "Coregion",
    "Cosine",
    "Deep",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "OnColumns",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "SpectralMixture",
    "Stationary",
    "Sum",
    "White",
]
