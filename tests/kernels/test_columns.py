"""Column selection by label, and the default kernel for categorical columns."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose

from jaxgp import kernels
from jaxgp._data.validation import get_feature_names
from jaxgp.kernels._columns import add_categorical_kernels, bind_columns
from jaxgp.kernels._expression import list_leaves

FRAME = pd.DataFrame({"x": [0.0, 0.5, 2.0], "site": ["b", "a", "b"], "flag": [True, True, False], "z": [1.0, 3.0, 2.0]})
FEATURE_NAMES = get_feature_names(FRAME)


def describe_leaves(kernel, feature_names=FEATURE_NAMES):
    return "; ".join(f"{type(leaf).__name__} {' '.join(labels)}" for leaf, labels in list_leaves(kernel, feature_names))


def test_on_selects_columns_by_label():
    kernel = (kernels.Linear([1.0, 2.0]).on("z", "x") * kernels.Categorical.on(1)).on(["x", "site", -1])
    x, z = FRAME["x"].to_numpy(), FRAME["z"].to_numpy()
    expected = (np.outer(z, z) + 2 * np.outer(x, x)) * np.exp(-1.0 * np.not_equal.outer([1, 0, 1], [1, 0, 1]))
    assert_allclose(kernel(FRAME), expected)
    assert_allclose(kernel(FRAME, FRAME.iloc[1:, ::-1]), expected[:, 1:])
    assert_allclose(kernel.diag(FRAME), np.diag(expected))


def test_bind_columns_resolves_labels_again_for_another_order():
    tree = bind_columns({"kernels": [kernels.RBF.on(FRAME.columns[[3, 0]])]}, FEATURE_NAMES)
    assert tree["kernels"][0].columns == (3, 0)
    assert bind_columns(tree, ("z", "x"))["kernels"][0].columns == (0, 1)


INVALID_CALLS = {
    r"selects column 'y', but its inputs have columns \['x', 'site'": lambda: kernels.RBF().on("y")(FRAME),
    "by label, but its inputs have no column labels": lambda: kernels.RBF().on("x")(np.zeros(2)),
    "'site' has unordered levels, which RBF would treat as numbers": lambda: (2 + kernels.RBF())(FRAME),
    "'site' has unordered levels, which Linear": lambda: add_categorical_kernels(
        kernels.Linear([1] * 4), FEATURE_NAMES
    ),
    "'id' is text in which no value occurs twice": lambda: add_categorical_kernels(
        kernels.RBF, get_feature_names(FRAME.assign(id=["p", "q", "r"]))
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_kernels_reject_invalid_columns(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (kernels.Matern52, "Matern52 x z; Categorical site flag"),
        (kernels.RBF(2.0), "RBF x flag z; Categorical site"),
        (kernels.RBF([1.0, 2.0]).on("x", "flag"), "RBF x flag"),
        (kernels.RBF.on("site") + kernels.Periodic.on(0), "Categorical site; Periodic x"),
        (kernels.Linear.on("site", "z") + 1, "Linear z; Categorical site; Constant x site flag z"),
        (kernels.RBF.on("x") * kernels.Coregion(2).on("site"), "RBF x; Coregion site"),
        (kernels.Deep(jnp.tanh, kernels.RBF()), "Deep x site flag z"),
    ],
)
def test_add_categorical_kernels_splits_numeric_leaves_once(spec, expected):
    kernel = add_categorical_kernels(spec, FEATURE_NAMES)
    assert describe_leaves(kernel) == expected
    assert describe_leaves(add_categorical_kernels([kernel], FEATURE_NAMES)[0]) == expected


def test_add_categorical_kernels_keeps_class_for_numbers():
    assert add_categorical_kernels(kernels.RBF, ("x", "z")) is kernels.RBF
    assert add_categorical_kernels(kernels.RBF, None) is kernels.RBF


def test_add_categorical_kernels_accepts_distinct_text_that_is_unused_or_categorical():
    frame = FRAME[["x"]].assign(id=["p", "q", "r"])
    assert add_categorical_kernels(kernels.RBF.on("x"), get_feature_names(frame)).columns == (0,)
    feature_names = get_feature_names(frame.astype({"id": "category"}))
    assert (
        describe_leaves(add_categorical_kernels(kernels.RBF, feature_names), feature_names) == "RBF x; Categorical id"
    )
