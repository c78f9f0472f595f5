"""How the classes and fields of format version 1 map to the current ones, for both files and pickles."""

from collections.abc import Callable
from typing import Any

CLASS_RENAMES = {
    "Whitened": "WhitenedGaussian",
    "Latent": "LatentPosterior",
    "Basis": "PriorFactorization",
    "CollapsedEvidence": "CollapsedUpdateState",
    "ExactEvidence": "ExactUpdateState",
    "Sums": "SufficientStatistics",
    "Rows": "Dataset",
    "MixedPrediction": "MarginalizedPrediction",
    "_Paths": "PathwiseSamples",
    "_Waves": "RandomFourierFeatures",
}
"""Maps a version 1 name to its key in `registry.SAVED_CLASSES`. Unchanged names are omitted."""

FIELD_RENAMES: dict[str, dict[str, str | None]] = {
    "ExactGP": {"names": "feature_names"},
    "SparseGP": {"names": "feature_names"},
    "VariationalGP": {"names": "feature_names"},
    "WhitenedGaussian": {"root": "covariance_factor"},
    "Parameter": {"origin": "offset", "bounded": "bound_kind"},
    "Minimum": {"code": "status_code"},
    "FitResult": {"problems": "diagnostics"},
    "Posterior": {"evidence": "update_state", "names": "feature_names"},
    "LatentPosterior": {
        "basis": "prior",
        "q_root": "q_covariance_factor",
        "weights": "representer_weights",
        "spread": "variance_factor",
        "has_unexplained": "includes_conditional_variance",
    },
    "PriorFactorization": {
        "inputs": "conditioning_inputs",
        "whitener": "inverse_cholesky",
        "nugget": "diagonal_offset",
    },
    "CollapsedUpdateState": {"sums": "statistics"},
    "ExactUpdateState": {"rows": "data"},
    "SufficientStatistics": {
        "outer": "precision_sum",
        "inner": "information_vector",
        "squares": "squared_residual_sum",
        "log_variances": "log_variance_sum",
        "unexplained": "conditional_variance_sum",
        "floored": "clipped_variance_count",
        "rows": "row_count",
    },
    "Dataset": {"names": "feature_names"},
    "SampledFunctions": {"paths": "groups", "names": "feature_names"},
    "PathwiseSamples": {"inputs": "conditioning_inputs", "weights": "representer_weights", "prior": "prior_samples"},
    "priors.LogNormal": {"logarithm": "base_distribution"},
}
"""Maps a current class name to its version 1 field names and their current names, or None for a dropped field."""

_BOUND_KINDS = {"neither": "none", "below": "lower", "above": "upper", "both": "both"}
_DIAGNOSTIC_NAMES = {"no_signal": "signal_collapsed", "no_noise": "noise_collapsed"}


def _convert_parameter(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"bound_kind": _BOUND_KINDS[fields["bound_kind"]]}


def _convert_fit_result(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"diagnostics": {_DIAGNOSTIC_NAMES[name]: flag for name, flag in fields["diagnostics"].items()}}


FIELD_CONVERTERS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "Parameter": _convert_parameter,
    "FitResult": _convert_fit_result,
}
"""Maps a current class name to a function of its renamed fields, whose values are already deserialized."""
