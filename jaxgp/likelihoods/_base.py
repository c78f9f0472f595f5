"""The likelihood interface. Densities and moments are defined for one row, and callers vectorize them."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from .._data.dataset import compute_masked_mean_std
from .._data.validation import NumericArray, TableLike, check_values
from .._utils.compat import argmin
from .._utils.module import Module
from .._utils.precision import float64
from .._utils.random import sample_uniform
from .._utils.typing import RowValues, Scalar, Values
from ._quadrature import compute_expectation, compute_log_expectation, compute_mixture_quantile, invert_cdf

Latent = Float[Array, "*k"]
"""One row's latent value: a scalar, or a vector when there are several latent functions."""
RowWeights = Shaped[Array, " n"]
"""A Boolean mask, or frequency weights that are 0 for masked rows."""


class Likelihood(Module):
    """The base class of likelihoods p(y | f).

    `log_prob` is sufficient for training and for scoring predictions. `moments` adds the predictive mean and
    variance, and `cdf` with `moments` adds intervals and samples. The other methods default to quadrature, and
    subclasses can override them with closed forms.

    Attributes:
        support: A description of the valid targets, for error messages.
    """

    support: ClassVar[str] = "any real number"

    @property
    def num_latent(self) -> int:
        """The number of latent functions that an observation depends on."""
        return 1

    @property
    def resolution(self) -> Values:
        """The noise scale as a variance of the first latent function.

        The default is Var[y | f] / (dE[y | f] / df)² at f = 0, capped at 1.
        """
        if self.num_latent > 1 or type(self).moments is Likelihood.moments:
            return float64(1)
        (_, variance), (derivative, _) = jax.jvp(self.moments, (float64(0),), (float64(1),))
        return jnp.fmin(jnp.min(variance / derivative**2), float64(1))

    @abc.abstractmethod
    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute log p(y | f) for one row.

        Args:
            f: The latent value: a scalar, or a vector of length `num_latent`.
            y: The target.

        Returns:
            The log density or log probability mass.
        """

    def moments(self, f: Latent) -> tuple[Array, Array]:
        """Compute the conditional moments of y for one row.

        Args:
            f: The latent value.

        Returns:
            E[y | f] and Var[y | f].

        Raises:
            NotImplementedError: Unless a subclass defines it.
        """
        raise NotImplementedError(f"Define {type(self).__name__}.moments(f) to predict the mean and variance of y.")

    def cdf(self, f: Scalar, y: Scalar) -> Scalar:
        """Compute the conditional cumulative distribution function for one row.

        Args:
            f: A scalar latent value.
            y: Any real number, which may be outside the support.

        Returns:
            P(Y ≤ y | f).

        Raises:
            NotImplementedError: Unless a subclass defines it.
        """
        raise NotImplementedError(f"Define {type(self).__name__}.cdf(f, y) to predict intervals.")

    def quantile(self, mean: Latent, variance: Latent, probability: Scalar) -> Scalar:
        """Compute a predictive quantile of y for a normal f.

        Args:
            mean: The mean of f.
            variance: The marginal variance of f.
            probability: A probability in (0, 1).

        Returns:
            The smallest y with E[cdf(f, y)] ≥ probability.

        Raises:
            NotImplementedError: If `cdf` or `moments` is undefined, or `num_latent` exceeds 1.
        """
        if type(self).cdf is Likelihood.cdf or self.num_latent > 1:
            raise NotImplementedError(f"{type(self).__name__} has no intervals: it defines no `cdf` or `quantile`.")
        center, conditional_variance = self.moments(mean)
        scale = jnp.sqrt(conditional_variance)
        return compute_mixture_quantile(jax.vmap(self.cdf, (0, None)), mean, variance, probability, center, scale)

    def sample(self, key: Array, f: Latent) -> Values:
        """Draw y ~ p(y | f) for one row. The default inverts `cdf`, or else calls `quantile`, at a uniform draw.

        Args:
            key: A PRNG key.
            f: The latent value.

        Returns:
            One observation, as a float.

        Raises:
            NotImplementedError: Unless a subclass defines `quantile`, or both `cdf` and `moments`.
        """
        probability, cls = sample_uniform(key, ()), type(self)
        if cls.cdf is Likelihood.cdf:
            if cls.quantile is Likelihood.quantile:
                raise NotImplementedError(f"Define {cls.__name__}.sample(key, f) or .cdf(f, y) to draw observations.")
            return self.quantile(f, jnp.zeros_like(f), probability)
        center, variance = self.moments(f)
        y = invert_cdf(lambda y: self.cdf(f, y), probability, center, jnp.sqrt(variance))
        # The search stops slightly above a discontinuity, which for counts is at an integer.
        return jnp.where(self.cdf(f, jnp.floor(y)) >= probability, jnp.floor(y), y)

    def expected_log_prob(self, mean: Latent, variance: Latent, y: Scalar) -> Scalar:
        """Compute one row's term of the ELBO for a normal f.

        Args:
            mean: The mean of f.
            variance: The marginal variance of f.
            y: The target.

        Returns:
            E[log p(y | f)].
        """
        return compute_expectation(lambda f: self.log_prob(f, y), mean, variance)

    def predictive_log_prob(self, mean: Latent, variance: Latent, y: Scalar) -> Scalar:
        """Compute the log predictive density for a normal f.

        Args:
            mean: The mean of f.
            variance: The marginal variance of f.
            y: The target.

        Returns:
            log E[p(y | f)].
        """
        return compute_log_expectation(lambda f: self.log_prob(f, y), mean, variance)

    def predictive_moments(self, mean: Latent, variance: Latent) -> tuple[Array, Array]:
        """Compute the predictive moments of y for a normal f.

        Args:
            mean: The mean of f.
            variance: The marginal variance of f.

        Returns:
            The mean E[E[y | f]] and the variance E[Var[y | f]] + Var[E[y | f]].
        """
        y_mean = compute_expectation(lambda f: self.moments(f)[0], mean, variance)
        return y_mean, compute_expectation(
            lambda f: self.moments(f)[1] + (self.moments(f)[0] - y_mean) ** 2, mean, variance
        )

    def supports(self, y: Any) -> Any:
        """Test whether targets are in the support.

        Args:
            y: A NumPy or JAX array. Overrides must use only operators, so that they accept both.

        Returns:
            A boolean array with the shape of `y`.
        """
        return y == y

    def check(self, y: NumericArray, mask: Array | None = None) -> None:
        """Check that targets are in the support. Traced targets are not checked.

        Args:
            y: The targets.
            mask: False for rows that are not checked.

        Raises:
            ValueError: For the first target outside the support.
        """
        check_values(self.supports, y, "y", f"{type(self).__name__} needs {self.support}.", mask=mask)

    def with_trials(self, trials: TableLike) -> Self:
        """Bind the number of trials. Models call this with the `trials=` of their rows.

        Args:
            trials: A scalar, or one value per row for the methods that take all rows.

        Returns:
            A copy of the likelihood.

        Raises:
            TypeError: Unless the likelihood is `Binomial`.
        """
        raise TypeError(f"`trials` needs a Binomial likelihood, but this one is {type(self).__name__}.")

    @classmethod
    def subtract_offset(cls, y: Values, offset: Values) -> Values:
        """Remove the effect of a known offset of f from the targets, for `from_data`.

        Args:
            y: The targets.
            offset: The offset of each row.

        Returns:
            Targets distributed as at offset 0 if such a transformation exists, and by default `y`.
        """
        return y

    @classmethod
    def scaled_to(cls, y: RowValues, keep: RowWeights) -> Self:
        """Initialize the likelihood from the statistics of the targets, for `from_data`.

        Args:
            y: The targets.
            keep: False for masked rows, or frequency weights.

        Returns:
            An instance with parameters in the units of `y`.
        """
        return cls()

    def estimate_latent(self, y: RowValues, keep: RowWeights) -> RowValues:
        """Estimate f at each row from its target alone, for `from_data`.

        The default is whichever of f = 0, f = y and f = log y has the highest likelihood, or `y` if there are
        several latent functions.

        Args:
            y: The targets.
            keep: False for masked rows, or frequency weights.

        Returns:
            An approximate value of the first latent function at each row.
        """
        if self.num_latent > 1:
            return y
        candidates = jnp.stack([jnp.zeros_like(y), y, jnp.log(jnp.where(y > 0, y, 0.5))])
        losses = jax.vmap(lambda f: -jnp.where(keep > 0, keep * jax.vmap(self.log_prob)(f, y), 0).sum())(candidates)
        return candidates[argmin(jnp.where(jnp.isnan(losses), jnp.inf, losses))]

    def latent_scales(self, y: RowValues, keep: RowWeights) -> list[tuple[Scalar, Scalar]]:
        """Choose the initial prior moments of the latent functions, for `from_data`.

        The default is the mean and variance of `estimate_latent`, or (0, 1) if there are several latent functions.

        Args:
            y: The targets.
            keep: False for masked rows, or frequency weights.

        Returns:
            One (mean, variance) pair for a kernel that all latent functions share, or one pair per latent function.
        """
        if self.num_latent > 1:
            return [(float64(0), float64(1))]
        mean, std = compute_masked_mean_std(self.estimate_latent(y, keep), keep)
        return [(mean, std**2)]


def mask_invalid_with_nan(is_valid: Array, value: Array) -> Array:
    """Return `value` with NaN where `is_valid` is false, for traced targets that cannot raise an error."""
    return value + jax.lax.stop_gradient(jnp.where(is_valid, jnp.zeros_like(value), jnp.nan))
