"""Objectives over rows with an analytic gradient with respect to each chunk's kernel terms.

Autodiff propagates that gradient to the parameters, one chunk at a time. The rule is a `custom_jvp` written in
ordinary JAX, so every mode and order of differentiation works.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import optax
from jaxtyping import Array, PyTree

from .._data.chunking import get_first_chunk, reduce_chunks
from .._data.dataset import Dataset
from .._data.memmap import AnyDataset
from .._utils.module import Module, replace
from .._utils.precision import float64, numerical_defaults
from .._utils.typing import Scalar
from .chunked_vmap import with_chunked_vmap
from .closure import closure_convert

CotangentFn = Callable[[PyTree, Array], tuple[PyTree, PyTree]]
"""Maps `(terms, mask)` of one chunk to `(cotangent, partial_sums)`.

`cotangent` is the gradient of the objective with respect to `terms`, and `partial_sums` is summed over chunks.
"""


class ChunkedTerms(Module):
    """A data set, with the function that maps one chunk of it to the kernel terms that an objective needs."""

    parameters: list[Array]
    """Every traced value that `terms_fn` depends on, including those that a feature map or a mean closes over."""
    data: AnyDataset
    terms_fn: Callable[[list[Array], Dataset], PyTree] = eqx.field(static=True)
    chunk_size: int = eqx.field(static=True)

    @classmethod
    def from_closure(cls, terms_fn: Callable[[Dataset], PyTree], data: AnyDataset, chunk_size: int) -> Self:
        pure_fn, parameters = closure_convert(terms_fn, get_first_chunk(data, chunk_size))
        return cls(parameters, data, pure_fn, chunk_size)

    def compute_terms(self, chunk: Dataset) -> PyTree:
        return self.terms_fn(self.parameters, chunk)

    def accumulate_gradients(self, cotangent_fn: CotangentFn, needs_gradient: Self) -> tuple[PyTree, Self]:
        """Pass over the rows once. Return the total of the partial sums, and the gradient with respect to `self`."""
        chunk_spec = replace(needs_gradient.data, mask=False) if isinstance(self.data, Dataset) else False

        def process_chunk(chunk: Dataset) -> tuple[PyTree, PyTree]:
            differentiable, fixed = eqx.partition((self.parameters, chunk), (needs_gradient.parameters, chunk_spec))
            terms, vjp_fn = jax.vjp(lambda values: self.terms_fn(*eqx.combine(values, fixed)), differentiable)
            cotangent, partial_sums = cotangent_fn(terms, float64(chunk.row_mask))
            ((grad_parameters, grad_chunk),) = vjp_fn(cotangent)
            return (partial_sums, grad_parameters), grad_chunk

        (totals, grad_parameters), grad_data = reduce_chunks(process_chunk, self.data, self.chunk_size)
        return totals, replace(self, parameters=grad_parameters, data=grad_data)


class ObjectiveInputs(NamedTuple):
    """Everything that an objective is differentiable in. Its gradient has the same structure."""

    shared: PyTree
    """The inputs that do not depend on a row, such as Kuu."""
    terms: ChunkedTerms


def attach_analytic_gradient(
    value_fn: Callable[[ObjectiveInputs], Scalar],
    value_and_gradient_fn: Callable[[ObjectiveInputs, ObjectiveInputs], tuple[Scalar, ObjectiveInputs]],
    inputs: ObjectiveInputs,
    elements_per_member: int,
) -> Scalar:
    """Return `value_fn(inputs)`, differentiated by `value_and_gradient_fn(inputs, needs_gradient)`.

    `needs_gradient` is True at each leaf with a tangent. A gradient with respect to X would otherwise cost a matrix
    product and an array of the size of X. `elements_per_member` is passed to `with_chunked_vmap`.
    """

    @eqx.filter_custom_jvp
    def objective(inputs: ObjectiveInputs) -> Scalar:
        return with_chunked_vmap(lambda: value_fn(inputs), elements_per_member)

    @numerical_defaults()
    def objective_jvp(primals: tuple[ObjectiveInputs], tangents: tuple[ObjectiveInputs]) -> tuple[Scalar, Scalar]:
        (inputs,), (tangent,) = primals, tangents
        needs_gradient = jax.tree.map(lambda _, leaf: leaf is not None, inputs, tangent)

        def compute_gradients() -> tuple[Scalar, PyTree, PyTree]:
            value, (grad_shared, grad_terms) = value_and_gradient_fn(inputs, needs_gradient)
            return value, (eqx.filter(grad_shared, needs_gradient.shared), grad_terms.parameters), grad_terms.data

        value, grad_parameters, grad_data = with_chunked_vmap(compute_gradients, elements_per_member)
        data_tangent = _dot_leaves(grad_data, tangent.terms.data)
        if isinstance(data := inputs.terms.data, Dataset) and data.axes is not None:
            data_tangent = jax.lax.psum(data_tangent, data.axes)
        return value, data_tangent + _dot_leaves(grad_parameters, (tangent.shared, tangent.terms.parameters))

    objective.def_jvp(objective_jvp)
    return objective(inputs)


def _dot_leaves(gradient: PyTree, tangent: PyTree) -> Scalar:
    return float64(optax.tree.vdot(jax.tree.leaves(gradient), jax.tree.leaves(tangent)))
