"""The evidence lower bound of a whitened sparse variational GP (Hensman, Matthews and Ghahramani, 2015).

With a = L⁻¹ k(Z, x), q shifts a row's mean from the prior's by aᵀ E[v], and its variance by aᵀ D a, where
D = Cov[v] − I. The value and the gradient share one pass, with three m × m products for each row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from ... import _linalg as linalg
from ..._data.chunking import count_chunk_elements, get_first_chunk, reduce_chunks
from ..._data.dataset import Dataset
from ..._data.memmap import AnyDataset
from ..._data.sharding import shard_map_rows
from ..._transforms.analytic_gradient import ChunkedTerms, ObjectiveInputs, attach_analytic_gradient
from ..._transforms.closure import closure_convert
from ..._utils.device import get_chunk_size
from ..._utils.precision import float64
from ..._utils.typing import CrossCovariance, InducingInputs, RowValues, Scalar, Square
from ...kernels import AbstractKernel
from ...likelihoods import Likelihood
from ...likelihoods._base import mask_invalid_with_nan
from ...means import Mean
from ..conditional import stack_latents
from .distribution import WhitenedGaussian

_QUADRATURE_ELEMENTS_PER_ROW = 64

_Marginals = tuple[Array, Array]
"""The means and variances, each (k, n), of the latent functions that share one kernel."""
_Targets = dict[str, Array]
"""y, and those of noise, weights, offset and trials that the data have."""
_ExpectationFn = Callable[..., Scalar]
"""Maps `(likelihood_parameters, marginals, targets, mask)` to Σᵢ E[log p(yᵢ | f)]."""


class LatentGroup(NamedTuple):
    """The latent functions that share one kernel and one mean."""

    kernel: AbstractKernel
    mean: Mean
    q: WhitenedGaussian


class _PriorTerms(NamedTuple):
    """One group's prior at a chunk of rows."""

    Kuf: CrossCovariance
    mean: Float[Array, "k n"]
    Kff_diagonal: RowValues


class _Factors(NamedTuple):
    """One group's m × m matrices, which are computed once outside the pass."""

    Kuu: Square
    q: WhitenedGaussian
    inverse_cholesky: Square
    jitter: Scalar
    covariance_minus_identity: Float[Array, "k m m"]
    """D"""
    unwhitened_correction: Float[Array, "k m m"]
    """L⁻ᵀ D"""

    @classmethod
    def from_gram(cls, Kuu: Square, q: WhitenedGaussian, jitter: float) -> Self:
        inverse_cholesky, used_jitter = linalg.factorize(Kuu, jitter)
        D = jax.vmap(linalg.compute_inverse)(q.covariance_factor) - linalg.eye(len(Kuu))
        correction = jax.vmap(linalg.matmul_upper, (None, 0))(inverse_cholesky.T, D)
        return cls(Kuu, q, inverse_cholesky, used_jitter, D, correction)

    def compute_marginals(self, prior: _PriorTerms) -> tuple[_Marginals, Callable[..., tuple[_PriorTerms, PyTree]]]:
        """Return the marginals, and a function from their cotangents to `(cotangent of prior, partial_sums)`."""
        A = linalg.matmul_lower(self.inverse_cholesky, prior.Kuf)
        corrected_A = self.unwhitened_correction @ A

        def vjp_fn(grad_mean: Float[Array, "k n"], grad_variance: Float[Array, "k n"]) -> tuple[_PriorTerms, PyTree]:
            representer_weights = self.q.mean @ self.inverse_cholesky
            grad_Kuf = representer_weights[..., None] * grad_mean[:, None] + 2 * corrected_A * grad_variance[:, None]
            grad_D_blocks = jax.vmap(linalg.compute_lower_blocks, (0, None))(A * grad_variance[:, None], A)
            cotangent = _PriorTerms(grad_Kuf.sum(0), grad_mean, grad_variance.sum(0))
            return cotangent, (grad_mean @ A.T, grad_D_blocks)

        return (prior.mean + self.q.mean @ A, prior.Kff_diagonal + (prior.Kuf * corrected_A).sum(1)), vjp_fn

    def compute_gradients(self, grad_q_mean: Array, grad_D_blocks: list[Array]) -> tuple[Square, WhitenedGaussian]:
        """Return the gradients with respect to Kuu and q, from the sums over all rows."""
        grad_D = jax.vmap(linalg.assemble_symmetric)(grad_D_blocks)
        products = 2 * self.covariance_minus_identity @ grad_D + self.q.mean[..., None] * grad_q_mean[:, None]
        whitening_cotangent = linalg.symmetrize_lower(products.sum(0))
        grad_Kuu = linalg.compute_gram_cotangent(self.Kuu, self.jitter, self.inverse_cholesky, whitening_cotangent)
        grad_factor = 2 * jax.vmap(linalg.matmul_lower)(self.q.covariance_factor, grad_D)
        return grad_Kuu, WhitenedGaussian(grad_q_mean, grad_factor)


