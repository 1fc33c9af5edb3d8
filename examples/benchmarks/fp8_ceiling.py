"""How fast tileiras makes a dense FP8 GEMM, with no routing, beside cuBLAS. In TFLOP/s.

With scales for each 128 columns, each step's sums must leave the tensor cores to be scaled.
    python fp8_ceiling.py
"""

import cuda.tile as ct
import torch
from triton.testing import do_bench

from tilekit import Config, autotune, tile_kernel

Int = ct.Constant[int]
SIZE, STEP, TOGETHER = 8192, 128, 8


@tile_kernel(occupancy=1, num_worker_warps=8)
def gemm(a, b, a_scales, b_scales, out, BN: Int, LATENCY: Int):
    columns = out.shape[1] // BN
    for tile in range(ct.bid(0), out.shape[0] // STEP * columns, ct.num_blocks(0)):
        m = tile // (TOGETHER * columns) * TOGETHER + tile % TOGETHER
        n, acc = tile // TOGETHER % columns, ct.zeros((STEP, BN), ct.float32)
        products = scales = acc
        for k in range(a.shape[1] // STEP):
            left = ct.load(a, (m, k), (STEP, STEP), latency=LATENCY)
            right = ct.load(b, (n, k), (BN, STEP), latency=LATENCY).transpose()
            if a_scales is None:
                acc = ct.mma(left, right, acc, use_fast_acc=True)
            else:
                # Added a step late, the products are not waited for until then.
                acc += products * scales
                products = ct.mma(left, right, ct.zeros(acc.shape, ct.float32), use_fast_acc=True)
                by_row = ct.load(a_scales, (k, m), (1, STEP), latency=LATENCY).reshape((STEP, 1))
                by_block = ct.gather(b_scales, (n * BN // STEP, k), check_bounds=False)
                scales = ct.broadcast_to(by_row * by_block, acc.shape)
        if a_scales is not None:
            acc += products * scales
        ct.store(out, (m, n), acc.astype(out.dtype))


def teraflops(run):
    run()
    return 2 * SIZE**3 / do_bench(run, warmup=5, rep=30, return_mode="median") / 1e9


def main():
    a, b = torch.randn(2, SIZE, SIZE, device="cuda").to(torch.float8_e4m3fn)
    out, one = a.new_empty(a.shape, dtype=torch.bfloat16), torch.ones((), device="cuda")
    by_rows, by_blocks = one.new_ones(SIZE // STEP, SIZE), one.new_ones(SIZE // STEP, SIZE // STEP)
    blocks = torch.cuda.get_device_properties(0).multi_processor_count
    for name, scales, theirs, widths in (
        ("One scale", (None, None), (one, one, None, None, out.dtype, True), [128, 256]),
        (
            "Block scales",
            (by_rows, by_blocks),
            (by_rows.T, by_blocks.T, None, None, out.dtype),
            [128],
        ),
    ):
        tuned = autotune(Config.product(BN=widths, LATENCY=[4, 6, 10]), rtol=0.05)(gemm)
        ours = teraflops(lambda: tuned[blocks](a, b, *scales, out))  # noqa: B023
        due = torch._scaled_mm(a, b.T, *theirs)
        assert (out - due).float().norm() < 0.02 * due.float().norm()
        cublas = teraflops(lambda: torch._scaled_mm(a, b.T, *theirs))  # noqa: B023
        print(f"{name}: tileiras {ours:.0f}, cuBLAS {cublas:.0f}")


if __name__ == "__main__":
    main()
