"""The result of a fit, and its diagnostics."""

import html
import warnings
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._data.dataset import RowArguments
from .._data.memmap import AnyDataset
from .._data.validation import TableLike, to_numpy_if_concrete, validate_integer
from .._models.base import AbstractModel, call_with_padded_data
from .._models.conjugate import AbstractConjugateModel
from .._models.selection import HYPERPARAMETER_SAMPLE_COUNT
from .._optimizers.minimize import Minimum
from .._optimizers.status import Status
from .._parameters.summary import summary
from .._posterior.averaged import AveragedPosterior
from .._posterior.base import AbstractPosterior
from .._transforms.members import map_members
from .._utils.jit import jit_compile
from .._utils.random import to_key
from .._utils.typing import KeyLike
from .averaging import sample_models
from .diagnostics import DIAGNOSTIC_MESSAGES


class FitResult(Minimum):
    """The result of `fit`. Its `loss` and `history` are the negative of the objective plus the log prior.

    If a `VecchiaGP` trained on a subset, `history` holds estimates from that subset, and `loss` is of all rows.
    """

    posterior: AbstractPosterior
    """The posterior of `model`."""
    floored: Float[Array, "*batch"]
    """The number of rows whose conditional variance was negative from rounding error, and was clipped to zero.

    VFE, DTC and SoR clip the sum over a chunk, so they count whole chunks.
    """
    diagnostics: dict[str, Bool[Array, "*batch"]]
    """The flags `signal_collapsed`, `noise_collapsed`, `jitter_exceeds_noise` and `insufficient_inducing`."""

    @property
    def jitter(self) -> Float[Array, "*batch"]:
        """The relative jitter that the fitted model needed."""
        return self.posterior.jitter

    @property
    def degenerate(self) -> Bool[Array, "*batch"]:
        """Whether the signal or the noise variance has collapsed, whatever the status. `message` says which."""
        return self.diagnostics["signal_collapsed"] | self.diagnostics["noise_collapsed"]

    @property
    def insufficient_inducing(self) -> Bool[Array, "*batch"]:
        """Whether the inducing inputs of a `SparseGP` or `VariationalGP` leave structure in the data unexplained.

        It is set if the residuals of 512 rows have a significant correlation, above 0.2, with those of their nearest
        neighbors. A kernel that cannot represent the data, or an unfinished fit, also sets it.
        """
        flag = self.diagnostics.get("insufficient_inducing")
        return jnp.zeros_like(self.status_code, bool) if flag is None else flag

    @property
    def message(self) -> str:
        """The status and the diagnostics as text, with suggested remedies."""
        codes = to_numpy_if_concrete(self.status_code)
        if codes is None:
            return "The status is traced, so no message is available."
        diagnostics = [text for name, text in DIAGNOSTIC_MESSAGES.items() if np.any(self.diagnostics.get(name))]
        if codes.ndim == 0:
            return " ".join([self.status.message, *diagnostics])
        status_counts = ", ".join(f"{(codes == code).sum()} {Status(code)}" for code in np.unique(codes))
        return " ".join([f"{codes.size} fits: {status_counts}; {np.sum(self.degenerate)} degenerate.", *diagnostics])

    def average_hyperparameters(
        self,
        X: TableLike,
        y: TableLike,
        *,
        num_samples: int = HYPERPARAMETER_SAMPLE_COUNT,
        key: KeyLike = None,
        **rows: Unpack[RowArguments],
    ) -> AveragedPosterior:
        """Compute a posterior that includes the uncertainty in the hyperparameters, which matters on small data.

        The draws come from a Laplace approximation at the fit, corrected by importance sampling with 8 evaluations of
        the objective for each. Inducing inputs stay fixed.

        Args:
            X: The inputs of the fit.
            y: The targets of the fit.
            num_samples: The number of draws. Prediction time and memory are proportional to it.
            key: A PRNG key or a seed; 0 by default.
            rows: The `gp.RowArguments` of the fit.

        Returns:
            The mixture of the posteriors at the draws.

        Raises:
            TypeError: If the model's posterior has no closed form, as that of a `VariationalGP` does not.
        """
        if not isinstance(self.model, AbstractConjugateModel):
            raise TypeError(f"Averaging needs an exact, sparse or Vecchia model, got {type(self.model).__name__}.")
        arguments = to_key(key), validate_integer(num_samples, "num_samples")
        return call_with_padded_data(compute_averaged_posterior, *self.model.bind_data(X, y, **rows), *arguments)

    def __repr__(self) -> str:
        if not isinstance(self.status, Status):
            return f"FitResult({self.message})"
        heading = f"{type(self.model).__name__} after {self.steps} steps, loss {float(self.loss):.6g}"
        return f"{heading}\n{self.message}\n\n{summary(self.model)}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


@jit_compile
def compute_averaged_posterior(
    model: AbstractModel, data: AnyDataset, key: Array, sample_count: int
) -> AveragedPosterior:
    models = sample_models(model, data, key, sample_count)
    return AveragedPosterior.from_members(map_members(lambda model: model.compute_posterior(data), models))


def warn_if_degenerate(result: FitResult) -> None:
    """Issue a `RuntimeWarning` if a single concrete fit failed or is degenerate."""
    if not isinstance(result.status, Status):
        return
    # `result.degenerate` would compile a program for its `|`.
    flags = (flag for name, flag in result.diagnostics.items() if name != "insufficient_inducing")
    if result.status == Status.FAILED or any(flags):
        warnings.warn(result.message, RuntimeWarning, stacklevel=3)
