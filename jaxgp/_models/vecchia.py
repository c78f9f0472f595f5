"""Regression through inducing inputs plus nearest neighbors."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp

from .._data.dataset import Dataset, RowArguments
from .._data.memmap import AnyDataset
from .._data.rows import select_row_arguments
from .._data.validation import TableLike, get_feature_names, validate_integer
from .._inference.observations import compute_log_jacobian, fold_weights, to_latent_targets
from .._inference.vecchia import objective
from .._inference.vecchia.conditionals import ConditionedRows, VecchiaPrior
from .._inference.vecchia.rows import prepare_training_rows, sample_rows, select_rows
from .._initialization.components import (
    DEFAULT_JITTER,
    make_inducing_parameter,
    validate_gaussian,
    validate_jitter,
    validate_target_scale,
)
from .._initialization.from_data import KernelSpec, LikelihoodSpec, MeanSpec, initialize_parameters
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import freeze
from .._posterior.base import AbstractPosterior
from .._posterior.vecchia import VecchiaPosterior
from .._utils.device import get_policy
from .._utils.jit import jit_compile
from .._utils.module import replace
from .._utils.typing import KeyLike, Scalar
from ..kernels import AbstractKernel, Matern52
from ..kernels._base import validate_kernel
from ..kernels._columns import bind_columns
from ..likelihoods import AbstractGaussian, Gaussian
from ..means import Mean, MeanFunction, to_mean
from .conjugate import AbstractConjugateModel

_PREDICTION_NEIGHBOR_RATIO = 4


class VecchiaGP(AbstractConjugateModel):
    """GP regression through m inducing inputs and k nearest neighbors, in O(n k (k + m)²) time and O(n k) memory.

    This is the full-scale Vecchia approximation (Vecchia, 1988; Gyger, Furrer and Sigrist, 2025). It keeps the Nyström
    matrix Q = AᵀA, and approximates R = K − Q + σ²I by conditioning each row on its k nearest predecessors N in a
    fixed pseudorandom order. With r = y − mean(X),

        bᵢ = R_NN⁻¹ R_Ni      λᵢ = Rᵢᵢ − R_iN bᵢ      ãᵢ = aᵢ − A_N bᵢ      r̃ᵢ = rᵢ − bᵢᵀ r_N,

    and the objective is log N(r̃ | 0, ÃᵀÃ + diag λ). It is FITC at k = 0, Vecchia's approximation at m = 0, and the
    exact GP at k = n − 1. Distances are measured in the kernel's lengthscales, and derivatives hold N fixed.

    Args:
        kernel: The prior covariance.
        inducing: The inducing inputs Z, (m, d). By default there are none.
        num_neighbors: The number k of neighbors of a training row.
        num_prediction_neighbors: The number of neighbors of a test input; 4 k by default.
        num_training_rows: `gp.fit` trains on the conditionals of at most this many rows, an importance sample
            whose neighbors come from all rows. None trains on all. The objective and the posterior always use all.
        likelihood: AbstractGaussian noise, of variance 1 by default.
        mean: A mean function or any function of one row. Zero by default.
        target_scale: With several targets, the factor on the latent function of each. By default it is fixed at 1.
        jitter: Added to the diagonal of Kuu, relative to that diagonal. It grows if the factorization fails.

    Raises:
        TypeError: If a component is a class instead of an instance, or the likelihood is not Gaussian.
        ValueError: If `inducing` is not finite, or a count is not a non-negative integer.
    """

    kernel: AbstractKernel
    inducing: Parameter | None
    likelihood: AbstractGaussian
    mean: Mean
    num_neighbors: int = eqx.field(static=True)
    num_prediction_neighbors: int = eqx.field(static=True)
    num_training_rows: int | None = eqx.field(static=True)
    jitter: float = eqx.field(static=True)

    stage_count: ClassVar[int] = 3
    row_arguments: ClassVar[tuple[str, ...]] = ("noise", "mask", "weights", "offset")

    def __init__(
        self,
        kernel: AbstractKernel,
        inducing: TableLike = None,
        *,
        num_neighbors: int = 30,
        num_prediction_neighbors: int | None = None,
        num_training_rows: int | None = 4096,
        likelihood: AbstractGaussian | None = None,
        mean: MeanFunction | None = None,
        target_scale: TableLike = None,
        jitter: float = DEFAULT_JITTER,
    ) -> None:
        self.kernel = bind_columns(validate_kernel(kernel), get_feature_names(inducing))
        is_empty = inducing is None or getattr(inducing, "shape", ())[:1] == (0,)
        self.inducing = None if is_empty else make_inducing_parameter(inducing, self.kernel)
        self.likelihood = validate_gaussian(likelihood)
        self.mean = to_mean(mean)
        self.target_scale, self.target_names = validate_target_scale(target_scale), None
        self.num_neighbors = validate_integer(num_neighbors, "num_neighbors", minimum=0)
        if num_prediction_neighbors is None:
            num_prediction_neighbors = _PREDICTION_NEIGHBOR_RATIO * self.num_neighbors
        self.num_prediction_neighbors = validate_integer(
            num_prediction_neighbors, "num_prediction_neighbors", minimum=0
        )
        self.num_training_rows = (
            None if num_training_rows is None else validate_integer(num_training_rows, "num_training_rows")
        )
        self.jitter = validate_jitter(jitter)
        self.feature_names = get_feature_names(inducing)

    @classmethod
    def from_data(
        cls,
        X: TableLike,
        y: TableLike,
        *,
        num_inducing: int = 0,
        num_neighbors: int = 30,
        kernel: KernelSpec = Matern52,
        key: KeyLike = None,
        likelihood: LikelihoodSpec = Gaussian,
        mean: MeanSpec = None,
        priors: bool = True,
        **options: Any,
    ) -> Self:
        """Create a model whose initial values suit the data, in their own units.

        Args:
            X: Inputs, (n, d) or (n,).
            y: Targets, (n,) or (n, p).
            num_inducing: The number of inducing inputs, which is reduced to n if that is smaller. They are placed by
                k-means, and frozen if n exceeds `num_training_rows`, because they would overfit the training sample.
                With 0, the model is the plain Vecchia GP.
            num_neighbors: The number of neighbors of a training row.
            kernel: A class, an instance or an expression of them. Given values are kept, and the others are scaled to
                the data, with a lengthscale for each column.
            key: A PRNG key or a seed for the random choices; 0 by default.
            likelihood: A class, which is scaled to the data, or an instance, which is used as given.
            mean: Used as given. By default it is a trainable constant.
            priors: Whether the values that are scaled to the data get weak priors.
            options: `gp.RowArguments`, such as `noise=` and `mask=`. Other keywords are passed to the constructor.

        Returns:
            A model to pass to `gp.fit`.

        Raises:
            ValueError: If there are no unmasked rows, the shapes disagree, or an unmasked value is not finite.
        """
        num_inducing = validate_integer(num_inducing, "num_inducing", minimum=0)
        rows = {name: options.pop(name) for name in RowArguments.__annotations__ if name in options}
        initial = initialize_parameters(
            X,
            y,
            select_row_arguments(rows, cls.row_arguments, cls.__name__),
            kernel,
            likelihood,
            mean,
            num_inducing or None,
            key,
            priors,
        )
        model = cls(
            validate_kernel(initial.kernel),
            initial.inducing,
            num_neighbors=num_neighbors,
            likelihood=validate_gaussian(initial.likelihood),
            mean=initial.means[0],
            **options,
        )
        if model.inducing is not None and len(X) > (model.num_training_rows or len(X)):
            model = freeze(model, lambda model: model.inducing)
        return initial.attach_columns(model)

    def compute_posterior_and_objective(self, data: AnyDataset) -> tuple[AbstractPosterior, Scalar]:
        posterior, objectives = self._map_targets(VecchiaGP._condition_target, data)
        return self._combine_targets(posterior, data), objectives.sum() + compute_log_jacobian(self.likelihood, data)

    def prepare_stage(self, data: AnyDataset) -> tuple[ConditionedRows, Dataset]:
        """Return the rows to train on with their neighbors at the current lengthscales, and all rows."""
        assert isinstance(data, Dataset)
        return _sample_rows(replace(self, inducing=None), data)

    def compute_stage_objective(self, stage: tuple[ConditionedRows, Dataset]) -> Scalar:
        """Return the log density of the selected rows' conditionals, scaled to all rows."""
        rows, data = stage
        objectives = self._map_targets(VecchiaGP._compute_sample_objective, data, rows)
        return objectives.sum() + compute_log_jacobian(self.likelihood, data)

    def get_inducing_parameter(self) -> Parameter | None:
        return self.inducing

    def get_peak_element_count(self, data: AnyDataset) -> int:
        return min(len(data) * (self.num_neighbors + 1) ** 2, get_policy().chunk_elements)

    def _describe(self) -> str:
        neighbors = f"{self.num_neighbors} neighbors in training and {self.num_prediction_neighbors} in prediction"
        return f"{super()._describe()}, {neighbors}"

    def _compute_target_objective(self, data: AnyDataset) -> Scalar:
        assert isinstance(data, Dataset)
        rows, _ = select_rows(self.kernel, to_latent_targets(self.likelihood, data), self.num_neighbors)
        return self._compute_sample_objective(data, rows)

    def _compute_sample_objective(self, data: Dataset, rows: ConditionedRows) -> Scalar:
        """`rows` have latent targets, and index their neighbors in `data`."""
        data, noise_variance = prepare_training_rows(data), self.likelihood.variance.value
        latent_data, _ = fold_weights(noise_variance, to_latent_targets(self.likelihood, data))
        rows, log_constants = fold_weights(noise_variance, rows)
        factors = rows.row_mask * rows.row_factors
        log_density = objective.compute_objective(rows, self._factorize_prior(data), latent_data)
        return data.valid_row_count / jnp.maximum(factors.sum(), 1) * (log_density + (factors * log_constants).sum())

    def _compute_target_posterior(self, data: AnyDataset) -> VecchiaPosterior:
        return self._condition_target(data)[0]

    def _condition_target(self, data: AnyDataset) -> tuple[VecchiaPosterior, Scalar]:
        assert isinstance(data, Dataset)
        data, log_constants = fold_weights(self.likelihood.variance.value, to_latent_targets(self.likelihood, data))
        counts = self.num_neighbors, self.num_prediction_neighbors
        posterior, log_density = VecchiaPosterior.from_prior(
            self.likelihood, self._factorize_prior(data), data, *counts
        )
        return posterior, log_density + jnp.sum(log_constants)

    def _factorize_prior(self, data: Dataset) -> VecchiaPrior:
        Z = jnp.zeros((0, data.num_features), jnp.float64) if self.inducing is None else self.inducing.value
        return VecchiaPrior.from_inducing(self.kernel, self.mean, self.likelihood.variance.value, Z, self.jitter)


@jit_compile
def _sample_rows(model: VecchiaGP, data: Dataset) -> tuple[ConditionedRows, Dataset]:
    def sample_target(model: VecchiaGP, data: Dataset) -> ConditionedRows:
        data, size = to_latent_targets(model.likelihood, data), model.num_training_rows or len(data)
        return sample_rows(model._factorize_prior(data), data, model.num_neighbors, size)[0]

    return model._map_targets(sample_target, data), prepare_training_rows(data)
