"""Inspection of traced programs."""

import jax


def iterate_equations(jaxpr):
    """Yield the equations of `jaxpr` and of every jaxpr nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for value in jax.tree.leaves(list(equation.params.values())):
            if hasattr(value, "eqns"):
                yield from iterate_equations(value)


def count_dynamic_control_flow(jaxpr):
    """Count the data-dependent (loops, conditionals). Scans and platform switches are resolved at compile time."""
    names = [eqn.primitive.name for eqn in iterate_equations(jaxpr) if not eqn.params.get("branches_platforms")]
    return names.count("while"), names.count("cond")
