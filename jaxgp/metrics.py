"""Scores for predictions, averaged over rows. Lower is better, except for `coverage`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._data.validation import (
    NumericArray,
    TableLike,
    check_row_labels,
    check_values,
    get_feature_names,
    to_numeric_array,
    validate_matrix,
)
from ._posterior.prediction import NormalPrediction, Prediction, align_targets, broadcast_targets, get_row_axis
from ._utils.compat import normal_cdf
from ._utils.precision import float64, get_result_dtype
from .likelihoods import Bernoulli

__all__ = ["coverage", "crps", "nlpd", "rmse"]

Score = Float[Array, "*batch"]

_NUM_CRPS_QUANTILES = 64


def rmse(prediction: Prediction | TableLike, y: TableLike) -> Score:
    """Compute the root mean squared error, √(Σᵢ (meanᵢ − yᵢ)² / n).

    Args:
        prediction: A `Prediction`, or an array of predicted means of any real dtype. An array's last axis indexes
            rows, as in a batch from `vmap`, unless it or `y` is a data frame with one column per target.
        y: The targets, with shape (n,) or (n, 1), or (n, p) for several targets.

    Returns:
        A scalar or one score per target, for each member of a batched prediction.

    Raises:
        ValueError: If `y` has the wrong shape or is not finite, or if both are pandas objects with different
            row labels.
    """
    check_row_labels(prediction=prediction, y=y)
    mean: NumericArray
    if isinstance(prediction, Prediction):
        mean, row_axis, y = prediction.mean, get_row_axis(prediction), _validate_targets(prediction, y)
        if mean.shape != y.shape:
            raise ValueError(f"prediction.mean has shape {mean.shape}, but y has shape {y.shape}. Score it with nlpd.")
    else:
        mean, y, row_axis = _align_means(prediction, y)
    return jnp.sqrt(jnp.mean((float64(mean) - y) ** 2, row_axis)).astype(get_result_dtype(mean))


def nlpd(prediction: Prediction, y: TableLike) -> Score:
    """Compute the negative log predictive density, −Σᵢ log p(yᵢ) / n, in nats.

    Score observations with `predict_y`: `predict` omits the observation noise.

    Args:
        prediction: The result of `predict_y`.
        y: The targets, with shape (n,) or (n, 1), or (n, p) for several targets.

    Returns:
        A scalar or one score per target, for each member of a batched prediction.

    Raises:
        TypeError: If `prediction` is not a `Prediction`.
        ValueError: If `y` has the wrong shape or is not finite.
    """
    _check_finite(y)
    return -_validate_prediction(prediction).log_prob(y).mean(get_row_axis(prediction))


def crps(prediction: Prediction, y: TableLike) -> Score:
    """Compute the continuous ranked probability score, ∫ (F(t) − 1[t ≥ y])² dt, in the units of y.

    The score is exact for normal predictions. For others it is twice the pinball loss, averaged over 64 quantiles.
    See Gneiting and Raftery (2007), "Strictly proper scoring rules, prediction, and estimation".

    Args:
        prediction: The result of `predict_y`.
        y: The targets, with shape (n,) or (n, 1), or (n, p) for several targets.

    Returns:
        A scalar or one score per target, for each member of a batched prediction.

    Raises:
        TypeError: If `prediction` is not a `Prediction`.
        ValueError: If `y` has the wrong shape or is not finite.
    """
    mean = _validate_prediction(prediction).mean
    y, row_axis = _validate_targets(prediction, y), get_row_axis(prediction)
    if isinstance(prediction, NormalPrediction):
        scores = _compute_normal_crps(float64(mean), float64(prediction.std), y)
        return scores.mean(row_axis).astype(get_result_dtype(mean))
    levels = float64((np.arange(_NUM_CRPS_QUANTILES) + 0.5) / _NUM_CRPS_QUANTILES)

    def compute_pinball_loss(level: Array) -> Array:
        error = y - prediction.quantile(level)
        return (error * (level - (error < 0))).mean(row_axis)

    return 2 * jax.lax.map(compute_pinball_loss, levels).mean(0).astype(get_result_dtype(mean))


def coverage(prediction: Prediction, y: TableLike, level: float = 0.95) -> Score:
    """Compute the fraction of targets inside the central interval. Calibrated predictions score about `level`.

    Args:
        prediction: The result of `predict_y`.
        y: The targets, with shape (n,) or (n, 1), or (n, p) for several targets.
        level: The probability that the interval contains.

    Returns:
        A scalar or one score per target, for each member of a batched prediction.

    Raises:
        TypeError: If `prediction` is not a `Prediction`.
        ValueError: If `y` has the wrong shape or is not finite, or if `level` is not in (0, 1).
    """
    lower, upper = _validate_prediction(prediction).interval(level)
    y = _validate_targets(prediction, y)
    return ((lower <= y) & (y <= upper)).astype(lower.dtype).mean(get_row_axis(prediction))


@jax.jit
def _compute_normal_crps(mean: Array, std: Array, y: Array) -> Array:
    z = (y - mean) / (std + 1e-150)
    density_term = math.sqrt(2 / math.pi) * jnp.exp(-0.5 * z**2) - 1 / math.sqrt(math.pi)
    return (y - mean) * (2 * normal_cdf(z) - 1) + std * density_term


def _validate_targets(prediction: Prediction, y: TableLike) -> Array:
    _check_finite(y)
    y = align_targets(prediction, y)
    is_binary = isinstance(getattr(prediction, "likelihood", None), Bernoulli)
    return float64(y > 0 if is_binary else y)  # Bernoulli predicts 0 or 1, also for labels -1 and 1.


def _align_means(prediction: TableLike, y: TableLike) -> tuple[NumericArray, Array, int]:
    """Return the means, the targets and their row axis."""
    _check_finite(y)
    mean_names, target_names = get_feature_names(prediction) or (), get_feature_names(y) or ()
    has_several_targets = max(len(mean_names), len(target_names)) > 1
    if has_several_targets and mean_names and target_names:
        prediction = validate_matrix(prediction, "prediction", feature_names=target_names)
    mean = to_numeric_array(prediction, "prediction")
    mean = mean[:, 0] if mean.shape[1:] == (1,) else mean
    if mean.ndim == 0:
        raise ValueError("prediction has shape (), but (n,) is expected, with one mean per row.")
    row_axis = -2 if has_several_targets and mean.ndim > 1 else -1
    return mean, float64(broadcast_targets(y, mean.shape, row_axis)), row_axis


def _check_finite(y: TableLike) -> None:
    check_values(np.isfinite, to_numeric_array(y, "y"), "y", "targets must be finite.")


def _validate_prediction(prediction: Prediction) -> Prediction:
    if not isinstance(prediction, Prediction):
        raise TypeError(f"prediction must be the result of posterior.predict_y, got {type(prediction).__name__}.")
    return prediction
