"""Each kernel's value, gradient and Hessian against finite differences of a dense formula in extended precision."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_allclose, dense, finite_difference

import jaxgp as gp
from jaxgp import kernels
from jaxgp._utils.device import CPU_POLICY

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")


def compute_distance(lag, lengthscale):
    return np.sqrt(((lag / lengthscale) ** 2).sum(-1))


class ScalarRBF(kernels.Kernel):
    lengthscale: gp.Parameter
    variance: gp.Parameter

    def evaluate(self, x1, x2):
        return self.variance.value * jnp.exp(-0.5 * jnp.sum(((x1 - x2) / self.lengthscale.value) ** 2))


# Each entry maps a name to a constructor of (scale, variance, period) and a correlation of (lag, scale, period).
STATIONARY_CASES = {
    **{
        name: (
            lambda scale, variance, _, name=name: getattr(kernels, name)(scale, variance),
            lambda lag, scale, _, name=name: dense.CORRELATIONS[name](compute_distance(lag, scale)),
        )
        for name in dense.CORRELATIONS
    },
    "RationalQuadratic": (
        lambda scale, variance, period: kernels.RationalQuadratic(scale, variance, alpha=period[0]),
        lambda lag, scale, period: (1 + compute_distance(lag, scale) ** 2 / (2 * period[0])) ** -period[0],
    ),
    "Periodic": (
        kernels.Periodic,
        lambda lag, scale, period: np.exp(-2 * compute_distance(np.sin(np.pi * lag / period), scale) ** 2),
    ),
    "Cosine": (
        lambda _, variance, period: kernels.Cosine(period, variance),
        lambda lag, _, period: np.cos(2 * np.pi * (lag / period).sum(-1)),
    ),
    "SpectralMixture": (
        lambda scale, variance, period: kernels.SpectralMixture(scale[None], variance, 1 / period[None]),
        lambda lag, scale, period: (
            np.exp(-0.5 * compute_distance(lag, scale) ** 2) * np.cos(2 * np.pi * (lag / period).sum(-1))
        ),
    ),
    "Kernel": (
        lambda scale, variance, _: ScalarRBF(gp.Parameter(scale), gp.Parameter(variance)),
        lambda lag, scale, _: np.exp(-0.5 * compute_distance(lag, scale) ** 2),
    ),
}
DOT_PRODUCT_CASES = {
    "Linear": (lambda scale, *_: kernels.Linear(scale), lambda product, _: product),
    "Polynomial": (
        lambda scale, offset, _: kernels.Polynomial(scale, offset, degree=3),
        lambda product, offset: (offset + product) ** 3,
    ),
}


def generate_inputs(rng, num_features):
    """Yield (kind, A, B), all of one shape that is large enough for the formula to be selected at run time."""
    num_rows = 4 * (math.isqrt(CPU_POLICY.max_direct_distance_elements // num_features) // 4 + 1)
    A, B = rng.standard_normal((2, num_rows, num_features))
    yield "distinct", A, B
    yield "coinciding", A, A
    yield "duplicated", np.repeat(A[::4], 4, axis=0), np.repeat(A[::2], 2, axis=0)
    yield "one ulp apart", A, np.nextafter(A, np.inf)
    yield "1e-7 apart", A, A + 1e-7 * B
    yield "offset", A + 1e9, B + 1e9
    for span in (1e2, 1e4, 1e8):
        clusters = np.repeat(rng.uniform(0, span, (4, num_features)), num_rows // 4, axis=0)
        yield f"spread over {span}", A + clusters, np.vstack([A[:2], B[2:]]) + clusters
    for rows in ([0], [0, -1]):
        with_outliers = A.copy()
        with_outliers[rows] = 1e13
        yield f"outliers in rows {rows}", with_outliers, B


@pytest.mark.parametrize("num_features", [1, 4, 5, 30])
@pytest.mark.parametrize("name", [*STATIONARY_CASES, *DOT_PRODUCT_CASES])
def test_kernel_derivatives_match_dense_formula(name, num_features):
    make_kernel, formula = (STATIONARY_CASES | DOT_PRODUCT_CASES)[name]
    rng = np.random.default_rng(num_features)
    scale, period = rng.uniform(0.6, 1.4, (2, num_features)) * math.sqrt(num_features)
    parameters = scale, np.float64(1.7), period
    parameter_tangents = [rng.standard_normal(np.shape(parameter)) * parameter for parameter in parameters]

    @jax.jit
    def differentiate(primals, tangents, weights):
        def compute_weighted_sum(primals):
            K = make_kernel(*primals[2:])(*primals[:2])
            return (weights * K).sum(), K

        return jax.jvp(jax.grad(compute_weighted_sum, has_aux=True), (primals,), (tangents,))

    for kind, A, B in generate_inputs(rng, num_features):
        # Equal rows have equal tangents, so that Matérn-1/2 is differentiable along this direction.
        primals, tangents = (A, B, *parameters), (np.sin(A), np.sin(B), *parameter_tangents)
        # Distant pairs of a periodic kernel are ill-conditioned in the period, so only the near pairs are compared.
        is_compared = np.abs(A[:, None] - B).max(-1) < (20 if name in ("Periodic", "Cosine") else np.inf)
        weights = is_compared * rng.standard_normal(is_compared.shape)

        def compute_expected(step, primals=primals, tangents=tangents):
            step = np.longdouble(step)
            A, B, scale, variance, period = (x + step * dx for x, dx in zip(primals, tangents, strict=True))
            if name in DOT_PRODUCT_CASES:
                return formula((A * scale) @ B.T, variance)
            lag, lag_tangent = (a[:, None].astype(np.longdouble) - b for a, b in (primals[:2], tangents[:2]))
            return variance * formula(lag + step * lag_tangent, scale, period)

        # `Linear` is cubic in the step, so its differences are exact, and a large step minimizes their rounding error.
        step = np.longdouble(1 if name == "Linear" else 2**-16)
        values = {index * step: compute_expected(index * step) for index in range(-2, 3)}
        first_derivative = finite_difference(values.get, step)
        near, far = (values[index * step] + values[-index * step] - 2 * values[0] for index in (1, 2))
        second_derivative = (16 * near - far) / (12 * step**2)

        (gradient, K), (hessian_product, K_tangent) = differentiate(
            *jax.tree.map(gp.asarray, (primals, tangents, weights))
        )
        print(kind)  # Identifies the case in the report of a failure.
        for actual, expected, tolerance in ((K, values[0], 1e-10), (K_tangent, first_derivative, 1e-9)):
            expected = expected[is_compared]
            assert_allclose(np.asarray(actual)[is_compared], expected, rtol=0, atol=tolerance * np.abs(expected).max())
        for actual, expected, tolerance in (
            (gradient, first_derivative, 1e-9),
            (hessian_product, second_derivative, 1e-7),
        ):
            directional = sum(np.vdot(np.asarray(x), dx) for x, dx in zip(actual, tangents, strict=True))
            terms = weights * expected
            assert_allclose(directional, terms.sum(), rtol=0, atol=tolerance * np.abs(terms).sum())
