"""The posterior of a fitted model, and its degeneracy flags."""

import jax.numpy as jnp

from .._data.memmap import AnyDataset
from .._models.base import AbstractModel
from .._parameters.tree_utils import log_prior
from .._posterior.base import JITTER_MESSAGE, AbstractPosterior
from .._utils.jit import jit_compile
from .._utils.typing import Flag, Scalar

DIAGNOSTIC_MESSAGES = {
    "signal_collapsed": (
        "The fit is degenerate: the signal has collapsed, so the model explains the data as noise around its mean. "
        "If y does depend on X, try restarts=4, more inducing inputs, or a shorter initial lengthscale; "
        "from_data chooses initial values in the units of the data."
    ),
    "noise_collapsed": (
        "The fit is degenerate: the noise variance has fallen toward its lower bound, and the conditional variance "
        "of the approximation replaces it. FITC is prone to this. "
        "Try gp.VFE(), or freeze the inducing inputs or the noise."
    ),
    "jitter_exceeds_noise": JITTER_MESSAGE,
    "insufficient_inducing": (
        "The inducing inputs are insufficient: neighboring rows have correlated residuals, so structure in the data "
        "is treated as noise and latent intervals are too narrow. Increase num_inducing, or for Gaussian noise use "
        "gp.select_model(X, y) or gp.VecchiaGP, which resolve short lengthscales."
    ),
}


@jit_compile
def evaluate_fitted_model(
    model: AbstractModel, data: AnyDataset
) -> tuple[Scalar | None, AbstractPosterior, Scalar, dict[str, Flag]]:
    """Return the `loss`, `posterior`, `floored` and `diagnostics` of a `FitResult`.

    The loss is None after a single stage, whose optimizer has already evaluated it.
    """
    if model.stage_count == 1:
        loss, posterior = None, model.compute_posterior(data)
    else:
        posterior, objective = model.compute_posterior_and_objective(data)
        loss = -objective - log_prior(model)
    diagnostics = dict.fromkeys(DIAGNOSTIC_MESSAGES, jnp.zeros((), bool)) | posterior.compute_diagnostics(data)
    diagnostics["jitter_exceeds_noise"] = posterior.is_jitter_dominant(data)
    return loss, posterior, posterior.clipped_variance_count, diagnostics
