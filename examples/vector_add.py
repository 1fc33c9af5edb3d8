"""The quickstart: one kernel, on NumPy arrays here and on the GPU if there is one."""

import cuda.tile as ct
import numpy as np

import tilekit
from tilekit import tile_kernel


@tile_kernel
def add(a, b, out, TILE: ct.Constant[int] = 1024):
    i = ct.bid(0)
    ct.store(out, (i,), ct.load(a, (i,), (TILE,)) + ct.load(b, (i,), (TILE,)))


def main():
    a, b = np.random.default_rng(0).standard_normal((2, 4096), np.float32)
    out = np.empty_like(a)
    add[4](a, b, out)
    np.testing.assert_array_equal(out, a + b)
    print("reference backend: matches NumPy")

    key = add[4].key(a, b, out)
    print(key)
    print("With one element fewer in `a`, the key changes:")
    print(key.diff(add[4].key(a[:-1], b, out)))

    if gpu := tilekit.gpu_status():
        out[:] = 0
        with tilekit.backend("cuda"):
            add[4](a, b, out)
        np.testing.assert_array_equal(out, a + b)
        print(f"{gpu.name}: matches NumPy")
    else:
        print(f"GPU skipped. {gpu.reason}")


if __name__ == "__main__":
    main()
