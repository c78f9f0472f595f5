"""The choice of a model and its sizes from the data."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import _linalg as linalg
from .._data.dataset import Dataset, RowArguments, compute_masked_mean_std, compute_total_weight, count_valid_rows
from .._data.loading import load_dataset
from .._data.padding import pad_to_bucket
from .._data.rows import select_row_arguments
from .._data.validation import TableLike, validate_integer
from .._inference.observations import to_latent_targets
from .._inference.vecchia.embedding import embed_inputs
from .._inference.vecchia.rows import prepare_training_rows
from .._inference.vecchia.search import MISSING, find_nearest
from .._initialization.components import check_data_compatibility, validate_gaussian
from .._initialization.from_data import KernelSpec, initialize_from_dataset
from .._initialization.periods import PERIODIC_KERNELS
from .._initialization.scaling import InputStatistics, scale_kernel
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import freeze, map_parameters
from .._utils.device import select_policy
from .._utils.jit import jit_compile
from .._utils.module import replace
from .._utils.precision import float64, is_traced
from .._utils.random import to_key
from .._utils.typing import KeyLike
from ..kernels import AbstractKernel, Matern52, Stationary
from ..kernels._columns import add_categorical_kernels
from ..kernels._expression import list_leaves
from ..likelihoods import AbstractGaussian, Gaussian
from ..means import Constant
from .exact import ExactGP
from .smoothness import add_short_scale, fit_pilot_model, select_smoothness
from .sparse import SparseGP
from .vecchia import VecchiaGP

_MIN_ROWS_FOR_SMOOTHNESS = 100
_INDUCING_COUNTS = (128, 256)
_MAX_CONDITIONAL_VARIANCE = 0.02
"""Relative to the noise variance. The VFE bound then loses at most 0.01 nats per row."""
_MAX_COMPETITIVE_VARIANCE = 0.15
"""The limit where neighbors are inefficient as well, and training will move the inducing inputs."""
_MAX_INDUCING_TRAINING_COST = 2e9
"""Above this n m², the inducing inputs are frozen, because training them takes several times as many steps."""
_NEIGHBOR_COUNTS = {120: 30, 240: 40, 480: 60}
"""Maps each candidate for `num_prediction_neighbors` to its `num_neighbors`."""
_MAX_NEIGHBOR_LOSS = 0.02
"""The expected increase in NLPD, relative to the most neighbors, that is accepted for a cheaper model."""
_MIN_INITIAL_NOISE_RATIO = 0.03
"""Relative to the noise variance that the pilot starts from."""
_PERIODIC_INDUCING_COUNT = 32
"""Near neighbors can all lie in one cycle, so inducing inputs carry what the cycles share."""
_PROBE_COUNT = 48
_MAX_AVERAGED_ROWS = 50
HYPERPARAMETER_SAMPLE_COUNT = 32


def select_model(
    X: TableLike,
    y: TableLike,
    *,
    kernel: KernelSpec | None = None,
    max_exact: int = 1500,
    key: KeyLike = None,
    likelihood: type[AbstractGaussian] | AbstractGaussian = Gaussian,
    priors: bool = True,
    **rows: Unpack[RowArguments],
) -> ExactGP | SparseGP | VecchiaGP:
    """Choose a regression model, its sizes and its smoothness from the data. It cannot run under `jit`.

    Short Vecchia fits on 2,048 rows choose among the Matérn-1/2, 3/2, 5/2 and RBF kernels. Up to `max_exact` rows get
    an `ExactGP`, whose fit is averaged over hyperparameters up to 50 rows. Larger data get a `SparseGP` if at most 256
    inducing inputs leave a conditional variance well below the noise. Otherwise they get a `VecchiaGP`, with as many
    neighbors as still lower the predictive variance. Larger data in one column get a sum of a long and a short scale,
    if that fits clearly better.

    Args:
        X: Inputs, (n, d) or (n,).
        y: Targets, (n,) or (n, p).
        kernel: A class or an instance, as for `from_data`. By default the smoothness is chosen.
        max_exact: The largest number of unmasked rows that get an `ExactGP`.
        key: A PRNG key or a seed for the random choices; 0 by default.
        likelihood: `Gaussian` or `LogNormal`, as a class or an instance.
        priors: As for `from_data`. Without them, hyperparameters are not averaged.
        rows: `noise=`, `mask=` and the other data for each row: see `gp.RowArguments`.

    Returns:
        A model to pass to `gp.fit`. `gp.summary(model)` shows what was chosen.

    Raises:
        TypeError: If an argument is traced.
        ValueError: If there are no unmasked rows, the shapes disagree, or an unmasked value is not finite.
    """
    if is_traced((X, y, kernel, key, rows)):
        raise TypeError("select_model cannot run under jit or vmap, because it chooses shapes. Use from_data there.")
    max_exact, key = validate_integer(max_exact, "max_exact", minimum=0), to_key(key)
    columns = select_row_arguments(rows, VecchiaGP.row_arguments + ("gradients",), "select_model")
    template = validate_gaussian(likelihood() if isinstance(likelihood, type) else likelihood)
    data = load_dataset(X, y, columns, lambda _: None, stream=False)
    row_count = count_valid_rows(data)
    options: dict[str, Any] = {"key": key, "likelihood": likelihood, "priors": priors, **columns}
    if data.has_gradients:  # Only these two models take them.
        is_small = row_count * (data.num_features + 1) <= 2 * max_exact
        return (ExactGP if is_small else SparseGP).from_data(X, y, kernel=kernel or Matern52, **options)
    if row_count <= max_exact and (kernel is not None or row_count < _MIN_ROWS_FOR_SMOOTHNESS):
        exact = ExactGP.from_data(X, y, kernel=kernel or Matern52, **options)
        is_averaged = priors and max(row_count, compute_total_weight(data)) <= _MAX_AVERAGED_ROWS
        return replace(exact, num_hyperparameter_samples=HYPERPARAMETER_SAMPLE_COUNT * bool(is_averaged))

    # The pilot is a Gaussian model of the first target, on the latent scale.
    check_data_compatibility((), template, data)
    has_several_targets = data.num_targets is not None
    with select_policy(data, 0, len(data)):
        data, pilot = _initialize_pilot(
            pad_to_bucket(data), template, add_categorical_kernels(Matern52, data.feature_names)
        )
    if kernel is None:
        pilot, kernel = select_smoothness(pilot, data)
        if row_count <= max_exact:
            return ExactGP.from_data(X, y, kernel=kernel, **options)
        if data.num_features == 1 and isinstance(pilot.kernel, Stationary):
            pilot = add_short_scale(pilot, data)
    else:
        initial = initialize_from_dataset(data, kernel, Gaussian, pilot.mean, None, key, priors)
        pilot = fit_pilot_model(replace(pilot, kernel=initial.kernel), data)

    options["kernel"] = kernel if has_several_targets else pilot.kernel
    num_inducing, num_prediction_neighbors = _select_sizes(pilot, data, key, row_count)
    if isinstance(likelihood, type) and not has_several_targets:
        noise_variance = pilot.likelihood.variance
        if not num_inducing and num_prediction_neighbors > min(_NEIGHBOR_COUNTS):
            # The pilot's few neighbors cannot resolve a small noise variance, whose gradient vanishes if it is too low.
            raw = float64(max(float(noise_variance.raw), np.log(_MIN_INITIAL_NOISE_RATIO)))
            noise_variance = replace(noise_variance, raw=raw)
        options["likelihood"] = replace(template, variance=noise_variance)
    if num_inducing:
        sparse = SparseGP.from_data(X, y, num_inducing=num_inducing, **options)
        return sparse if _can_train_inducing(num_inducing, row_count) else freeze(sparse, lambda model: model.inducing)
    sizes: dict[str, Any] = {
        "num_neighbors": _NEIGHBOR_COUNTS[num_prediction_neighbors],
        "num_prediction_neighbors": num_prediction_neighbors,
    }
    if any(isinstance(leaf, PERIODIC_KERNELS) for leaf, _ in list_leaves(pilot.kernel, range(data.num_features))):
        sizes["num_inducing"] = _PERIODIC_INDUCING_COUNT
    if has_several_targets or "num_inducing" in sizes:
        return freeze(VecchiaGP.from_data(X, y, **sizes, **options), lambda model: model.mean)
    model = VecchiaGP(pilot.kernel, likelihood=options["likelihood"], mean=pilot.mean, **sizes)
    return replace(model, feature_names=data.feature_names)


def _can_train_inducing(num_inducing: int, row_count: float | Array) -> bool:
    return bool(row_count * num_inducing**2 <= _MAX_INDUCING_TRAINING_COST)


def _select_sizes(pilot: VecchiaGP, data: Dataset, key: Array, row_count: float | Array) -> tuple[int, int]:
    """Return the fewest inducing inputs that suffice, or 0 if none do, and the fewest prediction neighbors."""
    conditional_variances, neighbor_losses = _estimate_errors(pilot, data, key)
    neighbor_count = min(count for count, loss in neighbor_losses.items() if loss < _MAX_NEIGHBOR_LOSS)
    for count, variance in conditional_variances.items():
        is_competitive = neighbor_count > min(_NEIGHBOR_COUNTS) and count == max(_INDUCING_COUNTS)
        is_competitive &= _can_train_inducing(count, row_count)
        if variance < (_MAX_COMPETITIVE_VARIANCE if is_competitive else _MAX_CONDITIONAL_VARIANCE):
            return count, neighbor_count
    return 0, neighbor_count


def _estimate_errors(pilot: VecchiaGP, data: Dataset, key: Array) -> tuple[dict[int, float], dict[int, float]]:
    """Return the conditional variance for each number of inducing inputs, and the loss for each number of neighbors."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    sample = np.resize(rng.permutation(np.flatnonzero(data.row_mask)), max(_NEIGHBOR_COUNTS) + 1).astype(np.int32)
    conditional, predictive = map(np.asarray, _compute_variances(pilot.kernel, pilot.likelihood, data, sample))
    losses = 0.5 * np.log(predictive / predictive[:, -1:]).mean(0)
    # Inducing inputs from k-means do about as well as one and a half times as many random ones.
    variances = {count: conditional[count : 2 * count].mean() for count in _INDUCING_COUNTS}
    return variances, {count: losses[count - 1] for count in _NEIGHBOR_COUNTS}


