"""The probit and logit links between a latent value and a success probability."""

import math
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

from .._utils.compat import normal_log_cdf, normal_quantile
from .._utils.typing import Values

Link: TypeAlias = Literal["probit", "logit"]


def check_link(link: str) -> None:
    if link not in ("probit", "logit"):
        raise ValueError(f"link must be 'probit' or 'logit', not {link!r}.")


def compute_log_probability(link: Link, f: Values) -> Values:
    """Compute log Φ(f) or log sigmoid(f). Both links are symmetric, so −f gives the complement."""
    return normal_log_cdf(f) if link == "probit" else jax.nn.log_sigmoid(f)


def apply_link(link: Link, probability: Values) -> tuple[Values, Values]:
    """Return the f at which the success probability is `probability`, and d probability / df there."""
    if link == "logit":
        return jnp.log(probability) - jnp.log1p(-probability), probability * (1 - probability)
    f = normal_quantile(probability)
    return f, jnp.exp(-0.5 * f**2) / math.sqrt(2 * math.pi)
