"""Online updates and leave-one-out predictions."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose, dense
from helpers.posteriors import (
    DENSE_KERNEL,
    MASK,
    MODEL_NAMES,
    NOISE,
    X_NEW,
    X,
    Y,
    Z,
    compute_trend,
    make_model_with_trend,
)

import jaxgp as gp


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_update_matches_conditioning_on_all_rows(name):
    model = make_model_with_trend(name)
    posterior = model.condition(X[:1], Y[:1], noise=NOISE[:1])
    posterior = posterior.update(X[1:], Y[1:], noise=NOISE[1:], mask=MASK[1:])
    expected = model.condition(X, Y, noise=NOISE, mask=MASK | (np.arange(len(X)) == 0))
    assert_trees_allclose(posterior.predict(X_NEW), expected.predict(X_NEW), atol=1e-9)


def test_update_runs_inside_scan():
    model = make_model_with_trend("VFE")
    batches = gp.asarray(X[5:].reshape(5, 5, 2)), gp.asarray(Y[5:].reshape(5, 5))
    posterior, _ = jax.lax.scan(lambda p, batch: (p.update(*batch), None), model.condition(X[:5], Y[:5]), batches)
    assert_trees_allclose(posterior.predict(X_NEW), model.condition(X, Y).predict(X_NEW), atol=1e-9)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_leave_one_out_matches_dense_refits(name):
    model = make_model_with_trend(name)
    held_out = model.leave_one_out(X, Y, noise=NOISE, mask=MASK)
    assert np.isnan(np.asarray(held_out.mean)[~MASK]).all()
    for row in np.flatnonzero(MASK):
        training_mask = MASK & (np.arange(len(X)) != row)
        mean, variance = dense.compute_predictive(
            name,
            DENSE_KERNEL,
            Z,
            X[training_mask],
            (Y - compute_trend(X))[training_mask],
            0.1 + NOISE[training_mask],
            X[[row]],
        )
        assert_allclose(np.asarray(held_out.mean)[row], mean[0] + compute_trend(X[row]), atol=1e-9)
        assert_allclose(np.asarray(held_out.variance)[row], variance[0, 0] + 0.1 + NOISE[row], atol=1e-9)
