"""What a closed-form posterior retains of its data."""

import abc
from typing import Self

import equinox as eqx

from .._data.memmap import AnyDataset
from .._utils.module import Module
from .._utils.precision import float64
from .._utils.typing import Mask, RowValues, Scalar
from .conditional import LatentPosterior, PriorFactorization


class AbstractUpdateState(Module):
    """The state that lets a posterior with Gaussian noise condition on more rows."""

    has_inducing_inputs: eqx.AbstractClassVar[bool]

    @abc.abstractmethod
    def update(
        self, prior: PriorFactorization, noise_variance: Scalar, data: AnyDataset
    ) -> tuple[Self, LatentPosterior]:
        """Return the state and the latent posterior after conditioning on `data` as well."""

    @abc.abstractmethod
    def compute_leave_one_out(
        self, latent: LatentPosterior, noise_variance: Scalar, data: AnyDataset
    ) -> tuple[RowValues, RowValues]:
        """Return the mean and variance of each y in the training `data`, given all the other rows."""

    @abc.abstractmethod
    def compute_jitter_variance(self, prior: PriorFactorization) -> Scalar:
        """Return the variance that the jitter adds to an observation."""

    def reserve_rows(self, data: AnyDataset) -> Self:
        """Return a state with capacity for the rows of `data`."""
        return self

    @property
    def input_mask(self) -> Mask | None:
        """False for each of the prior's conditioning inputs that is padding or was masked."""
        return None

    def compute_effective_noise(self, noise_variance: Scalar) -> Scalar:
        """Return the variance that the approximation treats as independent noise in a typical row."""
        return noise_variance

    @property
    def clipped_variance_count(self) -> Scalar:
        """How many rows had a conditional variance that rounding made negative."""
        return float64(0)
