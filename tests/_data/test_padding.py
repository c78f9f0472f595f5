"""Direct calls share compiled programs between nearby row counts, and padding changes no result."""

import jax
import numpy as np
import pytest
from helpers import assert_allclose, assert_trees_allclose, dense
from helpers.problems import make_model, make_regression

import jaxgp as gp
from jaxgp._data.padding import get_bucket_size

X, Y = make_regression(n=150)
Z, X_NEW = X[:6] + 0.1, make_regression(n=5, seed=1)[0]
KEY = jax.random.key(0)


def test_bucket_sizes_are_few_and_waste_little():
    row_counts = np.arange(1, 2**16 + 1)
    sizes = np.array([get_bucket_size(int(n)) for n in row_counts])
    assert np.all(sizes >= row_counts) and np.all(sizes - row_counts < np.maximum(64, row_counts / 8))
    assert len(np.unique(sizes[:2000])) <= 24


@pytest.mark.parametrize("cls", [gp.ExactGP, gp.SparseGP, gp.VariationalGP])
def test_nearby_row_counts_compile_nothing(cls, compilations):
    def run_everything(n):
        model = cls.from_data(X[:n], Y[:n], **({} if cls is gp.ExactGP else {"num_inducing": 6}))
        result = gp.fit(model, X[:n], Y[:n], max_steps=n, tolerance=1 / n, patience=n // 10)
        result.model.objective(X[:n], Y[:n])
        result.posterior.predict_y(X[:n])
        if cls is not gp.VariationalGP:
            assert result.model.leave_one_out(X[:n], Y[:n]).mean.shape == (n,)
            result.model.condition(X[:n], Y[:n]).update(X[n : n + n // 20], Y[n : n + n // 20])

    run_everything(70)
    assert compilations
    compilations.clear()
    run_everything(101)
    assert not compilations


@pytest.mark.parametrize("row_count", [70, 600])
def test_padded_initialization_equals_traced_initialization(row_count):
    X, y = make_regression(n=row_count)

    def initialize(X, y):
        return gp.SparseGP.from_data(X, y, num_inducing=6, key=3)

    assert_trees_allclose(initialize(X, y), jax.jit(initialize)(gp.asarray(X), gp.asarray(y)), atol=1e-12)


def test_padded_exact_posterior_equals_traced_posterior():
    def summarize(X, y):
        posterior = make_model("exact", gp.kernels.RBF(), None).condition(X, y)
        return posterior.sample_functions(KEY, 2, num_waves=8)(X_NEW), posterior.inducing_distribution()

    traced = jax.jit(summarize)(gp.asarray(X[:20]), gp.asarray(Y[:20]))
    assert_trees_allclose(summarize(X[:20], Y[:20]), traced, atol=1e-10)


def test_exact_posterior_repr_counts_unpadded_rows():
    assert "(20 training rows" in repr(make_model("exact", gp.kernels.RBF(), None).condition(X[:20], Y[:20]))


@pytest.mark.parametrize("name", ["VFE", "exact"])
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["direct", "jit"])
def test_conditioning_on_no_rows_gives_the_prior_which_update_extends(name, transform):
    model = make_model(name, gp.kernels.RBF(), Z)
    prior = transform(model.condition)(gp.asarray(X[:0]), gp.asarray(Y[:0]))
    assert_trees_allclose(jax.tree.leaves(prior.predict(X_NEW)), [np.zeros(5), np.ones(5)])
    assert model.objective(X[:0], Y[:0]) == 0 and model.leave_one_out(X[:0], Y[:0]).mean.shape == (0,)
    expected, _ = dense.compute_predictive(name, dense.make_kernel(), Z, X[:70], Y[:70], 0.1, X_NEW)
    assert_allclose(prior.update(X[:70], Y[:70]).mean(X_NEW), expected)


def test_exact_posterior_with_capacity_is_a_scan_carry():
    initial = make_model("exact", gp.kernels.RBF(), None).condition(X[:2], Y[:2], capacity=12)
    mask, noise = np.arange(12) % 6 != 1, np.linspace(0, 0.2, 12)
    batches = gp.asarray(X[2:14].reshape(4, 3, 2)), *(gp.asarray(x.reshape(4, 3)) for x in (Y[2:14], noise, mask))

    def add_batch(posterior, batch):
        return posterior.update(*batch[:2], noise=batch[2], mask=batch[3]), None

    full, _ = jax.lax.scan(add_batch, initial, batches)
    rows, noises = np.r_[0, 1, 2 + np.flatnonzero(mask)], 0.1 + np.r_[0, 0, noise[mask]]
    mean, covariance = dense.compute_predictive("exact", dense.make_kernel(), None, X[rows], Y[rows], noises, X_NEW)
    assert_trees_allclose(jax.tree.leaves(full.predict(X_NEW)), [mean, np.diag(covariance)])
    with pytest.raises(ValueError, match="needs 13 rows.*capacity=12"):
        full.update(X[20:21], Y[20:21])
    assert np.isnan(jax.tree.leaves(jax.jit(lambda full: full.update(X[20:21], Y[20:21]).predict(X_NEW))(full))).all()


def test_capacity_below_the_row_count_is_refused():
    with pytest.raises(ValueError, match="capacity must be .* at least 20"):
        gp.ExactGP(gp.kernels.RBF()).condition(X[:20], Y[:20], capacity=10)
