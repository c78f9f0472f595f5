"""Priors for `gp.with_prior` that can be saved with a model. Any object with `log_prob` also works."""

import math

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from ._data.validation import TableLike, check_values, to_numeric_array
from ._utils.jit import jit_compile
from ._utils.module import Module
from ._utils.precision import float64
from ._utils.typing import Values

__all__ = ["Gamma", "LogNormal", "Normal"]


def _validate_argument(value: TableLike, name: str, lower: float = 0) -> Values:
    array = to_numeric_array(value, name)
    check_values(np.isfinite, array, name, "it must be finite.")
    check_values(lambda entry: entry > lower, array, name, f"it must be greater than {lower}.")
    return float64(array)


class Normal(Module):
    """The normal distribution.

    Args:
        loc: The mean.
        scale: The positive standard deviation.
    """

    loc: Values
    scale: Values

    def __init__(self, loc: TableLike = 0.0, scale: TableLike = 1.0) -> None:
        self.loc = _validate_argument(loc, "loc", lower=-math.inf)
        self.scale = _validate_argument(scale, "scale")

    @jit_compile
    def log_prob(self, value: Values) -> Values:
        """Compute log N(value | loc, scale²).

        Args:
            value: An array that broadcasts against the distribution's parameters.

        Returns:
            The elementwise log density.
        """
        value, loc, scale = jnp.broadcast_arrays(float64(value), self.loc, self.scale)
        return -0.5 * ((value - loc) / scale) ** 2 - jnp.log(math.sqrt(2 * math.pi) * scale)


class LogNormal(Module):
    """The distribution of a positive value whose logarithm is normal.

    Args:
        loc: The mean of the logarithm.
        scale: The positive standard deviation of the logarithm.
    """

    base_distribution: Normal

    def __init__(self, loc: TableLike = 0.0, scale: TableLike = 1.0) -> None:
        self.base_distribution = Normal(loc, scale)

    def log_prob(self, value: Values) -> Values:
        """Compute log N(log value | loc, scale²) − log value.

        Args:
            value: An array that broadcasts against the distribution's parameters.

        Returns:
            The elementwise log density.
        """
        log_value = jnp.log(float64(value))
        log_density = self.base_distribution.log_prob(log_value)
        return log_density - jnp.broadcast_to(log_value, log_density.shape)


class Gamma(Module):
    """The gamma distribution, with mean `concentration / rate`.

    Args:
        concentration: The positive shape parameter α.
        rate: The positive inverse scale β.
    """

    concentration: Values
    rate: Values

    def __init__(self, concentration: TableLike, rate: TableLike = 1.0) -> None:
        self.concentration = _validate_argument(concentration, "concentration")
        self.rate = _validate_argument(rate, "rate")

    def log_prob(self, value: Values) -> Values:
        """Compute α log β + (α − 1) log value − β value − log Γ(α).

        Args:
            value: An array that broadcasts against the distribution's parameters.

        Returns:
            The elementwise log density.
        """
        value, concentration, rate = jnp.broadcast_arrays(float64(value), self.concentration, self.rate)
        return concentration * jnp.log(rate * value) - rate * value - jnp.log(value) - gammaln(concentration)
