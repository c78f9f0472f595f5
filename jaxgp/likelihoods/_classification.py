"""Likelihoods for class labels."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._data.validation import NumericArray, check_values, to_numpy_if_concrete, validate_integer
from .._utils.precision import float64
from .._utils.random import sample_uniform
from .._utils.typing import RowValues, Scalar
from ._base import Latent, Likelihood, RowWeights
from ._links import Link, check_link, compute_log_probability
from ._quadrature import compute_expectation


class Bernoulli(Likelihood):
    """Binary labels: 0 and 1, −1 and 1, or false and true. The predictive mean is P(y = 1).

    Args:
        link: "probit" for P(y = 1 | f) = Φ(f), or "logit" for 1 / (1 + exp(−f)).

    Raises:
        ValueError: If `link` is neither of these.
    """

    link: Link = eqx.field(static=True, default="probit")
    support: ClassVar[str] = "labels 0 and 1, or -1 and 1"

    def __check_init__(self) -> None:
        check_link(self.link)

    def supports(self, y: Any) -> Any:
        """Return whether each target is −1, 0 or 1."""
        return (y == 0) | (abs(y) == 1)

    def check(self, y: NumericArray, mask: Array | None = None) -> None:
        """Raise a ValueError for a target outside the support, or if both 0 and −1 occur."""
        super().check(y, mask)
        labels, row_mask = to_numpy_if_concrete(y), to_numpy_if_concrete(mask)
        if labels is not None and ((labels == 0) & (True if row_mask is None else row_mask)).any():
            check_values(lambda y: y != -1, y, "y", f"0 occurs too, and Bernoulli needs {self.support}.", mask=mask)

    def estimate_latent(self, y: RowValues, keep: RowWeights) -> RowValues:
        """Return 1 for positive labels, and otherwise −1."""
        return 2 * float64(y > 0) - 1

    def latent_scales(self, y: RowValues, keep: RowWeights) -> list[tuple[Scalar, Scalar]]:
        """Return mean 0 and variance 1."""
        return [(float64(0), float64(1))]

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute log Φ(±f) or log sigmoid(±f), with the positive sign for y = 1."""
        return compute_log_probability(self.link, jnp.where(y > 0, 1, -1) * float64(f))

    def predictive_log_prob(self, mean: Latent, variance: Latent, y: Scalar) -> Scalar:
        """Compute log Φ(±mean / √(1 + variance)) for the probit link, and use quadrature for the logit link."""
        if self.link == "probit":
            return self.log_prob(mean / jnp.sqrt(1 + variance), y)
        return super().predictive_log_prob(mean, variance, y)

    def predictive_moments(self, mean: Latent, variance: Latent) -> tuple[Array, Array]:
        """Compute p = P(y = 1) and p (1 − p)."""
        probability = jnp.minimum(jnp.exp(self.predictive_log_prob(mean, variance, float64(1))), 1)
        return probability, probability * (1 - probability)

    def quantile(self, mean: Latent, variance: Latent, probability: Scalar) -> Scalar:
        """Return 1 if `probability` exceeds P(y = 0), and otherwise 0."""
        return float64(probability > 1 - self.predictive_moments(mean, variance)[0])

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw a label, 0 or 1."""
        return float64(jnp.log(sample_uniform(key, ())) < self.log_prob(f, float64(1)))


class Categorical(Likelihood):
    """Labels 0 to `num_classes - 1`, with P(y = k | f) = softmax(f)ₖ and one latent function per class.

    The predictive mean holds the class probabilities, with shape (n, num_classes).

    Args:
        num_classes: The number of classes.

    Raises:
        ValueError: If `num_classes` is not an integer of at least 2.
    """

    num_classes: int = eqx.field(static=True)
    support: ClassVar[str] = "integer labels from 0 to num_classes - 1"

    def __init__(self, num_classes: int) -> None:
        self.num_classes = validate_integer(num_classes, "num_classes", minimum=2)

    @property
    def num_latent(self) -> int:
        """The number of classes."""
        return self.num_classes

    @classmethod
    def scaled_to(cls, y: RowValues, keep: RowWeights) -> Self:
        """Raise a TypeError, because `num_classes` is static and cannot depend on traced targets."""
        raise TypeError(
            "Categorical requires num_classes. Pass an instance, as in likelihood=gp.likelihoods.Categorical(3)."
        )

    def supports(self, y: Any) -> Any:
        """Return whether each target is an integer in [0, num_classes)."""
        return (y >= 0) & (y < self.num_classes) & (y % 1 == 0)

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute log softmax(f) at index y."""
        labels, log_probabilities = jnp.broadcast_arrays(jnp.asarray(y)[..., None], jax.nn.log_softmax(f))
        is_label = labels == jnp.broadcast_to(jnp.arange(self.num_classes), labels.shape)
        return jnp.where(is_label, log_probabilities, 0).sum(-1)

    def predictive_moments(self, mean: Latent, variance: Latent) -> tuple[Array, Array]:
        """Compute the class probabilities p = E[softmax(f)] and p (1 − p)."""
        probabilities = compute_expectation(jax.nn.softmax, mean, variance)
        return probabilities, probabilities * (1 - probabilities)

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw a label with probabilities softmax(f)."""
        return float64(jax.random.categorical(key, jax.nn.log_softmax(f).astype(jnp.float32)))