@jit_compile
def _initialize_pilot(data: Dataset, likelihood: AbstractGaussian, kernel_spec: Any) -> tuple[Dataset, VecchiaGP]:
    """Return the rows, and a model that is scaled to their moments."""
    data = prepare_training_rows(to_latent_targets(likelihood, data.select_target(0)))
    target_mean, target_std = compute_masked_mean_std(data.y, data.row_weights)
    inputs = InputStatistics(data.X, data.row_weights, *compute_masked_mean_std(data.X, data.row_weights))
    kernel = map_parameters(
        lambda parameter: replace(parameter, is_default=False), scale_kernel(kernel_spec, inputs, target_std**2)
    )
    likelihood = Gaussian.scaled_to(data.y, data.row_weights)
    # Conditionals on near neighbors barely identify a constant, yet predictions in gaps revert to it.
    mean = Constant(Parameter(target_mean, scale=target_std, frozen=True))
    return data, VecchiaGP(kernel, likelihood=likelihood, mean=mean)


@jit_compile
def _compute_variances(
    kernel: AbstractKernel, likelihood: AbstractGaussian, data: Dataset, sample: Int[np.ndarray | Array, " size"]
) -> tuple[Float[Array, " size"], Float[Array, "probes k"]]:
    """Return two conditional variances for every size of the conditioning set, each from one Cholesky factor.

    The first is of f at each row of `sample` given f at the earlier ones, relative to the noise. The second is of y at
    a few of those rows given y at their 1, 2, ... nearest other rows.
    """
    noise = data.get_noise_variances(likelihood.variance.value)
    points = embed_inputs(kernel, data.X, data)
    nearest = find_nearest(points, data.row_mask, points[sample[:_PROBE_COUNT]], len(sample))

    def factorize(item: tuple[Array, Array]) -> tuple[Array, Array]:
        indices, noise_weight = item
        diagonal = jnp.where(indices == MISSING, float64(1e100), noise_weight * noise[indices])
        K = linalg.add_diagonal(kernel.gram(data.X[indices]), diagonal)
        squares = linalg.compute_jittered_cholesky(K, 0 * diagonal, float64(1e-12)) ** 2
        return linalg.get_diagonal(squares), jnp.cumsum(squares[-1, ::-1])[::-1][1:]

    index_sets = jnp.vstack([sample, jnp.roll(nearest, -1, 1)])
    diagonals, predictive = jax.lax.map(factorize, (index_sets, float64(np.arange(len(index_sets)) > 0)))
    return diagonals[0] / noise[sample].mean(), predictive[1:]
