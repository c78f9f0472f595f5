"""The order in which minibatches visit rows."""

import jax
import numpy as np
from helpers import assert_allclose

from jaxgp._data.rows import validate_dataset
from jaxgp._training.minibatches import make_minibatches


def test_minibatches_permute_unmasked_rows_each_epoch():
    index = np.arange(33.0)
    batches = make_minibatches(validate_dataset(index, index, {"mask": index % 11 != 0}), 4, jax.random.key(0))
    epochs = np.asarray(jax.vmap(lambda step: batches[step].y)(np.arange(15))).reshape(2, 30)
    assert_allclose(np.sort(epochs), np.tile(index[index % 11 != 0], (2, 1)), rtol=0)
    assert (epochs[0] != epochs[1]).any()
