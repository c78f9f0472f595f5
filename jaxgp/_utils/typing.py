"""Shape aliases. `n` counts rows, `m` inducing inputs, `d` features and `k` latent functions."""

from typing import TypeAlias

import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

Scalar: TypeAlias = Float[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Square: TypeAlias = Float[Array, "m m"]
Inputs: TypeAlias = Float[Array, "n d"]
InducingInputs: TypeAlias = Float[Array, "m d"]
CrossCovariance: TypeAlias = Float[Array, "m n"]
Values: TypeAlias = Float[Array, "..."]
RowValues: TypeAlias = Float[Array, " n"]
Mask: TypeAlias = Bool[Array, " n"]
LatentValues: TypeAlias = Float[Array, "n *k"]
"""A value for each row, with a last axis over the latent functions if there are several."""
KeyLike: TypeAlias = Shaped[Array | np.ndarray, "..."] | np.integer | int | None
"""A PRNG key, a seed, or None for seed 0."""
