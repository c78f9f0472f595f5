"""The collapsed approximations.

Each objective is log N(y | mean, Q + diag λ) − Σᵢ penaltyᵢ, where Q = Kfu Kuu⁻¹ Kuf is the Nyström matrix. An
approximation computes λ and the penalty from a row's noise variance σ² and its conditional variance
d = k(x, x) − Q(x, x).
"""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp

from ..._data.validation import TableLike, check_values, to_numeric_array
from ..._parameters.parameter import Parameter
from ..._utils.module import Module
from ..._utils.typing import RowValues


class Approximation(Module):
    """The base class of collapsed approximations. A subclass defines `terms`."""

    predicts_unexplained: ClassVar[bool] = True
    """Whether predictive variances include the conditional variance d."""

    @abc.abstractmethod
    def terms(self, noise: RowValues, unexplained: RowValues) -> tuple[RowValues, RowValues]:
        """Compute each row's variance λ and penalty in log N(y | mean, Q + diag λ) − Σᵢ penaltyᵢ.

        Args:
            noise: Each row's noise variance σ².
            unexplained: Each row's conditional variance d = k(x, x) − Q(x, x).

        Returns:
            λ and the penalty, with one value for each row.
        """


class AbstractTraceApproximation(Approximation):
    """λ = σ² and penalty = `trace_weight` · d / 2σ². The objective is linear in d, so its gradient is cheaper."""

    trace_weight: eqx.AbstractClassVar[int]

    def terms(self, noise: RowValues, unexplained: RowValues) -> tuple[RowValues, RowValues]:
        return noise, self.trace_weight * unexplained / (2 * noise)


class SoR(AbstractTraceApproximation):
    """Subset of regressors: λ = σ², no penalty, and Q instead of the kernel in predictions.

    Predictive variances therefore fall to zero far from the inducing inputs (Quiñonero-Candela and Rasmussen, 2005).
    """

    trace_weight: ClassVar[int] = 0
    predicts_unexplained: ClassVar[bool] = False


class DTC(AbstractTraceApproximation):
    """Deterministic training conditional: λ = σ² and no penalty (Seeger, Williams and Lawrence, 2003).

    It has the objective and the mean of `SoR`, with variances that return to the prior's.
    """

    trace_weight: ClassVar[int] = 0


class VFE(AbstractTraceApproximation):
    """Variational free energy: λ = σ² and penalty = d / 2σ² (Titsias, 2009).

    It is a lower bound on the exact log marginal likelihood.
    """

    trace_weight: ClassVar[int] = 1


class TightVFE(Approximation):
    """A tighter lower bound than `VFE`: λ = σ² and penalty = ½ log(1 + d / σ²) (Titsias, 2025)."""

    def terms(self, noise: RowValues, unexplained: RowValues) -> tuple[RowValues, RowValues]:
        return noise, 0.5 * jnp.log1p(unexplained / noise)


class FITC(Approximation):
    """Fully independent training conditional: λ = σ² + d and no penalty (Snelson and Ghahramani, 2006).

    It tends to underestimate the noise variance.
    """

    def terms(self, noise: RowValues, unexplained: RowValues) -> tuple[RowValues, RowValues]:
        return noise + unexplained, jnp.zeros_like(noise)


class PowerEP(Approximation):
    """Power EP: λ = σ² + α d and penalty = (1 − α) / 2α · log(1 + α d / σ²) (Bui, Yan and Turner, 2017).

    Args:
        alpha: The power α in (0, 1]: `FITC` at 1, and `VFE` in the limit of 0. A number is held fixed in training,
            and a `gp.Parameter` is trained.

    Raises:
        ValueError: If `alpha` is outside (0, 1].
    """

    alpha: Parameter

    def __init__(self, alpha: TableLike = 0.5) -> None:
        if not isinstance(alpha, Parameter):
            requirement = "it must be in (0, 1]. The limit of 0 is gp.VFE()."
            check_values(lambda a: (a > 0) & (a <= 1), to_numeric_array(alpha, "alpha"), "alpha", requirement)
            alpha = Parameter(alpha, frozen=True)
        self.alpha = alpha

    def terms(self, noise: RowValues, unexplained: RowValues) -> tuple[RowValues, RowValues]:
        alpha = self.alpha.value
        return noise + alpha * unexplained, (1 - alpha) / (2 * alpha) * jnp.log1p(alpha * unexplained / noise)
