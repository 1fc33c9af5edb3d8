"""The tiles of sm_90, which were tuned on an H200."""

from functools import partial

from ..common.configs import Tiles
from .problem import Table

_SMALL = partial(Tiles, warps=4, swap=True, group=32, chained=True)
"""For blocks that mostly wait for their weights."""
_LOOPING = partial(_SMALL, persistent=True, chained=False)
_LARGE = partial(Tiles, occupancy=1, warps=8, persistent=True, group=16)
_FP8_64 = partial(_SMALL, 128, 128, 2, swap=False, latency=6, group=16)
_FP8_128 = partial(_LARGE, 128, 128, latency=10, group=8, serial=True)
_UNPACKING_128 = partial(_LARGE, 128, 128, swap=True, persistent=False, latency=4)
"""At any other latency, tileiras would not pipeline NVFP4."""
_GATHERED_128 = partial(_UNPACKING_128, occupancy=2, warps=4, shrinks=True)
_SHRINKING_64 = _SMALL(128, 128, 2, unroll=2, bounded=True, shrinks=True)
_STREAMING = partial(_SMALL, 128, 128, unroll=2, shrinks=True, streams_scales=True)
_MERGED = partial(_LOOPING, 128, 128, unroll=2, streams_scales=True, merged=True)
_NARROW = dict.fromkeys((16, 32), _SMALL(64, 128, 4, latency=6))
_WIDE = dict.fromkeys((16, 32), _STREAMING(3))
_GATHERED_64 = _SMALL(128, 64, 2, swap=False, group=16)
_DEEP_16, _SCATTERING_128 = (
    _SMALL(64, 256, 1, latency=10, group=1),
    _LARGE(256, 64, persistent=False),
)

