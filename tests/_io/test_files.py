import collections
import dataclasses
import enum
import functools
import io
import json
import operator
import os
import pathlib
import re
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import assert_allclose
from helpers.identity import assert_identical
from helpers.problems import make_regression
from helpers.saved_objects import compute_outputs, make_like, make_saved_objects, make_sparse_model
from sklearn.preprocessing import StandardScaler

import jaxgp as gp
from jaxgp import kernels

X, Y = make_regression(n=16)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


def round_trip(tree, path, **options):
    gp.save(path, tree)
    assert os.listdir(path.parent) == [path.name]
    return gp.load(path, **options)


class Scaled(kernels.Kernel):
    scale: gp.Parameter

    def evaluate(self, x1, x2):
        return self.scale.value * jnp.exp(-jnp.sum((x1 - x2) ** 2))


class Color(enum.IntEnum):
    RED = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Labeled:
    value: object
    label: str = dataclasses.field(metadata={"static": True})


Pair = collections.namedtuple("Pair", ["first", "second"])


def test_save_round_trips_every_registered_class(path, x64_mode):
    with jax.enable_x64(False):
        objects = make_saved_objects()
    assert_identical(round_trip(objects, path, like=make_like()), objects)


def generate_leaf(rng):
    shape = [(), (0,), (3,), (2, 3)][rng.integers(4)]
    values = rng.uniform(0, 100, shape)
    numeric_dtype = np.dtype(rng.choice(["f8", "f4", "f2", "bfloat16", "i8", "u1", "bool", "c16"]))
    numpy_dtype = rng.choice([">f8", ">i4", "U5", "S5", "M8[D]", "m8[ns]"])
    candidates = [
        *(None, True, -(2**70), rng.normal(), float("nan"), -float("inf"), -0.0, "é\0", b"\0\xff", 1 + 2j),
        *(slice(1, None), range(3), frozenset({1, "a"}), {2}, np.dtype(numpy_dtype), np.str_("a")),
        *(Color.RED, gp.Status.FAILED, kernels.RBF, Scaled, np.sin, gp.VFE(), gp.Parameter(rng.uniform(1, 2), lower=0)),
        jax.random.key(0, impl=str(rng.choice(["threefry2x32", "rbg"]))),
    ]
    arrays = [
        values.astype(numeric_dtype),
        values.astype(numeric_dtype).T,
        numeric_dtype.type(3),
        jnp.asarray(values.astype(numeric_dtype), numeric_dtype),
        values.astype(int).astype(numpy_dtype),
    ]
    choices = candidates if rng.random() < 0.5 else arrays
    return choices[rng.integers(len(choices))]


def generate_tree(rng, depth):
    if depth == 0:
        return generate_leaf(rng)
    first, second, third = (generate_tree(rng, rng.integers(depth)) for _ in range(3))
    containers = [
        [first, second, third],
        (first, (), second),
        {"tuple": first, "array": second},
        {0: first, -1.5: {(None, 1): second}},
        collections.OrderedDict(b=first, a=second),
        Pair(first, second),
        Labeled(first, str(rng.integers(9))),
        gp.means.Function(first),
        gp.Bounds(first, second, third),
    ]
    return containers[rng.integers(len(containers))]


@pytest.mark.parametrize("seed", range(4))
def test_save_round_trips_generated_trees(path, seed, x64_mode):
    rng = np.random.default_rng(seed)
    like = Color, Scaled, Pair, Labeled, np.sin, Pair(np.sin, np.sin), Labeled(np.sin, ""), gp.means.Function(np.sin)
    for _ in range(20):
        tree = generate_tree(rng, 4)
        assert_identical(round_trip(tree, path, like=(like, gp.Bounds(np.sin, np.sin, np.sin))), tree)


class Cyclic:
    def __init__(self):
        self.parent = self


