import jax.numpy as jnp
import pytest
from helpers import check_shapes
from jaxtyping import Array, Float, TypeCheckError, jaxtyped


def test_check_shapes_rejects_inconsistent_axes():
    @jaxtyped(typechecker=check_shapes)
    def split(matrix: Float[Array, "m n"]) -> tuple[Float[Array, " n"], Float[Array, " n"] | None]:
        return matrix[0], matrix[:, 0]

    assert len(split(jnp.ones((2, 2)))) == 2
    for invalid in (jnp.ones((2, 3)), jnp.ones(2), jnp.ones((2, 2), int)):
        with pytest.raises(TypeCheckError):
            split(invalid)
