"""The classes in the file format, and the migration of their names and fields from earlier format versions.

The keys of `SAVED_CLASSES` and the field names of its classes define the format, for both files and pickles.
"""

import dataclasses
import enum
from typing import Any

from .. import kernels, likelihoods, means, priors
from .._data.dataset import Dataset
from .._data.encoding import EncodedFeatureNames, LevelEncoding, TimeEncoding
from .._inference.collapsed.approximations import DTC, FITC, VFE, PowerEP, SoR, TightVFE
from .._inference.collapsed.conditioning import CollapsedUpdateState
from .._inference.collapsed.statistics import SufficientStatistics
from .._inference.conditional import LatentPosterior, PriorFactorization
from .._inference.derivatives import DifferentiatedKernel, DifferentiatedMean
from .._inference.exact import ExactUpdateState
from .._inference.variational.distribution import WhitenedGaussian
from .._inference.vecchia.conditionals import VecchiaPrior
from .._models.exact import ExactGP
from .._models.layer import VariationalLayer
from .._models.sparse import Bounds, SparseGP
from .._models.variational import VariationalGP
from .._models.vecchia import VecchiaGP
from .._optimizers.minimize import Minimum
from .._optimizers.status import Status
from .._parameters.parameter import Parameter
from .._parameters.tree_utils import Frozen
from .._posterior import features
from .._posterior.averaged import AveragedPosterior
from .._posterior.pathwise import PathwiseSamples, SampledFunctions
from .._posterior.posterior import Posterior
from .._posterior.prediction import MarginalizedPrediction, NormalPrediction
from .._posterior.targets import MultiTargetPosterior, TargetMean
from .._posterior.vecchia import VecchiaPosterior
from .._training.result import FitResult
from . import version_1

Fields = dict[str, Any]

FORMAT_VERSION = 2

SAVED_CLASSES: dict[str, type] = {
    "ExactGP": ExactGP,
    "SparseGP": SparseGP,
    "VariationalGP": VariationalGP,
    "VariationalLayer": VariationalLayer,
    "VecchiaGP": VecchiaGP,
    "VecchiaPosterior": VecchiaPosterior,
    "VecchiaPrior": VecchiaPrior,
    "WhitenedGaussian": WhitenedGaussian,
    "Parameter": Parameter,
    "Frozen": Frozen,
    "SoR": SoR,
    "DTC": DTC,
    "FITC": FITC,
    "VFE": VFE,
    "TightVFE": TightVFE,
    "PowerEP": PowerEP,
    "FitResult": FitResult,
    "Minimum": Minimum,
    "Status": Status,
    "Bounds": Bounds,
    "Posterior": Posterior,
    "AveragedPosterior": AveragedPosterior,
    "MultiTargetPosterior": MultiTargetPosterior,
    "TargetMean": TargetMean,
    "DifferentiatedKernel": DifferentiatedKernel,
    "DifferentiatedMean": DifferentiatedMean,
    "LatentPosterior": LatentPosterior,
    "PriorFactorization": PriorFactorization,
    "CollapsedUpdateState": CollapsedUpdateState,
    "ExactUpdateState": ExactUpdateState,
    "SufficientStatistics": SufficientStatistics,
    "Dataset": Dataset,
    "EncodedFeatureNames": EncodedFeatureNames,
    "LevelEncoding": LevelEncoding,
    "TimeEncoding": TimeEncoding,
    "NormalPrediction": NormalPrediction,
    "MarginalizedPrediction": MarginalizedPrediction,
    "SampledFunctions": SampledFunctions,
    "PathwiseSamples": PathwiseSamples,
    "RandomFourierFeatures": features.RandomFourierFeatures,
    "LinearFeatures": features.LinearFeatures,
    "TransformedFeatures": features.TransformedFeatures,
    "SumFeatures": features.SumFeatures,
    "ProductFeatures": features.ProductFeatures,
    "kernels.Categorical": kernels.Categorical,
    "kernels.Constant": kernels.Constant,
    "kernels.Coregion": kernels.Coregion,
    "kernels.Cosine": kernels.Cosine,
    "kernels.Deep": kernels.Deep,
    "kernels.Linear": kernels.Linear,
    "kernels.Matern12": kernels.Matern12,
    "kernels.Matern32": kernels.Matern32,
    "kernels.Matern52": kernels.Matern52,
    "kernels.OnColumns": kernels.OnColumns,
    "kernels.Periodic": kernels.Periodic,
    "kernels.Polynomial": kernels.Polynomial,
    "kernels.Product": kernels.Product,
    "kernels.RationalQuadratic": kernels.RationalQuadratic,
    "kernels.RBF": kernels.RBF,
    "kernels.SpectralMixture": kernels.SpectralMixture,
    "kernels.Sum": kernels.Sum,
    "kernels.White": kernels.White,
    "likelihoods.Bernoulli": likelihoods.Bernoulli,
    "likelihoods.Binomial": likelihoods.Binomial,
    "likelihoods.Categorical": likelihoods.Categorical,
    "likelihoods.Gamma": likelihoods.Gamma,
    "likelihoods.Gaussian": likelihoods.Gaussian,
    "likelihoods.Heteroscedastic": likelihoods.Heteroscedastic,
    "likelihoods.LogNormal": likelihoods.LogNormal,
    "likelihoods.NegativeBinomial": likelihoods.NegativeBinomial,
    "likelihoods.Poisson": likelihoods.Poisson,
    "likelihoods.StudentT": likelihoods.StudentT,
    "means.Constant": means.Constant,
    "means.Function": means.Function,
    "means.Linear": means.Linear,
    "means.Sum": means.Sum,
    "means.Zero": means.Zero,
    "priors.Gamma": priors.Gamma,
    "priors.LogNormal": priors.LogNormal,
    "priors.Normal": priors.Normal,
}
SAVED_NAMES = {cls: name for name, cls in SAVED_CLASSES.items()}