@shard_map_rows()
def compute_elbo(
    groups: Sequence[LatentGroup],
    Z: InducingInputs,
    likelihood: Likelihood,
    data: AnyDataset,
    num_data: Scalar | None,
    jitter: float,
) -> Scalar:
    """Return Σᵢ E[log p(yᵢ | f)] − KL(q ‖ prior), with the sum scaled to `num_data` rows if that is given."""

    def compute_terms(chunk: Dataset) -> tuple[list[_PriorTerms], _Targets]:
        X = chunk.X
        priors = [
            _PriorTerms(
                kernel.cross(Z, X), jnp.broadcast_to(mean.values(X).T, (len(q.mean), len(X))), kernel.variances(X)
            )
            for kernel, mean, q in groups
        ]
        return priors, _get_targets(chunk)

    chunk_size = get_chunk_size(likelihood.num_latent * (len(Z) + _QUADRATURE_ELEMENTS_PER_ROW))
    terms = ChunkedTerms.from_closure(compute_terms, data, chunk_size)
    inducing_terms = [(group.kernel.gram(Z), group.q) for group in groups]
    # Only the types of these arguments are used, so the compiler removes their factorizations.
    example_factors = [_Factors.from_gram(Kuu, q, jitter) for Kuu, q in inducing_terms]
    example_args = _compute_expectation_args(example_factors, terms, get_first_chunk(data, chunk_size))
    expectation_fn, parameters = closure_convert(functools.partial(_sum_expected_log_probs, likelihood), *example_args)
    expectation = attach_analytic_gradient(
        functools.partial(_compute_value, expectation_fn, jitter),
        functools.partial(_compute_value_and_gradient, expectation_fn, jitter),
        ObjectiveInputs((inducing_terms, parameters), terms),
        likelihood.num_latent * count_chunk_elements(len(data), len(Z), chunk_size),
    )
    if num_data is not None:
        expectation *= num_data / jnp.maximum(data.valid_row_count, 1)
    return expectation - jnp.stack([group.q.compute_kl_divergence() for group in groups]).sum()


def _sum_expected_log_probs(
    likelihood: Likelihood, marginals: Sequence[_Marginals], targets: _Targets, mask: RowValues
) -> Scalar:
    mean, variance = (stack_latents(list(moments)) for moments in zip(*marginals, strict=True))

    def compute_row_term(mean: Array, variance: Array, row: _Targets) -> Scalar:
        row_likelihood = likelihood.with_trials(row["trials"]) if "trials" in row else likelihood
        mean = mean + row["offset"] if "offset" in row else mean
        term = row_likelihood.expected_log_prob(mean, variance, *(row[name] for name in ("y", "noise") if name in row))
        return mask_invalid_with_nan(row_likelihood.supports(row["y"]), term) * row.get("weights", 1)

    return jnp.where(mask > 0, jax.vmap(compute_row_term)(mean, linalg.clip_negative(variance), targets), 0).sum()


def _get_targets(data: Dataset) -> _Targets:
    columns = {name: getattr(data, name) for name in ("y", "noise", "weights", "offset", "trials")}
    return {name: column for name, column in columns.items() if column is not None}


def _compute_expectation_args(
    factors: list[_Factors], terms: ChunkedTerms, chunk: Dataset
) -> tuple[list[_Marginals], _Targets, RowValues]:
    priors, targets = terms.compute_terms(chunk)
    marginals = [group.compute_marginals(prior)[0] for group, prior in zip(factors, priors, strict=True)]
    return marginals, targets, float64(chunk.row_mask)


def _compute_value(expectation_fn: _ExpectationFn, jitter: float, inputs: ObjectiveInputs) -> Scalar:
    (inducing_terms, parameters), terms = inputs
    factors = [_Factors.from_gram(Kuu, q, jitter) for Kuu, q in inducing_terms]

    def process_chunk(chunk: Dataset) -> tuple[Scalar, None]:
        return expectation_fn(parameters, *_compute_expectation_args(factors, terms, chunk)), None

    return reduce_chunks(process_chunk, terms.data, terms.chunk_size)[0]


def _compute_value_and_gradient(
    expectation_fn: _ExpectationFn, jitter: float, inputs: ObjectiveInputs, needs_gradient: ObjectiveInputs
) -> tuple[Scalar, ObjectiveInputs]:
    (inducing_terms, parameters), terms = inputs
    factors = [_Factors.from_gram(Kuu, q, jitter) for Kuu, q in inducing_terms]
    # A likelihood need not be differentiable in its constant arguments, such as integer targets.
    data_spec = needs_gradient.terms.data
    filter_spec = (
        needs_gradient.shared[1],
        True,
        _get_targets(data_spec) if isinstance(data_spec, Dataset) else False,
    )

    def compute_cotangent(chunk_terms: PyTree, mask: RowValues) -> tuple[PyTree, PyTree]:
        priors, targets = chunk_terms
        marginals, vjp_fns = zip(*map(_Factors.compute_marginals, factors, priors), strict=True)
        differentiable, fixed = eqx.partition((parameters, marginals, targets), filter_spec)
        value, (grad_parameters, grad_marginals, grad_targets) = jax.value_and_grad(
            lambda values: expectation_fn(*eqx.combine(values, fixed), mask)
        )(differentiable)
        cotangents = (vjp_fn(*gradient) for vjp_fn, gradient in zip(vjp_fns, grad_marginals, strict=True))
        grad_priors, partial_sums = zip(*cotangents, strict=True)
        grad_targets = eqx.combine(grad_targets, jax.tree.map(jnp.zeros_like, targets))
        return (list(grad_priors), grad_targets), (value, grad_parameters, partial_sums)

    (value, grad_parameters, totals), grad_terms = terms.accumulate_gradients(compute_cotangent, needs_gradient.terms)
    grad_inducing_terms = [group.compute_gradients(*total) for group, total in zip(factors, totals, strict=True)]
    return value, ObjectiveInputs((grad_inducing_terms, grad_parameters), grad_terms)
