"""Sparse Gaussian processes in JAX.

```python
model = gp.SparseGP.from_data(X, y, num_inducing=256)
result = gp.fit(model, X, y)
prediction = result.posterior.predict_y(X_new)
```
"""

from . import inducing, kernels, likelihoods, means, metrics, objectives, priors
from ._data.dataset import Dataset, RowArguments
from ._data.memmap import spool
from ._data.sharding import shard_rows
from ._data.validation import asarray
from ._inference.collapsed.approximations import DTC, FITC, VFE, Approximation, PowerEP, SoR, TightVFE
from ._io.files import load, save
from ._io.pickle_migration import migrate_pickle
from ._io.pickling import _restore_object as _restore_object
from ._io.pickling import configure_pickling as _configure_pickling
from ._models.base import AbstractModel
from ._models.exact import ExactGP
from ._models.layer import VariationalLayer
from ._models.selection import select_model
from ._models.sparse import Bounds, SparseGP
from ._models.variational import VariationalGP
from ._models.vecchia import VecchiaGP
from ._optimizers.minimize import Minimum, minimize
from ._optimizers.natural_gradient import natural_gradient
from ._optimizers.status import Status
from ._parameters.parameter import Parameter
from ._parameters.summary import summary
from ._parameters.tree_utils import freeze, log_prior, partition, set_value, with_bounds, with_prior
from ._posterior.averaged import AveragedPosterior
from ._posterior.base import AbstractPosterior
from ._posterior.pathwise import SampledFunctions
from ._posterior.posterior import Posterior
from ._posterior.prediction import Prediction
from ._posterior.targets import MultiTargetPosterior
from ._posterior.vecchia import VecchiaPosterior
from ._training.density import make_log_density
from ._training.fit import fit
from ._training.grow import grow
from ._training.result import FitResult
from ._utils.module import _restore_array as _restore_array

__version__ = "0.7.0"

__all__ = [
    "DTC",
    "FITC",
    "VFE",
    "AbstractModel",
    "AbstractPosterior",
    "Approximation",
    "AveragedPosterior",
    "Bounds",
    "Dataset",
    "ExactGP",
    "FitResult",
    "Minimum",
    "MultiTargetPosterior",
    "Parameter",
    "Posterior",
    "PowerEP",
    "Prediction",
    "RowArguments",
    "SampledFunctions",
    "SoR",
    "SparseGP",
    "Status",
    "TightVFE",
    "VariationalGP",
    "VariationalLayer",
    "VecchiaGP",
    "VecchiaPosterior",
    "asarray",
    "fit",
    "freeze",
    "grow",
    "inducing",
    "kernels",
    "likelihoods",
    "load",
    "log_prior",
    "make_log_density",
    "means",
    "metrics",
    "migrate_pickle",
    "minimize",
    "natural_gradient",
    "objectives",
    "partition",
    "priors",
    "save",
    "select_model",
    "set_value",
    "shard_rows",
    "spool",
    "summary",
    "with_bounds",
    "with_prior",
]

_configure_pickling(__name__, kernels.__name__, likelihoods.__name__)
