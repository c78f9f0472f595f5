"""Write `version_1_all_classes.jaxgp` and `release_0_6_0.pickle`. Requires jaxgp 0.6.0, pandas and scikit-learn."""

import operator
import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd

import jaxgp as gp
from jaxgp import kernels, likelihoods
from jaxgp.sklearn import GPClassifier, GPRegressor

assert gp.__version__ == "0.6.0"
DIRECTORY = Path(__file__).parent

rng = np.random.default_rng(0)
X = np.column_stack([rng.uniform(-3, 3, 12), np.arange(12) % 2])
y = np.sin(X[:, 0]) + 0.1 * rng.standard_normal(12)
X_new, y_new = X[:4] + [0.3, 0], y[:4] + 0.1
Z, mask, noise = X[:4], np.arange(12) != 5, np.linspace(0.01, 0.02, 12)
labels, counts = (y > 0) * 1.0, np.arange(12) % 3 * 1.0
frame = pd.DataFrame(X, columns=["time", "group"])

stationary = kernels.Matern12() + kernels.Matern32() + kernels.Matern52() + kernels.RationalQuadratic()
composite = (
    kernels.RBF([1, 2]) * kernels.Coregion(2).on(1)
    + (stationary + kernels.Periodic() + kernels.Cosine()).on(0)
    + kernels.SpectralMixture() * kernels.Polynomial()
    + kernels.White()
    + 2
)
deep = kernels.Deep(eqx.nn.Linear(2, 2, key=jax.random.key(0)), kernels.RBF())

sparse = gp.SparseGP(kernels.RBF([1, 2]), Z, mean=gp.means.Linear([0.1, 0.2]), approximation=gp.PowerEP(0.5))
sparse = gp.freeze(sparse, lambda model: model.kernel.variance)
sparse = gp.with_bounds(sparse, lambda model: model.likelihood.variance, 0.001, 5.0)
sparse = gp.with_bounds(sparse, lambda model: model.mean.bias, upper=3.0)
sparse = gp.with_prior(sparse, lambda model: model.kernel.lengthscale, gp.priors.LogNormal(0.1, 1.5))
sparse = gp.with_prior(sparse, lambda model: model.likelihood, gp.priors.Gamma(2.0))
sparse = gp.with_prior(sparse, lambda model: model.mean.weights, gp.priors.Normal(0.2, 2.0))
exact = gp.ExactGP(kernels.Linear(centre=0.5) + kernels.RBF(), mean=gp.means.Constant(0.1))

conjugate_models = {
    "sparse": sparse,
    "composite": gp.ExactGP(composite),
    "deep": gp.freeze(
        gp.SparseGP(deep, Z, mean=operator.itemgetter(0), chunk_size=8), lambda model: model.kernel.features
    ),
} | {
    cls.__name__: gp.SparseGP(kernels.RBF(), Z, approximation=cls())
    for cls in (gp.SoR, gp.DTC, gp.FITC, gp.VFE, gp.TightVFE)
}


def make_case(model, posterior, targets, **options):
    """A model and its posterior, with the objective and the predictive moments at `X_new`."""
    latent, observed = posterior.predict(X_new), posterior.predict_y(X_new)
    expected = {
        "objective": model.objective(X, targets, **options),
        "log_prior": gp.log_prior(model),
        "latent": (latent.mean, latent.variance),
        "observed": (observed.mean, observed.variance),
    }
    if not isinstance(model, gp.VariationalGP):
        updated = posterior.update(X_new, y_new).predict(X_new)
        expected["updated"] = updated.mean, updated.variance
    expected = jax.tree.map(np.asarray, expected)
    return {"model": model, "posterior": posterior, "y": targets, "options": options, "expected": expected}


cases = {name: make_case(model, model.condition(X, y), y) for name, model in conjugate_models.items()}
cases["masked"] = make_case(exact, exact.condition(frame, y, mask=mask, noise=noise), y, mask=mask, noise=noise)
for likelihood, targets in [
    (likelihoods.Gaussian(0.1), y),
    (likelihoods.Bernoulli("logit"), labels),
    (likelihoods.Categorical(3), counts),
    (likelihoods.Poisson(), counts),
    (likelihoods.NegativeBinomial(), counts),
    (likelihoods.StudentT(), y),
    (likelihoods.Heteroscedastic(), y),
]:
    kernel = (kernels.RBF(), kernels.Matern32()) if likelihood.num_latent == 2 else kernels.RBF()
    model = gp.VariationalGP(kernel, Z, likelihood=likelihood)
    q = jax.tree.map(lambda leaf: gp.asarray(np.asarray(leaf) * rng.uniform(0.5, 1, leaf.shape)), model.q)
    q = eqx.tree_at(lambda q: q.mean, q, gp.asarray(rng.standard_normal(q.mean.shape)))
    model = eqx.tree_at(lambda model: model.q, model, q)
    cases[type(likelihood).__name__] = make_case(model, model.posterior(), targets)

results = {"sparse": gp.fit(sparse, frame, y, max_steps=3), "exact": gp.fit(exact, X, y, max_steps=3)}
results = {
    name: {
        "result": result,
        "expected": {
            "status": int(result.status),
            "message": result.message,
            "mean": np.asarray(result.posterior.mean(X_new)),
        },
    }
    for name, result in results.items()
}
content = {"X": X, "y": y, "X_new": X_new, "y_new": y_new, "cases": cases, "results": results}
gp.save(DIRECTORY / "version_1_all_classes.jaxgp", content)

functions = cases["sparse"]["posterior"].sample_functions(jax.random.key(1), 2, num_waves=8)
predictions = [cases[name]["posterior"].predict_y(X_new) for name in ("sparse", "StudentT")]
regressors = [GPRegressor(max_steps=5).fit(X, y), GPRegressor(max_steps=5, max_exact=4, num_inducing=4).fit(X, y)]
classifier = GPClassifier(num_inducing=4, max_steps=5).fit(X, np.where(y > 0, "high", "low"))
bounds = cases["VFE"]["model"].bounds(X, y)
minimum = gp.minimize(lambda parameter: (parameter.value - 2) ** 2, gp.Parameter(1.0))
# Each object is paired with its expected output.
content |= {
    "functions": (functions, np.asarray(functions(X_new))),
    "predictions": [(prediction, np.asarray(prediction.log_prob(y_new))) for prediction in predictions],
    "regressors": [(regressor, regressor.predict(X_new, return_std=True)) for regressor in regressors],
    "classifier": (classifier, classifier.predict_proba(X_new)),
    "bounds": (bounds, np.array([np.asarray(bound) for bound in bounds])),
    "minimum": (minimum, np.asarray(minimum.model.value)),
    "status": (minimum.status, int(minimum.status)),
    "kernel": (deep, np.asarray(deep(X_new, X_new))),
    "method": (cases["sparse"]["posterior"].predict, cases["sparse"]["expected"]["latent"][0]),
}
(DIRECTORY / "release_0_6_0.pickle").write_bytes(pickle.dumps(content))