GEMM: Table = {
    # With a scale per channel or per expert, tileiras would not pipeline the other tiles of 64.
    "fp8 input, not scaled along k": {64: _FP8_64()},
    "fp8 input, gated, scaled along k": {
        64: _FP8_64(serial=True),
        128: _LARGE(128, 128, latency=10, serial=True),
    },
    "fp8 input, gathered": dict.fromkeys((16, 32), _SMALL(64, 128, 4, latency=6)),
    "fp8 input, in pieces": {64: _FP8_64(serial=True, bounded=True)},
    "fp8 input, after halves, tiny k": {16: _LOOPING(128, 128, 4, latency=6)},
    "fp8 input, after halves, long k": {16: _LOOPING(64, 128, 4, latency=10)},
    "fp8 input, after halves": {16: _SMALL(128, 128, 4, latency=6)},
    "fp8 input, short k": {16: _SMALL(64, 128, 4, persistent=True)},
    "fp8 input, very short k": {128: _FP8_128(active_only=True)},  # with more steps it would spill
    "fp8 input": {
        16: _SMALL(64, 128, 4, latency=10, bounded=True),
        32: _LOOPING(128, 128, 3, latency=6),
        64: _LARGE(128, 128, occupancy=2, warps=4, latency=6, serial=True),
        128: _FP8_128(),
    },
    # Preloaded scales take shared memory, and where a block lacks that, tileiras drops `occupancy`.
    "4-bit weights, few blocks": {16: _SMALL(64, 256, 2, unroll=2)},
    "4-bit weights, gathered, one wave, not short k": {16: _SMALL(64, 256, 3, unroll=2)},
    "4-bit weights, gathered, long k": _WIDE,
    "4-bit weights, unaligned scales, not short k": _WIDE,
    "4-bit weights, gathered, few scales": {64: _SHRINKING_64},
    "4-bit weights, gathered, not short k": {
        128: _GATHERED_128(latency=None, by_quarters=True, streams_scales=True),
    },
    "4-bit weights, gathered": {
        **dict.fromkeys((16, 32), _SMALL(128, 128, 3, unroll=2, shrinks=True)),
        64: _STREAMING(2),
        128: _GATHERED_128(latency=10),
    },
    # With more steps than are unrolled, these would spill.
    "4-bit weights, tiny k": {
        **dict.fromkeys((16, 32), _MERGED(3, chained=True, shrinks=True)),
        64: _MERGED(2),
        128: _MERGED(2, group=16),
    },
    "4-bit weights, after halves, short k, not very short k": _WIDE,
    # tileiras pipelines these three only with plain scales.
    "4-bit weights, plain scales, after halves, short k, one wave": _NARROW,
    "4-bit weights, plain scales, in pieces": {
        **_NARROW,
        64: _SMALL(128, 128, 2, latency=10, streams_scales=True),
    },
    "4-bit weights, plain scales, short k": {
        128: _MERGED(1, warps=8, latency=10, group=16, separate=True)
    },
    "4-bit weights, in pieces": {64: _SHRINKING_64},
    "4-bit weights, short k": {
        **dict.fromkeys((16, 32), _MERGED(3)),
        128: _UNPACKING_128(persistent=True, separate=True),
    },
    # tileiras pipelines these heights only for the other formats.
    "nvfp4 in groups of 16": {
        **dict.fromkeys((16, 32), _LOOPING(64, 128, 4, unroll=2)),
        64: _LOOPING(128, 128, 2, unroll=2),
    },
    "4-bit weights, not gathered, not short k, not many scales": {160: _UNPACKING_128()},
    "4-bit weights, few scales": {
        128: _UNPACKING_128(bounded=True, shrinks=True, preloaded_kib=32)
    },
    "4-bit weights": {
        **dict.fromkeys((16, 32), _LOOPING(64, 128, 4, latency=6)),
        64: _LOOPING(64, 128, 3, latency=6),
        128: _UNPACKING_128(),
    },
    "dense, transposed, interleaved": {160: _LARGE(128, 128, swap=True, persistent=False)},
    # Under 128 columns, the reads of the gates and of the ups are each too short.
    "dense, transposed, gated, not interleaved": {
        16: _SMALL(128, 128, 2),
        32: _SMALL(128, 128, 2),
        64: _GATHERED_64,
    },
    # The usual tile has no registers left for a scatter's addresses.
    "dense, gathered, scattered": {128: _SCATTERING_128},
    "dense, gathered, keeps preactivations, not gated": {128: _SCATTERING_128},
    # With one short block to a multiprocessor, only a deep pipeline keeps memory busy. With a few
    # taller ones, narrow tiles shorten the last wave, which skewed routing leaves nearly empty.
    "dense, few blocks, gathered": {16: _DEEP_16, 64: _SMALL(64, 64, 3, swap=False, group=16)},
    "dense, few blocks": {16: _DEEP_16, 64: _SMALL(64, 128, 3)},
    "dense, contiguous, short k": {128: _LARGE(256, 64, group=8, active_only=True)},
    "dense, contiguous": {128: _LARGE(256, 64, latency=6, group=8, active_only=True)},
    "dense, gathered": {
        16: _SMALL(64, 128, 3),
        32: _SMALL(64, 128, 3),
        64: _GATHERED_64,
        128: _LARGE(256, 64, latency=6),
        160: _LARGE(256, 64, swap=True),
    },
    "dense, after halves": {16: _SMALL(128, 64, 4)},
    "dense": {
        16: _LOOPING(64, 128, 3),
        32: _SMALL(128, 64, 4),
        64: _SMALL(128, 64, 2),
        128: _LARGE(256, 64, group=8),
        160: _LARGE(128, 64, occupancy=2, warps=4, swap=True),
    },
}
WEIGHT_GRADIENT = Tiles(256, 32, 1, 8, persistent=True, latency=6)
LONG_WEIGHT_GRADIENT = Tiles(128, 32, 2, 4)
"""For few tiles with long sums, which must be narrow and start as multiprocessors come free."""
RUN_OCCUPANCIES = 4, 5
"""Of a decoding step's kernels for narrow weights, and for large experts of those. 6 may spill."""
