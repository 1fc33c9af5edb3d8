"""Warming 32 specializations, and a second process's time to its first launch, beside cuTile."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TILES = [(m, n, k) for m in (16, 32, 64, 128) for n in (16, 32, 64, 128) for k in (32, 64)]


def child(library, count, cache):
    """Prints the seconds from before importing the library to the end of the last launch."""
    import cupy
    import numpy

    a, b, out = cupy.asarray(numpy.ones((3, 256, 256), numpy.float16))
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    import cuda.tile as ct

    def matmul(a, b, out, BM: ct.Constant[int], BN: ct.Constant[int], BK: ct.Constant[int]):
        acc = ct.zeros((BM, BN), ct.float32)
        for k in range(ct.cdiv(a.shape[1], BK)):
            acc = ct.mma(ct.load(a, (0, k), (BM, BK)), ct.load(b, (k, 0), (BK, BN)), acc)
        ct.store(out, (0, 0), acc.astype(out.dtype))

    calls = [(a, b, out, *tile) for tile in TILES[:count]]
    if library == "tilekit":
        import tilekit

        if cache != "off":
            tilekit.jit_cache.enable(cache)
        kernel = tilekit.tile_kernel(matmul)
        if count > 1:
            tilekit.warmup_many([(kernel[1], args) for args in calls]).check()
        for args in calls:
            kernel[1](*args)
        assert "EXPECT_HIT" not in os.environ or tilekit.counters().compiles == 0
    else:
        kernel = ct.kernel(matmul)
        for args in calls:
            ct.launch(cupy.cuda.get_current_stream(), (1,), kernel, args)
    cupy.cuda.runtime.deviceSynchronize()
    print(time.perf_counter() - start)


def seconds(library, count, cache, **environment):
    environment = os.environ | environment | {"CUDA_TILE_CACHE_DIR": cache}
    command = [sys.executable, __file__, library, str(count), cache]
    return float(
        subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def main():
    libraries = ("tilekit", "cutile")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages have their bytecode
    with tempfile.TemporaryDirectory() as directory:
        caches = {library: str(Path(directory, library)) for library in libraries}
        for library in libraries:
            seconds(library, 1, caches[library])
        rounds = [
            [seconds(name, 1, caches[name], EXPECT_HIT="1") for name in libraries] for _ in range(7)
        ]
    ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
    print(f"import to first launch, cache filled: tilekit {ours:.0f} ms, cuTile {theirs:.0f} ms")
    ours, theirs = (seconds(library, len(TILES), "off") for library in libraries)
    print(
        f"32 specializations on {os.cpu_count()} cores: tilekit {ours:.2f} s,"
        f" ct.launch {theirs:.2f} s, {theirs / ours:.1f} times faster"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        child(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    else:
        main()
