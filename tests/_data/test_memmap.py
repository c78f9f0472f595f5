"""Memory-mapped datasets."""

import threading

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, assert_trees_allclose
from helpers.problems import make_model, make_regression

import jaxgp as gp
from jaxgp._data.loading import load_dataset

N = 140_000
X, Y = make_regression(n=N, d=1)
ORDER = X[:, 0].argsort()
X, Y = X[ORDER], Y[ORDER]
NOISE, MASK = np.linspace(0, 0.1, N), np.arange(N) % 5 != 0
Z = np.linspace(-3, 3, 6)


@pytest.fixture(scope="module")
def memmaps():
    return gp.spool(
        (X[i : i + 9999], Y[i : i + 9999], NOISE[i : i + 9999], MASK[i : i + 9999]) for i in range(0, N, 9999)
    )


@pytest.fixture
def callbacks(monkeypatch):
    """A list that gains an entry whenever a host callback is traced."""
    traced, pure_callback = [], jax.pure_callback

    def record_callback(callback, *args, **kwargs):
        traced.append(callback)
        return pure_callback(callback, *args, **kwargs)

    monkeypatch.setattr(jax, "pure_callback", record_callback)
    return traced


@pytest.mark.parametrize("name", ["VFE", "FITC", "variational"])
def test_memmap_matches_in_memory(name, memmaps, callbacks):
    model = gp.VariationalGP(gp.kernels.RBF(), Z) if name == "variational" else make_model(name, gp.kernels.RBF(), Z)

    def compute_results(X, y, noise, mask):
        options = {"mask": mask, "noise": None if name == "VFE" else noise}
        value_and_gradient = jax.value_and_grad(lambda model: model.objective(X, y, **options))(model)
        return value_and_gradient, None if name == "variational" else model.condition(X, y, **options).predict(Z)

    expected = compute_results(X, Y, NOISE, MASK)
    assert not callbacks
    assert_trees_allclose(compute_results(*memmaps), expected, rtol=1e-8, atol=1e-8)  # Some gradients are zero.
    assert callbacks


def test_fit_on_npy_file_matches_in_memory(tmp_path, compilations):
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    on_disk = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = gp.SparseGP.from_data(on_disk, Y, num_inducing=6)
    assert_allclose(
        gp.fit(model, on_disk, Y, max_steps=4).history,
        gp.fit(model, np.array(on_disk), Y, max_steps=4).history,
        rtol=1e-8,
    )
    assert compilations
    compilations.clear()
    gp.fit(model, on_disk, Y, max_steps=4)
    assert not compilations


def test_minibatches_sample_sorted_memmap(memmaps):
    model = gp.VariationalGP(gp.kernels.RBF(), np.linspace(-3, 3, 10))
    result = gp.fit(model, *memmaps[:2], batch_size=256, max_steps=200)
    assert gp.metrics.rmse(result.posterior.mean(Z[1:-1]), np.sin(Z[1:-1])) < 0.04


def test_grow_runs_on_memmap_with_checkpoint(memmaps, tmp_path):
    fits = gp.grow(
        gp.SparseGP(gp.kernels.RBF(), Z[:3]), *memmaps[:2], max_inducing=6, max_steps=2, checkpoint=tmp_path / "run"
    )
    assert [fit.model.inducing.shape[0] for fit in fits] == [3, 6] and fits[1].loss < fits[0].loss


def test_validation_reports_absolute_row_index():
    data = gp.spool([(X, np.where(np.arange(N) == 2**16 + 7, np.nan, Y))])
    with pytest.raises(ValueError, match=r"y is nan at row 65543, .* mask\[65543\] = False"):
        gp.objectives.vfe(gp.kernels.RBF(), Z, *data, 0.1)
    counts = np.where(np.arange(N) == N - 1, 0.5, 1)
    with pytest.raises(ValueError, match=f"y is 0.5 at row {N - 1}, but Poisson"):
        gp.VariationalGP(gp.kernels.RBF(), Z, likelihood=gp.likelihoods.Poisson()).objective(data[0], counts)


def test_in_memory_columns_cause_no_recompilation_or_stale_result(memmaps, compilations):
    model = make_model("FITC", gp.kernels.RBF(), Z)
    y = pd.Series(Y, dtype=np.float32)

    def compute_objective(inputs):
        return model.objective(inputs, y, noise=pd.Series(NOISE * y[0] ** 2), mask=y > -1)

    assert_allclose(compute_objective(memmaps[0]), compute_objective(X))
    compilations.clear()
    thread_count = threading.active_count()
    for _ in range(2):
        y.iloc[:] += 0.25
        assert_allclose(compute_objective(memmaps[0]), compute_objective(X))
    assert not compilations and threading.active_count() <= thread_count


def test_memmap_block_is_not_stale_after_a_write(tmp_path):
    inputs = np.memmap(tmp_path / "X", np.float64, "w+", shape=N)
    read_block = jax.jit(lambda data, index: data.read_block(index))
    for index in (0, 1):  # Reading block 0 prefetches block 1.
        inputs[:] = index
        block = read_block(load_dataset(inputs, Y, {"noise": index + 0.5}, lambda rows: None), index)
        expected = np.full(2**16, index), Y[index * 2**16 :][: 2**16], np.full(2**16, index + 0.5)
        assert_trees_allclose((block.X[:, 0], block.y, block.noise), expected, rtol=0)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, list, pd.DataFrame])
def test_spool_rejects_bare_arrays(convert):
    with pytest.raises(TypeError, match=r"Batch 0 must be a tuple \(X, y, ...\)"):
        gp.spool([convert(np.ones((10, 2)))])


def test_spool_accepts_tuples_and_lists_that_start_with_a_matrix():
    assert_trees_allclose(gp.spool([(X[:3], Y[:3]), [X[3:5], Y[3:5]]]), (X[:5], Y[:5]), rtol=0)
    assert_trees_allclose(gp.spool([(X[:3],)]), (X[:3],), rtol=0)


def test_spool_rejects_disagreeing_row_labels():
    with pytest.raises(ValueError, match="row labels of element 1 of batch 0 and X disagree"):
        gp.spool([(pd.DataFrame(X[:2]), pd.Series(Y[:2], index=[1, 0]))])
