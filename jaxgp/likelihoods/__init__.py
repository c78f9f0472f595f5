"""Likelihoods p(y | f). `VariationalGP` accepts any, and the other models require `Gaussian` or `LogNormal`."""

from ._base import Likelihood
from ._binomial import Binomial
from ._classification import Bernoulli, Categorical
from ._continuous import Heteroscedastic, StudentT
from ._counts import NegativeBinomial, Poisson
from ._gamma import Gamma
from ._gaussian import AbstractGaussian, Gaussian, LogNormal

__all__ = [
    "AbstractGaussian",
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Gamma",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
]
