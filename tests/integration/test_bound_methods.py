"""Bound methods as jitted functions and as pytrees."""

import jax
import pytest
from helpers import assert_allclose
from helpers.posteriors import (
    KERNEL,
    KEY,
    X_NEW,
    X,
    Y,
    make_model_with_trend,
)

import jaxgp as gp
from jaxgp.kernels import RBF


def test_bound_method_can_be_jitted():
    model = gp.SparseGP(gp.kernels.RBF(), X[:5])
    posterior, inputs = model.condition(X, Y), gp.asarray(X)
    assert_allclose(jax.jit(model.objective)(inputs, gp.asarray(Y)), model.objective(X, Y))
    for function in (posterior.mean, posterior.sample_functions(jax.random.key(0), 2)):
        assert_allclose(jax.jit(function)(inputs), function(X), atol=1e-9)


def test_jitted_method_can_be_nested_in_jit():
    posterior, inputs = make_model_with_trend("VFE").condition(X, Y), gp.asarray(X_NEW)
    for function in (posterior.mean, posterior.sample_functions(KEY, 2), KERNEL.diag):
        jitted = jax.jit(function)
        assert_allclose(jitted(inputs), function(X_NEW), atol=1e-9)
        assert_allclose(jax.jit(lambda inputs, inner=jitted: inner(inputs[1:]))(inputs), function(X_NEW[1:]), atol=1e-9)
    assert_allclose(jax.jit(lambda inputs: jax.jit(posterior.mean)(inputs))(inputs), posterior.mean(X_NEW), atol=1e-9)


@pytest.mark.parametrize("name", ["inherited", "plain", "jitted"])
def test_subclass_method_is_pytree(name):
    class Mixin:
        def inherited(self):
            raise NotImplementedError

    class Override(Mixin):
        def inherited(self):
            return self.variance.value

    class Parent(Mixin, RBF):
        pass

    class Subclass(Parent, Override):
        def plain(self):
            return self.variance.value

        jitted = jax.jit(plain)

    gradient = jax.grad(lambda method: method())(getattr(Subclass(variance=3.0), name))
    assert_allclose(gradient.__self__.variance.raw, 3.0, atol=1e-9)


def test_bound_method_argument_uses_its_own_instance():
    call_method = jax.jit(lambda method: method(gp.asarray(X_NEW)))
    for sign in (1, -1):
        posterior = gp.SparseGP(gp.kernels.RBF(), X[:5]).condition(X, sign * Y)
        assert_allclose(call_method(posterior.mean), gp.Posterior.mean(posterior, X_NEW), atol=1e-9)
        assert posterior.mean.__doc__ == gp.Posterior.mean.__doc__
