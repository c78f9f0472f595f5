"""Objects that together contain every registered class.

To write the fixture of the current format version, run `python -m helpers.saved_objects` in `tests/`.
"""

import functools
import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd

import jaxgp as gp
from jaxgp import kernels, likelihoods
from jaxgp._io.registry import FORMAT_VERSION

from .problems import APPROXIMATIONS, make_regression

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


@functools.cache
def make_saved_objects():
    """A dict that loads with `like=make_like()`. `expected` holds the result of `compute_outputs`."""
    X, y = make_regression(n=16)
    Z = X[:5]
    stationary = kernels.Matern12() + kernels.Matern32() + kernels.Matern52() + kernels.RationalQuadratic()
    composite = (
        kernels.RBF([1, 2]) * kernels.Coregion(2).on(1)
        + (stationary + kernels.Periodic() + kernels.Cosine()).on(0)
        + kernels.SpectralMixture() * kernels.Linear() * kernels.Polynomial()
        + kernels.White()
        + 2
    )
    deep = gp.freeze(
        kernels.Deep(eqx.nn.Linear(2, 2, key=jax.random.key(0)), kernels.RBF()), lambda deep: deep.features
    )
    sparse = make_sparse_model(Z)
    result = gp.fit(sparse, X, y, max_steps=5)
    variational = gp.VariationalGP(kernels.RBF(), Z, likelihood=likelihoods.StudentT())
    exact = gp.ExactGP(kernels.RBF(), mean=gp.means.Constant(0.1))
    vecchia = gp.VecchiaGP(kernels.RBF(), Z, num_neighbors=2)
    with_gradients = gp.ExactGP(kernels.RBF(), likelihood=likelihoods.Gaussian(0.1, gradient_variance=0.2))
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=3), "site": ["a", "b", "a"]})
    objects = {
        "X": X,
        "y": y,
        "kernels": [composite, deep],
        "likelihoods": [
            likelihoods.Bernoulli("logit"),
            likelihoods.Categorical(3),
            likelihoods.Poisson(),
            likelihoods.Binomial(5),
            likelihoods.Gamma(2.0),
            likelihoods.LogNormal(0.1),
            likelihoods.NegativeBinomial(),
            likelihoods.Heteroscedastic(),
        ],
        "means": [gp.means.Function(np.sum), gp.means.Constant(1.0) + gp.means.Linear(1.0)],
        "approximations": list(APPROXIMATIONS.values()),
        "models": [sparse, exact, variational, vecchia, gp.VariationalLayer(kernels.RBF(), Z, 2)],
        "posteriors": [
            *(result.posterior, exact.condition(X, y), variational.posterior(), vecchia.condition(X, y)),
            *(exact.condition(X, X, capacity=16), with_gradients.condition(X[:3], y[:3], gradients=X[:3], capacity=3)),
            gp.AveragedPosterior.from_members(exact.condition(X, X, capacity=16).members),
        ],
        "table_model": gp.SparseGP(kernels.RBF(1e5).on("day") * kernels.Categorical().on("site"), frame),
        "result": result,
        "status": result.status,
        "minimum": gp.minimize(lambda parameter: (parameter.value - 2) ** 2, gp.Parameter(1.0)),
        "bounds": gp.SparseGP(kernels.RBF(), Z).bounds(X, y),
        "prediction": variational.posterior().predict_y(X),
        "functions": result.posterior.sample_functions(jax.random.key(0), 2, num_waves=8),
        "composite_functions": gp.ExactGP(kernels.RBF().on(0) * kernels.Linear() + 1)
        .condition(X, y, capacity=16)
        .sample_functions(0, 2, num_waves=8),
    }
    return objects | {"expected": compute_outputs(objects)}


def make_sparse_model(Z):
    """A model with a frozen parameter, bounds and every built-in prior."""
    model = gp.SparseGP(kernels.RBF([1, 2]), Z, mean=gp.means.Linear([1, 2]), approximation=gp.PowerEP(0.5))
    model = gp.freeze(model, lambda model: model.kernel.variance)
    model = gp.with_bounds(model, lambda model: model.likelihood.variance, 0.01, 5.0)
    model = gp.with_prior(model, lambda model: model.kernel.lengthscale, gp.priors.LogNormal())
    model = gp.with_prior(model, lambda model: model.mean.bias, gp.priors.Normal())
    return gp.with_prior(model, lambda model: model.likelihood, gp.priors.Gamma(2.0))


def make_like():
    return eqx.nn.Linear, gp.means.Function(np.sum)


def compute_outputs(objects):
    """The predictions of `objects` at their inputs `X`, as NumPy arrays."""
    X = objects["X"]
    predictions = [posterior.predict(X) for posterior in objects["posteriors"]]
    outputs = [moment for prediction in predictions for moment in (prediction.mean, prediction.variance)]
    return [np.asarray(output) for output in (*outputs, objects["prediction"].variance, objects["functions"](X))]


def write_fixtures():
    objects = make_saved_objects()
    gp.save(DATA_DIRECTORY / f"version_{FORMAT_VERSION}.jaxgp", objects)
    (DATA_DIRECTORY / f"version_{FORMAT_VERSION}.pickle").write_bytes(pickle.dumps(objects))


if __name__ == "__main__":
    write_fixtures()
