"""A kernel that is tested with tilekit, called by JAX under `jit`. It needs a GPU."""

import cuda.tile as ct
import jax
import numpy as np
from cuda.tile.jax import OutputPlaceholder, cutile_call

from vector_add import add

TILE = 1024


@jax.jit
def doubled_sum(a, b):
    out = OutputPlaceholder(a.shape, a.dtype)
    return 2 * cutile_call((ct.cdiv(len(a), TILE),), add.cutile, (a, b, out, TILE))


if __name__ == "__main__":
    a, b, expected = np.random.default_rng(0).standard_normal((3, 4096), np.float32)
    add[ct.cdiv(len(a), TILE)](a, b, expected, TILE)
    np.testing.assert_array_equal(doubled_sum(a, b), 2 * expected)
    print("JAX matches the reference backend")