@pytest.mark.parametrize(
    "value",
    [
        np.ma.masked_array([1.0, 2.0], [True, False]),
        np.array([None]),
        np.array(["a"], np.dtypes.StringDType()),
        np.zeros(2, [("a", "f8")]),
        np.random.default_rng(0),
        collections.deque([1]),
        collections.Counter("a"),
        io.BytesIO(b"a"),
        pathlib.Path("a"),
        Cyclic(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_save_rejects_unsupported_value_and_keeps_existing_file(path, value):
    gp.save(path, 1)
    with pytest.raises(TypeError, match=re.escape("cannot store x['means'][0].function")):
        gp.save(path, {"means": [gp.means.Function(value)]})
    assert gp.load(path) == 1
    assert os.listdir(path.parent) == [path.name]


def test_save_rejects_tracer(path):
    with pytest.raises(TypeError, match=r"x\[0\]: it is a tracer"):
        jax.make_jaxpr(lambda value: gp.save(path, [value]))(1.0)


def test_load_takes_attributes_of_plain_objects_from_file(path):
    scaler = StandardScaler().fit(X)
    saved = scaler.transform, functools.partial(np.add, X)
    transform, add = round_trip(saved, path, like=(StandardScaler(), functools.partial(np.add, 0)))
    assert_identical(transform(X), scaler.transform(X))
    assert_identical(add(X), 2 * X)


@dataclasses.dataclass(frozen=True, slots=True)
class Shift:
    offset: float

    def __call__(self, x):
        return x + self.offset


@pytest.mark.parametrize(
    "build_function",
    [
        Shift,
        lambda seed: jax.tree_util.Partial(jnp.add, seed),
        lambda seed: eqx.filter_jit(eqx.nn.Linear(2, 2, key=jax.random.key(seed))),
        operator.itemgetter,
    ],
    ids=["slots", "Partial", "filter_jit", "itemgetter"],
)
def test_load_takes_parameters_of_callables_from_file(path, build_function):
    saved, x = build_function(1), jnp.array([1.0, 2.0])
    assert_identical(round_trip(saved, path, like=build_function(0))(x), saved(x))


def test_load_binds_method_used_as_mean(path):
    posterior = make_saved_objects()["result"].posterior
    assert_identical(round_trip(gp.means.Function(posterior.mean), path).function(X), posterior.mean(X))


PREDICT_SCRIPT = """
import sys, jax, numpy as np, jaxgp as gp
posteriors, X, expected = gp.load(sys.argv[1])
for x64 in (False, True):
    with jax.enable_x64(x64):
        predictions = [posterior.predict(X) for posterior in posteriors]
        jax.tree.map(np.testing.assert_array_equal, [x for p in predictions for x in (p.mean, p.variance)], expected)
"""


def test_load_in_new_process_predicts_identically(path):
    objects = make_saved_objects()
    posteriors = objects["posteriors"]
    gp.save(path, (posteriors, X, compute_outputs(objects)[: 2 * len(posteriors)]))
    subprocess.run([sys.executable, "-c", PREDICT_SCRIPT, path], check=True)


def test_load_resumes_training_with_frozen_parameters_priors_and_bounds(path):
    result = make_saved_objects()["result"]
    loaded = round_trip(result, path)
    assert loaded.status is result.status
    assert_identical(gp.fit(loaded.model, X, Y, max_steps=5), gp.fit(result.model, X, Y, max_steps=5))


def test_save_sparse_posterior_omits_training_rows(path):
    gp.save(path, make_sparse_model(X[:5]).condition(X, Y))
    content = path.read_bytes()
    assert X[0, 0].tobytes() in content
    assert not any(value.tobytes() in content for value in (*X[5:, 0], *Y))


def test_load_takes_custom_code_from_like(path):
    def build_model(seed):
        network = eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(seed))
        kernel = kernels.Deep(network, Scaled(gp.Parameter(1.0 + seed, lower=0)))
        model = gp.SparseGP(kernel, X[:5], mean=lambda x: x[0])
        return gp.with_prior(model, lambda model: model.likelihood, dist.Gamma(2.0 + seed, 1.0))

    model = gp.freeze(build_model(1), lambda model: model.kernel)
    loaded, posterior = round_trip((model, model.condition(X, Y)), path, like=build_model(0))
    assert_allclose(posterior.mean(X), model.condition(X, Y).mean(X), rtol=0)
    assert_allclose(gp.log_prior(loaded), gp.log_prior(model), rtol=0)
    assert not jax.tree.leaves(gp.partition(loaded.kernel)[0])
    with pytest.raises(ValueError, match="not part of jaxgp.*like="):
        gp.load(path)


def test_load_distinguishes_functions_and_classes_with_equal_names(path):
    first, second = (collections.namedtuple("Point", ["x"]) for _ in range(2))
    saved = kernels.Deep(lambda x: x, kernels.RBF()) + kernels.Deep(lambda x: x**2, kernels.RBF()), first(1), second(2)
    assert_identical(round_trip(saved, path, like=saved), saved)


def test_load_accepts_subclass_of_saved_class_as_like(path):
    class CustomGP(gp.ExactGP):
        pass

    model = CustomGP(Scaled(gp.Parameter(3.0, lower=0)))
    assert_identical(round_trip(model, path, like=(CustomGP, Scaled)), model)


def test_load_rejects_like_with_different_structure(path):
    with pytest.raises(ValueError, match="in `like` has structure"):
        round_trip(collections.defaultdict(list, a=1), path, like=collections.defaultdict(list, b=1))


def test_load_rejects_other_formats(tmp_path):
    path = tmp_path / "file.npz"
    np.savez(path, X=X)
    with pytest.raises(ValueError, match="not a file that gp.save wrote"):
        gp.load(path)
    np.savez(path, description=np.frombuffer(json.dumps({"format": "jaxgp", "version": 99}).encode(), np.uint8))
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        gp.load(path)
