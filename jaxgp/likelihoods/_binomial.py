"""The binomial likelihood for counts of successes."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Int

from .._data.validation import NumericArray, TableLike, check_values, to_numeric_array, to_numpy_if_concrete
from .._utils.module import replace
from .._utils.precision import float64
from .._utils.typing import RowValues, Scalar
from ._base import Latent, Likelihood, RowWeights
from ._classification import Bernoulli
from ._incomplete_beta import compute_beta_cdf
from ._links import Link, apply_link, check_link, compute_log_probability
from ._quadrature import compute_step_expectation, invert_cdf, make_uniform_nodes
from ._sampling import sample_binomial


class Binomial(Likelihood):
    """The number of successes in `trials` independent trials, each with the probability that `Bernoulli` gives.

    Args:
        trials: The number of trials of every row. `trials=` in `fit` or `predict_y` overrides it for each row.
        link: "probit" for the success probability p = Φ(f), or "logit" for p = 1 / (1 + exp(−f)).

    Raises:
        ValueError: If `trials` is not a non-negative integer, or `link` is neither of these.
    """

    trials: Int[Array, "..."]
    """Integers, so that optimizers do not train them."""
    link: Link = eqx.field(static=True)
    support: ClassVar[str] = "integers from 0 to the row's `trials`"

    def __init__(self, trials: TableLike = 1, link: Link = "probit") -> None:
        check_link(link)
        trials = to_numeric_array(trials, "trials")
        if trials.ndim:
            raise ValueError(
                f"trials has shape {trials.shape}, but a scalar is expected. Pass one value per row as trials= to "
                "from_data, fit and predict_y."
            )
        check_values(lambda n: (n >= 0) & (n % 1 == 0), trials, "trials", "it must be a non-negative integer.")
        self.trials, self.link = _to_int64(trials), link

    def with_trials(self, trials: TableLike) -> Self:
        """Return a copy with other `trials`, whose values the caller has validated."""
        return replace(self, trials=_to_int64(to_numeric_array(trials, "trials")))

    def supports(self, y: Any) -> Any:
        """Return whether each target is an integer in [0, trials]."""
        # Comparing a NumPy array with a JAX array would round it to float32.
        trials = float64(self.trials) if isinstance(y, jax.Array) else np.asarray(self.trials)
        return (y >= 0) & (y <= trials) & (y % 1 == 0)

    def check(self, y: NumericArray, mask: Array | None = None) -> None:
        """Raise a ValueError for a target outside the support, unless `y` or `trials` is traced."""
        if to_numpy_if_concrete(self.trials) is not None:
            super().check(y, mask)

    def estimate_latent(self, y: RowValues, keep: RowWeights) -> RowValues:
        """Return the link of (y + ½) / (trials + 1)."""
        return apply_link(self.link, (y + 0.5) / (float64(self.trials) + 1))[0]

    def log_prob(self, f: Latent, y: Scalar) -> Scalar:
        """Compute log C(trials, y) + y log p + (trials − y) log(1 − p)."""
        trials, f, y = self._get_row_trials(), float64(f), float64(y)
        log_coefficient = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
        log_success, log_failure = compute_log_probability(self.link, f), compute_log_probability(self.link, -f)
        return log_coefficient + y * log_success + (trials - y) * log_failure

    def predictive_moments(self, mean: Latent, variance: Latent) -> tuple[Array, Array]:
        """Compute n E[p] and n E[p] (1 − E[p]) + n (n − 1) Var[p], where n is `trials`."""
        trials = self._get_row_trials()
        probability, trial_variance = Bernoulli(self.link).predictive_moments(mean, variance)
        # Gauss–Hermite nodes are too far apart to resolve the link if `variance` is large.
        f, weights = make_uniform_nodes(mean, variance, 8, 257)
        probability_variance = weights @ (jnp.exp(compute_log_probability(self.link, f)) - probability) ** 2
        return trials * probability, trials * (trial_variance + (trials - 1) * probability_variance)

    def quantile(self, mean: Latent, variance: Latent, probability: Scalar) -> Scalar:
        """Find the smallest count whose predictive CDF is at least `probability`."""
        trials = self._get_row_trials()

        def compute_predictive_cdf(y: Scalar) -> Scalar:
            # Y ≤ y if and only if a Beta(a, b) variable exceeds p.
            a, b = jnp.maximum(y + 1, 1), jnp.maximum(trials - y, 1)

            def compute_cdf(f: Array) -> Array:
                log_odds = compute_log_probability(self.link, f) - compute_log_probability(self.link, -f)
                return compute_beta_cdf(b, a, jnp.exp(-log_odds))

            step_location, derivative = apply_link(self.link, a / (a + b))
            step_width = jnp.sqrt(a * b / (a + b) ** 3) / derivative
            cdf = compute_step_expectation(compute_cdf, mean, variance, step_location, step_width)
            return jnp.where(y < 0, 0, jnp.where(y < trials, cdf, 1))

        center = trials * jnp.exp(compute_log_probability(self.link, mean))
        quantile = invert_cdf(compute_predictive_cdf, probability, center, jnp.sqrt(trials + 1), is_integer=True)
        return jnp.clip(quantile, 0, trials)

    def sample(self, key: Array, f: Latent) -> Scalar:
        """Draw a number of successes."""
        return sample_binomial(key, self._get_row_trials(), jnp.exp(compute_log_probability(self.link, float64(f))))

    def _get_row_trials(self) -> Scalar:
        if jnp.ndim(self.trials):
            raise ValueError(
                f"Binomial.trials has shape {self.trials.shape}, but a model needs a scalar. Pass one value per row "
                "as trials= to from_data, fit and predict_y."
            )
        return float64(self.trials)


def _to_int64(values: NumericArray) -> Int[Array, "..."]:
    return float64(values).astype(jnp.int64)
