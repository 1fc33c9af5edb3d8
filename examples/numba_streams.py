"""A bf16 matmul with numba-cuda's arrays and streams, and no other GPU library."""

import sys

import numpy as np
from ml_dtypes import bfloat16

import tilekit
from matmul import launch_for


def main():
    if not (gpu := tilekit.gpu_status()):
        sys.exit(gpu.reason)
    from numba import cuda

    copies, compute = cuda.stream(), cuda.stream()
    context = tilekit.CutileContext(cuda.get_current_device(), compute)
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 60, 60)).astype(bfloat16)
    on_gpu = [tilekit.to_device(array, copies) for array in (a, b, np.zeros_like(a))]

    kernel, grid, args = launch_for(*on_gpu)
    kernel[grid, context].warmup(*args)
    with tilekit.frozen(), context.read(*on_gpu[:2]), context.write(on_gpu[2]):
        kernel[grid, context](*args)

    # The guard has made the copy stream wait for the kernel.
    result = tilekit.to_host(on_gpu[2])
    np.testing.assert_array_equal(result.astype(float), a.astype(float) @ b.astype(float))
    print(f"{gpu.name}: matches NumPy")


if __name__ == "__main__":
    main()
