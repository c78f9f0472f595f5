"""The scikit-learn estimators."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_allclose
from helpers.problems import make_regression
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxgp as gp
from jaxgp.sklearn import GPClassifier, GPRegressor, _AbstractEstimator

X, Y = make_regression(n=60)
FRAME = pd.DataFrame(X, columns=["a", "b"])
SKIPPED_CHECKS = {"check_array_api_input"}  # It runs only if SCIPY_ARRAY_API is set before SciPy is imported.


@pytest.fixture
def shared_shapes(monkeypatch):
    """Give validated data 30 columns and explicit weights. The checks would otherwise compile dozens of shapes."""
    fit, validate_test_inputs = _AbstractEstimator._fit, _AbstractEstimator._validate_test_inputs

    def pad_columns(X):
        return np.pad(np.asarray(X, np.float64), [(0, 0), (0, 30 - X.shape[1])])

    def fit_padded(self, make_model, data, **options):
        weights = np.ones(len(data.y)) if data.weights is None else data.weights
        return fit(self, make_model, data._replace(X=pad_columns(data.X), weights=weights), **options)

    monkeypatch.setattr(_AbstractEstimator, "_fit", fit_padded)
    monkeypatch.setattr(
        _AbstractEstimator, "_validate_test_inputs", lambda *args: pad_columns(validate_test_inputs(*args))
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [GPRegressor(max_steps=30), GPClassifier(num_inducing=8, max_steps=30)], ids=str)
def test_estimator_passes_scikit_learn_checks(estimator, shared_shapes):
    outcomes = check_estimator(estimator, on_fail=None)
    unexpected = [
        (outcome["check_name"], outcome["status"], outcome["exception"])
        for outcome in outcomes
        if outcome["status"] != "passed"
        and not (outcome["status"] == "skipped" and outcome["check_name"] in SKIPPED_CHECKS)
    ]
    assert not unexpected
    passed = {outcome["check_name"] for outcome in outcomes if outcome["status"] == "passed"}
    assert len(passed) > 40 and "check_sample_weight_equivalence_on_dense_data" in passed
    assert ("check_regressor_multioutput" in passed) == isinstance(estimator, GPRegressor)


def test_grid_search_selects_exact_model_and_matches_scikit_learn():
    search = GridSearchCV(
        make_pipeline(StandardScaler(), GPRegressor(num_inducing=2)), {"gpregressor__max_exact": [0, 99]}, cv=3
    )
    search.fit(X, Y)
    assert isinstance(search.best_estimator_[-1].result_.model, gp.ExactGP)
    kernel = 1 * kernels.Matern([1, 1], nu=2.5) + kernels.WhiteKernel()
    expected = cross_val_score(GaussianProcessRegressor(kernel, normalize_y=True), X, Y, cv=3).mean()
    assert_allclose(search.best_score_, expected, rtol=0.01, atol=0.01)


def test_regressor_supports_data_frames_std_and_pickling():
    regressor = GPRegressor().fit(FRAME + 1e9, Y)
    mean, std = pickle.loads(pickle.dumps(regressor)).predict(pl.DataFrame(X + 1e9, schema=["a", "b"]), return_std=True)
    expected = regressor.result_.posterior.predict_y(X + 1e9)
    assert_allclose([mean, std], [expected.mean, expected.std], rtol=1e-14, atol=1e-14)
    assert_allclose(regressor.predict(FRAME + 1e9), expected.mean, rtol=1e-12, atol=1e-12)
    with pytest.raises(ValueError, match="same order"):
        regressor.predict(FRAME[["b", "a"]])


@pytest.mark.parametrize(("cls", "y"), [(GPRegressor, Y), (GPClassifier, Y > 0)], ids=["regressor", "classifier"])
def test_estimator_defaults_to_matern52_and_shares_compilation_across_nearby_sizes(cls, y, compilations):
    default = cls().fit(X, y).result_
    explicit = cls(gp.kernels.Matern52).fit(X, y).result_
    assert default.status is gp.Status.CONVERGED
    assert_allclose(default.history, explicit.history, rtol=1e-7, atol=1e-7)
    assert_allclose(default.posterior.mean(X), explicit.posterior.mean(X), rtol=1e-5, atol=1e-5)
    compilations.clear()
    cls(num_inducing=np.int64(128), random_state=np.random.RandomState(1)).fit(X[:55], y[:55])
    assert not compilations


def test_regressor_warns_on_degenerate_fit():
    with pytest.warns(RuntimeWarning, match="degenerate"):
        GPRegressor().fit(np.repeat(X[:30], 2, 0), np.tile([1.0, -1.0], 30))


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, np.array([*Y[1:], None]), "y is nan at row 59"),
        ({"max_steps": np.float64(5)}, Y, r"max_steps must be .* not (np\.float64\()?5\.0"),
        ({"random_state": -1}, Y, "Seed must be"),
    ],
    ids=["y", "max_steps", "random_state"],
)
def test_regressor_rejects_invalid_input(options, y, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor(**options).fit(X, y)


def test_regressor_error_names_invalid_column():
    with pytest.raises(ValueError, match="column 'b'"):
        GPRegressor().fit(FRAME.assign(b=np.nan), Y)


@pytest.mark.parametrize(
    ("weights", "message"),
    [(-np.ones(60), r"sample_weight is -1\.0 at row 0"), (pd.Series(np.ones(60))[::-1], "row labels of sample_weight")],
    ids=["negative", "permuted"],
)
def test_regressor_rejects_invalid_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        GPRegressor().fit(FRAME, Y, sample_weight=weights)


def test_regressor_with_dates_text_weights_and_two_targets_matches_dense_formula():
    frame = pd.DataFrame({"time": pd.date_range("2020-01-01", periods=60), "site": np.tile(["b", "a", "c"], 20)})
    targets, weights = np.column_stack([np.sin(np.arange(60) / 5) + 0.1 * Y, 100 * Y]), np.arange(60) % 4
    regressor = GPRegressor(max_steps=0).fit(frame, targets, sample_weight=weights)
    assert list(regressor.feature_names_in_) == list(regressor.result_.model.feature_names) == ["time", "site"]
    mean, covariance = regressor.predict(pl.DataFrame(frame[:5].to_dict("list")), return_cov=True)

    model, rows = regressor.result_.model, np.arange(60).repeat(weights)
    scale, noise, prior_mean = map(
        np.asarray, (model.target_scale.value, model.likelihood.variance.value, model.mean(X))
    )
    gram = np.asarray(model.kernel(frame))
    for target in range(2):
        K = scale[target] ** 2 * gram
        gain = np.linalg.solve(K[np.ix_(rows, rows)] + noise[target] * np.eye(len(rows)), K[rows, :5]).T
        expected_mean = prior_mean[:5, target] + gain @ (targets - prior_mean)[rows, target]
        assert_allclose(mean[:, target], expected_mean, rtol=1e-6)
        expected_covariance = K[:5, :5] - gain @ K[rows, :5] + noise[target] * np.eye(5)
        assert_allclose(covariance[..., target], expected_covariance, atol=1e-6 * noise[target])


def test_set_params_sets_kernel_parameters_on_a_copy():
    kernel = gp.freeze(gp.kernels.Periodic(period=2.0), lambda kernel: kernel.period) + gp.kernels.RBF.on(1)
    regressor = GPRegressor(kernel)
    params = regressor.get_params()
    assert params["kernel__parts__0__period"] == 2 and params["kernel__parts__1__kernel__lengthscale"] is None
    assert clone(regressor).set_params(**params).get_params() == params

    regressor.set_params(kernel__parts__0__period=3, kernel__parts__1__kernel__lengthscale=1.0)
    periodic, selection = clone(regressor).kernel.parts
    assert periodic.period.value == 3 and periodic.period.frozen and kernel.parts[0].period.value == 2
    assert not selection.kernel.lengthscale.is_default and selection.kernel.variance.is_default
    with pytest.raises(ValueError, match=r"'kernel__period'.*'kernel__parts__0__period'"):
        regressor.set_params(kernel__period=3)
    with pytest.raises(ValueError, match="Cannot set kernel__parts__0__period=-1"):
        regressor.set_params(kernel__parts__0__period=-1)


@pytest.mark.parametrize(("kernel", "expected"), [(None, gp.kernels.Matern52), (gp.kernels.RBF, gp.kernels.RBF)])
def test_set_params_instantiates_kernel_class(kernel, expected):
    pipeline = make_pipeline(GPClassifier()).set_params(
        gpclassifier__kernel__lengthscale=[2, 3], gpclassifier__kernel=kernel
    )
    assert type(pipeline[0].kernel) is expected
    assert pipeline.get_params()["gpclassifier__kernel__lengthscale"] == [2, 3]


@pytest.mark.parametrize(("module", "package"), [("sklearn", "sklearn"), ("plot", "matplotlib")])
def test_missing_extra_error_gives_install_command(module, package):
    code = f"import sys; sys.modules['{package}'] = None; import jaxgp.{module}"
    assert "pip install" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_classifier_without_batch_size_uses_all_rows():
    unset, default = (GPClassifier(**options).fit(X, Y > 0) for options in ({"batch_size": None}, {}))
    np.testing.assert_array_equal(unset.predict_proba(X), default.predict_proba(X))
