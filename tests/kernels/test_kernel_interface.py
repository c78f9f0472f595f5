import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, dense
from helpers.problems import make_regression
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import kernels as sklearn_kernels

import jaxgp as gp
from jaxgp import kernels

A, B = make_regression(n=12, d=3)[0], make_regression(n=7, d=3, seed=1)[0]
SCALES = np.array([0.7, 1.5, 3.0])
SPECTRAL_CLASSES = [kernels.Matern12, kernels.RationalQuadratic, kernels.Periodic, kernels.Cosine]
SPECTRAL_CLASSES += [kernels.SpectralMixture, kernels.Constant]
KERNEL_CLASSES = [*SPECTRAL_CLASSES, kernels.Linear, kernels.Polynomial, kernels.White]


class ScalarRBF(kernels.Kernel):
    lengthscale: gp.Parameter

    def evaluate(self, x1, x2):
        return jnp.exp(-0.5 * jnp.sum(((x1 - x2) / self.lengthscale.value) ** 2))


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (kernels.RBF(SCALES, 2), 2 * sklearn_kernels.RBF(SCALES)),
        (kernels.Matern12(SCALES), sklearn_kernels.Matern(SCALES, nu=0.5)),
        (kernels.Matern32(SCALES), sklearn_kernels.Matern(SCALES, nu=1.5)),
        (kernels.Matern52(SCALES), sklearn_kernels.Matern(SCALES, nu=2.5)),
        (kernels.RationalQuadratic(1.3, alpha=0.6), sklearn_kernels.RationalQuadratic(1.3, 0.6)),
        (kernels.Linear() + 0.49, sklearn_kernels.DotProduct(0.7)),
        (kernels.Polynomial(offset=0.49, degree=3), sklearn_kernels.DotProduct(0.7) ** 3),
        (
            3 * (kernels.RBF() + kernels.White(0.2)) * kernels.Constant(0.1),
            3 * (sklearn_kernels.RBF() + sklearn_kernels.WhiteKernel(0.2)) * sklearn_kernels.ConstantKernel(0.1),
        ),
        (ScalarRBF(gp.Parameter(SCALES, lower=0)), sklearn_kernels.RBF(SCALES)),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_kernel_matches_scikit_learn(kernel, reference):
    assert_allclose(kernel(A), reference(A), rtol=1e-12)
    assert_allclose(kernel(A, B), reference(A, B), rtol=1e-12)
    assert_allclose(kernel.diag(A), reference.diag(A), rtol=1e-12)


@pytest.mark.parametrize("kernel_class", KERNEL_CLASSES)
def test_kernel_is_positive_semidefinite_and_gives_dense_bound(kernel_class):
    X, y = make_regression(n=40, d=6)
    kernel = kernel_class.scaled_to(*map(gp.asarray, (X.mean(0), X.std(0), 1.0)))
    K = np.asarray(kernel(X))
    assert np.linalg.eigvalsh(K).min() > -1e-10
    assert_allclose(kernel.diag(X), np.diag(K))
    Z = X[:5] + 0.1
    Kuu, Kuf = np.asarray(kernel(Z)), np.asarray(kernel(Z, X))
    Q = Kuf.T @ np.linalg.solve(Kuu + 1e-8 * np.diag(np.diag(Kuu)), Kuf)
    expected = multivariate_normal(cov=Q + 0.5 * np.eye(40)).logpdf(y) - np.trace(K - Q)
    assert_allclose(gp.objectives.vfe(kernel, Z, X, y, 0.5, chunk_size=16), expected, rtol=1e-7)


@pytest.mark.parametrize("num_rows", [4, 60])
def test_kernels_do_not_promote_ranks(num_rows):
    X = gp.asarray(make_regression(n=num_rows, d=5)[0])
    with jax.numpy_rank_promotion("raise"):
        instances = [cls.scaled_to(X.mean(0), X.std(0), gp.asarray(1.0)) for cls in KERNEL_CLASSES]
        kernel = sum(instances) * kernels.Coregion(2).on(0) + kernels.Deep(jnp.tanh, kernels.RBF())
        gradient = eqx.filter_eval_shape(eqx.filter_grad(lambda kernel: kernel.gram(X).sum()), kernel)
        stationary_kernel = sum(instances[: len(SPECTRAL_CLASSES)]) * kernels.RBF().on(1)
        sample = jax.eval_shape(lambda key: stationary_kernel.sample_spectrum(key, 7, 5), jax.random.key(0))
    assert jax.tree.leaves(gradient)
    assert (sample.frequency.shape, sample.weight.shape) == ((7, 5), (7,))


@pytest.mark.parametrize("labels", [["a", "b", "c"], [400.5, 700.5, 900.5], pd.date_range("2020-01-01", periods=3)])
def test_kernel_call_matches_columns_by_label(labels):
    first, second = pd.DataFrame(A, columns=labels), pd.DataFrame(B, columns=labels)
    kernel, expected = kernels.RBF(SCALES), dense.make_kernel("RBF", SCALES)(A, B)
    assert_allclose(kernel(first, second.iloc[:, [2, 0, 1]]), expected)
    assert_allclose(kernel(first, B), expected)
    with pytest.raises(ValueError, match="X2 has columns"):
        kernel(first, second.set_axis(["x", "y", "z"], axis=1))


def test_scalar_kernel_gradient_matches_built_in_kernel():
    X, y = make_regression(d=3)

    def compute_gradient(make_kernel):
        gradient = jax.grad(lambda scales: gp.objectives.vfe(make_kernel(scales), B, X, y, 0.1, chunk_size=16))
        return gradient(gp.asarray(SCALES))

    assert_allclose(compute_gradient(lambda scales: ScalarRBF(gp.Parameter(scales))), compute_gradient(kernels.RBF))


def test_scalar_kernel_accepts_empty_and_wide_inputs():
    class DotProduct(kernels.Kernel):
        def evaluate(self, x1, x2):
            return x1 @ x2

    X = np.random.default_rng(0).standard_normal((11, 4))
    assert_allclose(DotProduct()(X, X[:3]), X @ X[:3].T)
    assert DotProduct()(X, X[:0]).shape == (11, 0)
