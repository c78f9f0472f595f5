"""The exact GP."""

from typing import Self, Unpack

import equinox as eqx
import jax

from .._data.dataset import Dataset, RowArguments
from .._data.memmap import AnyDataset
from .._data.padding import pad_rows, pad_to_bucket
from .._data.rows import select_row_arguments
from .._data.sharding import replicate_dataset
from .._data.validation import TableLike, validate_integer
from .._inference import exact
from .._inference.derivatives import DifferentiatedKernel
from .._inference.observations import fold_weights, prepare_observations
from .._initialization.components import validate_gaussian, validate_target_scale
from .._initialization.from_data import KernelSpec, LikelihoodSpec, initialize_parameters
from .._posterior.base import AbstractPosterior
from .._posterior.posterior import Posterior
from .._utils.module import replace
from .._utils.typing import KeyLike, Scalar
from ..kernels import AbstractKernel, Matern52
from ..kernels._base import validate_kernel
from ..likelihoods import AbstractGaussian, Gaussian
from ..means import Mean, MeanFunction, to_mean
from .conjugate import AbstractConjugateModel


class ExactGP(AbstractConjugateModel):
    """GP regression without approximation, in O(n³) time and O(n²) memory (Rasmussen and Williams, 2006).

    The objective is log N(y | mean, K + σ²I).

    Args:
        kernel: The prior covariance.
        likelihood: AbstractGaussian noise, of variance 1 by default.
        mean: A mean function or any function of one row. Zero by default.
        target_scale: With several targets, the factor on the latent function of each. By default it is fixed at 1.
        num_hyperparameter_samples: If positive, the posterior of `gp.fit` is averaged over this many draws of the
            hyperparameters: see `FitResult.average_hyperparameters`.

    Raises:
        TypeError: If a component is a class instead of an instance, or the likelihood is not Gaussian.
    """

    kernel: AbstractKernel
    likelihood: AbstractGaussian
    mean: Mean
    num_hyperparameter_samples: int = eqx.field(static=True, default=0)

    def __init__(
        self,
        kernel: AbstractKernel,
        *,
        likelihood: AbstractGaussian | None = None,
        mean: MeanFunction | None = None,
        target_scale: TableLike = None,
        num_hyperparameter_samples: int = 0,
    ) -> None:
        self.kernel = validate_kernel(kernel)
        self.likelihood = validate_gaussian(likelihood)
        self.mean = to_mean(mean)
        self.target_scale, self.target_names = validate_target_scale(target_scale), None
        self.feature_names = None
        self.num_hyperparameter_samples = validate_integer(
            num_hyperparameter_samples, "num_hyperparameter_samples", minimum=0
        )

    @classmethod
    def from_data(
        cls,
        X: TableLike,
        y: TableLike,
        *,
        kernel: KernelSpec = Matern52,
        key: KeyLike = None,
        likelihood: LikelihoodSpec = Gaussian,
        mean: MeanFunction | None = None,
        priors: bool = True,
        **rows: Unpack[RowArguments],
    ) -> Self:
        """Create a model whose initial values suit the data, in their own units.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, p).
            kernel: A class, an instance or an expression of them. Given values are kept, and the others are scaled to
                the data, with a lengthscale for each column.
            key: A PRNG key or a seed for the random choices; 0 by default.
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.
            likelihood: A class, which is scaled to the data, or an instance, which is used as given.
            mean: Used as given. By default it is a trainable constant.
            priors: Whether the values that are scaled to the data get weak priors.

        Returns:
            A model to pass to `gp.fit`.

        Raises:
            ValueError: If there are no unmasked rows, the shapes disagree, or an unmasked value is not finite.
        """
        initial = initialize_parameters(
            X,
            y,
            select_row_arguments(rows, cls.row_arguments, cls.__name__),
            kernel,
            likelihood,
            mean,
            None,
            key,
            priors,
        )
        model = cls(
            validate_kernel(initial.kernel), likelihood=validate_gaussian(initial.likelihood), mean=initial.means[0]
        )
        return initial.attach_columns(model)

    def condition(
        self,
        X: TableLike,
        y: TableLike,
        *,
        capacity: int | None = None,
        **rows: Unpack[RowArguments],
    ) -> AbstractPosterior:
        """Condition on data at the current parameters, without training.

        Args:
            X: Inputs, (n, d) or (n,). With no rows, the result is the prior.
            y: Targets, (n,) or (n, p).
            rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.
            capacity: The number of rows that the posterior can hold. If it is given, `update` keeps every shape, so
                the posterior can be a `scan` carry. Each update then takes O(capacity³).

        Returns:
            The posterior.

        Raises:
            ValueError: If the shapes disagree, an unmasked value is not finite, or n exceeds `capacity`.
        """
        model, data = self.bind_data(X, y, **rows)
        if capacity is None:
            return model._condition_and_warn(pad_to_bucket(data))
        assert isinstance(data, Dataset)
        capacity = validate_integer(capacity, "capacity", minimum=max(len(data), 1))
        posterior = model._condition_and_warn(pad_rows(replicate_dataset(data), capacity))
        return jax.tree.map(
            lambda node: replace(node, has_fixed_capacity=True) if _is_update_state(node) else node,
            posterior,
            is_leaf=_is_update_state,
        )

    def get_peak_element_count(self, data: AnyDataset) -> int:
        return (len(data) * (data.num_features + 1 if data.has_gradients else 1)) ** 2

    def _compute_target_objective(self, data: AnyDataset) -> Scalar:
        assert isinstance(data, Dataset)
        data, (kernel, mean), gram = replicate_dataset(data), self._get_prior(data), None
        if isinstance(kernel, DifferentiatedKernel) and data.has_gradients:
            gram = kernel.compute_stacked_gram(data.fill_masked_rows().X)
        return exact.compute_objective(kernel, mean, *prepare_observations(self.likelihood, data), gram)

    def _compute_target_posterior(self, data: AnyDataset) -> Posterior:
        assert isinstance(data, Dataset)
        noise_variance, rows = prepare_observations(self.likelihood, replicate_dataset(data))
        rows, _ = fold_weights(noise_variance, rows)
        latent = exact.condition(*self._get_prior(data), noise_variance, rows)
        update_state = exact.ExactUpdateState(exact.fill_optional_columns(rows))
        return Posterior(self.likelihood, (latent,), update_state, feature_names=data.feature_names)

    def _describe(self) -> str:
        count = self.num_hyperparameter_samples
        return super()._describe() + (f", averaged over {count} hyperparameter samples" if count else "")


def _is_update_state(node: object) -> bool:
    return isinstance(node, exact.ExactUpdateState)
