"""Stored files and pickles. `data/write_version_1.py` and `helpers/saved_objects.py` write them."""

import operator
import pickle
import warnings
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, assert_trees_allclose
from helpers.saved_objects import compute_outputs, make_like
from sklearn.exceptions import InconsistentVersionWarning

import jaxgp as gp

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
CASE_NAMES = [
    *("sparse", "composite", "deep", "masked", "SoR", "DTC", "FITC", "VFE", "TightVFE"),
    *("Gaussian", "Bernoulli", "Categorical", "Poisson", "NegativeBinomial", "StudentT", "Heteroscedastic"),
]


@pytest.fixture(scope="module")
def file_content():
    like = eqx.nn.Linear, gp.means.Function(operator.itemgetter(0))
    return gp.load(DATA_DIRECTORY / "version_1_all_classes.jaxgp", like=like)


@pytest.fixture(scope="module")
def pickle_content():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InconsistentVersionWarning)
        return gp.migrate_pickle(DATA_DIRECTORY / "release_0_6_0.pickle")


def get_moments(prediction):
    return prediction.mean, prediction.variance


def test_load_first_fixture_reproduces_predictions():
    saved = gp.load(DATA_DIRECTORY / "version_1.jaxgp")
    for posterior, expected in zip(saved["posteriors"], saved["predictions"], strict=True):
        assert_trees_allclose(list(get_moments(posterior.predict(saved["X"]))), expected, rtol=1e-10, atol=1e-10)
    result = saved["result"]
    loss = -result.model.objective(saved["X"], saved["y"]) - gp.log_prior(result.model)
    assert_allclose(loss, result.loss, rtol=1e-10)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_load_reproduces_objective_predictions_and_update(file_content, name):
    case, X_new = file_content["cases"][name], file_content["X_new"]
    model, posterior = case["model"], case["posterior"]
    actual = {
        "objective": model.objective(file_content["X"], case["y"], **case["options"]),
        "log_prior": gp.log_prior(model),
        "latent": get_moments(posterior.predict(X_new)),
        "observed": get_moments(posterior.predict_y(X_new)),
    }
    if "updated" in case["expected"]:
        actual["updated"] = get_moments(posterior.update(X_new, file_content["y_new"]).predict(X_new))
    assert_trees_allclose(actual, case["expected"], rtol=1e-8)


def test_load_keeps_feature_names(file_content):
    frame = pd.DataFrame(np.asarray(file_content["X_new"]), columns=["time", "other"])
    with pytest.raises(ValueError, match="group"):
        file_content["cases"]["masked"]["posterior"].predict(frame)


@pytest.mark.parametrize("name", ["sparse", "exact"])
def test_load_restores_fit_result_that_continues_training(file_content, name):
    result, expected = (file_content["results"][name][key] for key in ("result", "expected"))
    assert result.status is gp.Status(expected["status"])
    assert not result.degenerate
    assert_allclose(result.posterior.mean(file_content["X_new"]), expected["mean"])
    assert gp.fit(result.model, file_content["X"], file_content["y"], max_steps=3).loss < result.loss


def test_migrate_pickle_gives_same_objects_as_load(file_content, pickle_content):
    def select_objects(content):
        cases = [content["cases"][name] for name in CASE_NAMES]
        results = [entry["result"] for entry in content["results"].values()]
        return [(case["model"], case["posterior"]) for case in cases], results

    actual, actual_structure = jax.tree.flatten(select_objects(pickle_content))
    expected, expected_structure = jax.tree.flatten(select_objects(file_content))
    assert actual_structure == expected_structure
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        assert type(actual_leaf) is type(expected_leaf)
        if eqx.is_array(expected_leaf):
            np.testing.assert_array_equal(np.asarray(actual_leaf), np.asarray(expected_leaf), strict=True)


def test_migrate_pickle_restores_estimators(pickle_content):
    X_new = pickle_content["X_new"]
    for regressor, expected in pickle_content["regressors"]:
        assert_trees_allclose(regressor.predict(X_new, return_std=True), expected, rtol=1e-8)
    classifier, expected = pickle_content["classifier"]
    assert_allclose(classifier.predict_proba(X_new), expected, rtol=1e-8)
    assert list(classifier.classes_) == ["high", "low"]


def test_migrate_pickle_restores_other_objects(pickle_content):
    X_new = pickle_content["X_new"]
    for prediction, expected in pickle_content["predictions"]:
        assert_allclose(prediction.log_prob(pickle_content["y_new"]), expected, rtol=1e-8)
    for name, evaluate in {
        "functions": lambda functions: functions(X_new),
        "method": lambda method: method(X_new).mean,
        "kernel": lambda kernel: kernel(X_new, X_new),
        "bounds": lambda bounds: [bounds.lower, bounds.upper, bounds.unexplained],
        "minimum": lambda minimum: minimum.model.value,
        "status": lambda status: status.value,
    }.items():
        restored, expected = pickle_content[name]
        assert_allclose(evaluate(restored), expected)


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("version_*.pickle")), ids=lambda path: path.stem)
def test_versioned_fixtures_reproduce_predictions(path):
    for objects in (pickle.loads(path.read_bytes()), gp.load(path.with_suffix(".jaxgp"), like=make_like())):
        assert_trees_allclose(compute_outputs(objects), objects["expected"], rtol=1e-8)
