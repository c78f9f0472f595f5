import copy
import io
import pickle
import re

import cloudpickle
import equinox as eqx
import jax
import joblib
import numpy as np
import pytest
from helpers.identity import assert_identical
from helpers.saved_objects import make_saved_objects

import jaxgp as gp
from jaxgp.sklearn import GPRegressor

PRIVATE_MODULE_PATTERN = re.compile(rb"jaxgp(\.\w+)?\._")


class CustomRBF(gp.kernels.RBF):
    pass


def copy_with_joblib(tree):
    buffer = io.BytesIO()
    joblib.dump(tree, buffer)
    buffer.seek(0)
    return joblib.load(buffer)


COPY_FUNCTIONS = {
    "pickle": lambda tree: pickle.loads(pickle.dumps(tree)),
    "cloudpickle": lambda tree: pickle.loads(cloudpickle.dumps(tree)),
    "joblib": copy_with_joblib,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("name", COPY_FUNCTIONS)
def test_pickle_round_trips_every_registered_class(name):
    objects = make_saved_objects()
    assert_identical(COPY_FUNCTIONS[name](objects), objects)


@pytest.mark.parametrize("copy_function", [*COPY_FUNCTIONS.values(), copy.copy])
def test_pickle_keeps_custom_classes_and_array_types(copy_function):
    network = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    network = jax.tree.map(lambda leaf: gp.asarray(np.asarray(leaf, np.float64) / 3), network)
    for module in (gp.kernels.Deep(network, CustomRBF(0.1)), gp.means.Function([np.ones(2), jax.random.key(0)])):
        assert_identical(copy_function(module), module)
    assert_identical(copy_function(CustomRBF(0.1)), CustomRBF(0.1))


def test_deepcopy_accepts_tracers():
    assert jax.grad(lambda value: copy.deepcopy(gp.Parameter(value)).value)(2.0) == 1


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_pickle_contains_no_private_module_path(dumps):
    objects = make_saved_objects()
    regressor = GPRegressor(gp.kernels.RBF)
    regressor.result_ = objects["result"]
    content = dumps([objects, regressor, CustomRBF(), objects["result"].posterior.mean])
    assert b"jaxgp.sklearn" in content
    assert not PRIVATE_MODULE_PATTERN.search(content)
    assert_identical(pickle.loads(content)[-1](objects["X"]), objects["result"].posterior.mean(objects["X"]))


def test_cloudpickle_refers_to_base_class_by_public_path():
    class LocalKernel(gp.kernels.Kernel):
        def evaluate(self, x1, x2):
            return x1 @ x2

    content = cloudpickle.dumps(LocalKernel())
    assert b"jaxgp.kernels" in content
    assert not PRIVATE_MODULE_PATTERN.search(content)


def test_restore_object_rejects_newer_version():
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        gp._restore_object(99, "VFE", {})


def test_migrate_pickle_rejects_other_formats(tmp_path):
    path = tmp_path / "saved"
    for compress, message in [(0, "written by joblib.dump"), (3, "compressed or not a pickle")]:
        joblib.dump(np.ones(2), path, compress=compress)
        with pytest.raises(pickle.UnpicklingError, match=message):
            gp.migrate_pickle(path)
