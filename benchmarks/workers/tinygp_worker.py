import jax

jax.config.update("jax_enable_x64", True)

import jax.numpy as jnp  # noqa: E402
import tinygp  # noqa: E402
from problems import (  # noqa: E402
    NOISE_VARIANCE,
    make_problem,
)
from protocol import Operation, run_worker  # noqa: E402


def prepare_gradient(case):
    X, y, _, lengthscales = map(jnp.asarray, make_problem(case))

    @jax.jit
    @jax.value_and_grad
    def step(parameters, X, y):
        lengthscales, variance, noise = parameters
        process = tinygp.GaussianProcess(variance * tinygp.kernels.ExpSquared(), X / lengthscales, diag=noise)
        return process.log_probability(y)

    return Operation(
        lambda: jax.block_until_ready(step((lengthscales, 1.0, NOISE_VARIANCE), X, y)), lambda result: result[:1]
    )


run_worker([prepare_gradient], f"tinygp {tinygp.__version__}")