def find_saved_class(name: str, version: int) -> type | None:
    """The class that format `version` stores under `name`, or None if `name` is not registered."""
    return SAVED_CLASSES.get(version_1.CLASS_RENAMES.get(name, name) if version == 1 else name)


def check_version(version: int, source: str) -> None:
    """Raise `ValueError` if `source` was written in a format newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, but this jaxgp reads versions up to {FORMAT_VERSION}. "
            "Upgrade jaxgp."
        )


def migrate_fields(cls: type, fields: Fields, version: int) -> Fields:
    """Convert `fields` from format `version`. A subclass inherits the migrations of its registered base classes."""
    if version == 1:
        for name in (SAVED_NAMES[base] for base in reversed(cls.__mro__) if base in SAVED_NAMES):
            renames = version_1.FIELD_RENAMES.get(name, {})
            fields = {new: value for old, value in fields.items() if (new := renames.get(old, old)) is not None}
            fields = version_1.FIELD_CONVERTERS.get(name, dict)(fields)
    return fields


def get_field_names(cls: type) -> list[str] | None:
    """The field names of a dataclass, named tuple or enum, or None for any other class."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, enum.Enum):
        return ["value"]
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def get_fields(instance: Any) -> Fields:
    """The fields of a dataclass, named tuple or enum member, by name."""
    return {name: getattr(instance, name) for name in get_field_names(type(instance)) or ()}


def create_instance(cls: type, fields: Fields, version: int) -> Any:
    """Build an instance from `fields` saved in format `version`, without calling a dataclass's `__init__`."""
    fields = complete_fields(cls, migrate_fields(cls, fields, version))
    if issubclass(cls, enum.Enum):
        return cls(fields["value"])
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    instance: Any = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def complete_fields(cls: type, fields: Fields) -> Fields:
    """`fields` in declaration order, with defaults for missing ones. Raises `ValueError` on any other mismatch."""
    names = get_field_names(cls) or []
    completed = get_defaults(cls) | fields
    if set(completed) != set(names):
        raise ValueError(f"{cls.__name__} has fields {names}, but the saved object has fields {list(fields)}.")
    return {name: completed[name] for name in names}


def get_defaults(cls: type) -> Fields:
    """The default values of the fields of `cls` that have one."""
    if not dataclasses.is_dataclass(cls):
        return getattr(cls, "_field_defaults", {})
    defaults = {}
    for field in dataclasses.fields(cls):
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults
