"""Paged decode attention with split K: two launches and a workspace, tuned as one function.

python paged_decode.py                 checks it on the CPU, and on the GPU if there is one
python paged_decode.py bundle FILE     warms batches of 1 to 64 and bundles them, with no GPU
python paged_decode.py serve FILE      tunes and serves from that bundle, with no compiler
"""

import math
import sys
from pathlib import Path

import cuda.tile as ct
import torch

import tilekit
from tilekit import Config, autotune, tile_kernel

Int = ct.Constant[int]
ZERO = ct.PaddingMode.ZERO
LANES = 16
"""A tile's queries. Those that share a head of keys are padded to the tensor cores' width."""


@tile_kernel(do_not_specialize=("pages", "lengths", "peaks"))
def attend(q, k, v, pages, lengths, out, peaks, scale, DEPTH: Int, PAGE: Int, BN: Int, SWAP: Int):
    """One split of one sequence, for one head of keys. `peaks` receives its log-sum-exp."""
    head, split, sequence = ct.bid(0), ct.bid(1), ct.bid(2)
    queries = ct.load(q, (sequence, head, 0, 0), (1, 1, LANES, DEPTH), padding_mode=ZERO)
    queries, length = queries.reshape((LANES, DEPTH)), ct.gather(lengths, sequence)
    share = ct.cdiv(ct.cdiv(length, BN), ct.num_blocks(1))
    first, whole = split * share, length // BN
    AXIS = 0 if SWAP else 1

    def step(tile, state, is_ragged):
        peak, total, acc = state
        index = ct.gather(pages, (sequence, tile // (PAGE // BN))), head, tile % (PAGE // BN), 0
        keys = ct.load(k, index, (1, 1, BN, DEPTH)).reshape((BN, DEPTH))
        values = ct.load(v, index, (1, 1, BN, DEPTH)).reshape((BN, DEPTH))
        if SWAP:
            scores = ct.mma(keys, queries.transpose(), ct.zeros((BN, LANES), ct.float32)) * scale
        else:
            scores = ct.mma(queries, keys.transpose(), ct.zeros((LANES, BN), ct.float32)) * scale
        if is_ragged:  # the rest of the last page may hold anything, even NaN
            exists = tile * BN + ct.arange(BN, dtype=ct.int32) < length
            scores = ct.where(exists[:, None] if SWAP else exists[None, :], scores, -math.inf)
            values = ct.where(exists[:, None], values, 0)
        new_peak = ct.maximum(peak, ct.max(scores, axis=AXIS, keepdims=True))
        weights, decay = ct.exp2(scores - new_peak), ct.exp2(peak - new_peak)
        total = total * decay + weights
        if SWAP:
            return new_peak, total, ct.mma(values.transpose(), weights.astype(v.dtype), acc * decay)
        return new_peak, total, ct.mma(weights.astype(v.dtype), values, acc * decay)

    state = (
        ct.full((1, LANES) if SWAP else (LANES, 1), -math.inf, ct.float32),
        ct.zeros((BN, LANES) if SWAP else (LANES, BN), ct.float32),
        ct.zeros((DEPTH, LANES) if SWAP else (LANES, DEPTH), ct.float32),
    )
    for tile in range(first, min(first + share, whole)):
        state = step(tile, state, False)
    if length % BN != 0 and first <= whole and whole < first + share:
        state = step(whole, state, True)
    peak, total, acc = state
    total = ct.sum(total, axis=AXIS, keepdims=True)
    result = (acc / ct.where(total == 0, 1, total)).astype(out.dtype)
    result = result.transpose() if SWAP else result
    ct.store(out, (sequence, head, split, 0, 0), result.reshape((1, 1, 1, LANES, DEPTH)))
    if peaks is not None:
        sums = (peak + ct.log2(total)).reshape((1, 1, 1, LANES))
        ct.store(peaks, (sequence, head, split, 0), sums)


@tile_kernel(do_not_specialize="peaks")
def combine(parts, peaks, out, DEPTH: Int, SPLITS: Int):
    query, head, sequence = ct.bid(0), ct.bid(1), ct.bid(2)
    ct.grid_dependency_control_wait()
    sums = ct.load(peaks, (sequence, head, 0, query), (1, 1, SPLITS, 1)).reshape((SPLITS, 1))
    rows = ct.load(parts, (sequence, head, 0, query, 0), (1, 1, SPLITS, 1, DEPTH))
    weights = ct.where(sums == -math.inf, 0, ct.exp2(sums - ct.max(sums)))
    total = ct.sum(rows.reshape((SPLITS, DEPTH)) * weights, axis=0) / max(ct.sum(weights), 1)
    ct.store(out, (sequence, head, query, 0), total.astype(out.dtype).reshape((1, 1, 1, DEPTH)))


def suits(args):
    """Tiles lie within a page and are as long as it allows, and no split is empty."""
    page, context = args["k"].shape[2], args["pages"].shape[1] * args["k"].shape[2]
    is_long = args["BN"] >= min(page, 64)
    return page % args["BN"] == 0 and is_long and args["SPLITS"] * args["BN"] <= context


CONFIGS = Config.product(
    SPLITS=[1, 2, 4, 8, 16, 32, 64], BN=[16, 32, 64, 128], occupancy=[1, 2, 4], SWAP=[0, 1]
)


@autotune(CONFIGS, filter=suits)
def decode(q, k, v, pages, lengths, *, SPLITS, BN, occupancy, SWAP):
    """`q` is [batch, heads, depth], and `k` and `v` are [pages, key heads, page size, depth].

    `pages` is int32 [batch, most pages], and sequence `b` has its first `lengths[b]` tokens.
    """
    (batch, heads, depth), (_, key_heads, page, _) = q.shape, k.shape
    assert heads <= LANES * key_heads, "At most 16 query heads may share a head of keys."
    q = q.unflatten(1, (key_heads, -1))
    out = torch.empty_like(q, memory_format=torch.contiguous_format)
    parts, peaks = out[:, :, None], None
    if SPLITS > 1:
        parts = q.new_empty((batch, key_heads, SPLITS, *q.shape[2:]), dtype=torch.float32)
        peaks = parts.new_empty(parts.shape[:-1])
    scale = math.log2(math.e) * depth**-0.5
    attend.replace_hints(occupancy=occupancy)[key_heads, SPLITS, batch](
        q, k, v, pages, lengths, parts, peaks, scale, depth, page, BN, SWAP
    )
    if SPLITS > 1:
        launch = combine[q.shape[2], key_heads, batch]
        launch.with_options(programmatic_dependent_launch=True)(parts, peaks, out, depth, SPLITS)
    return out.flatten(1, 2)


def expected(q, k, v, pages, lengths):
    rows = []
    for query, own, length in zip(q, pages, lengths.tolist(), strict=True):
        keys, values = (x[own.long()].transpose(0, 1).flatten(1, 2)[:, :length] for x in (k, v))
        scores = query.unflatten(0, (len(keys), -1)) @ keys.mT * q.shape[2] ** -0.5
        rows.append((scores.softmax(2) @ values).flatten(0, 1))
    return torch.stack(rows)


def problem(lengths, context, heads=32, key_heads=8, depth=128, page=128, device="cuda"):
    """The arguments of `decode` in bfloat16, with the pages in no order."""
    options = {"dtype": torch.bfloat16, "device": device}
    count = len(lengths) * (context // page)
    k, v = torch.randn(2, count, key_heads, page, depth, **options)
    pages = torch.randperm(count, device=device).int().reshape(len(lengths), -1)
    q = torch.randn(len(lengths), heads, depth, **options)
    return q, k, v, pages, torch.tensor(lengths, dtype=torch.int32, device=device)


SERVED_CONTEXT, SERVED_BATCHES = 1024, range(1, 65)


def bundle(path):
    with tilekit.backend("cuda", target="sm_90"), tilekit.warming() as report:
        for batch in SERVED_BATCHES:
            decode(*problem([0] * batch, SERVED_CONTEXT, device="meta"))
    tilekit.save_manifest(manifest := Path(path).with_suffix(".json"))
    tilekit.export_bundle(manifest, path, ["sm_90"])
    print(f"Bundled {len(report.results)} specializations.")


def serve(path):
    tilekit.load_bundle(path)
    for batch in (1, 7, 64):
        args = problem(torch.randint(1, SERVED_CONTEXT, (batch,)).tolist(), SERVED_CONTEXT)
        torch.testing.assert_close(decode(*args), expected(*args), atol=3e-2, rtol=3e-2)
        print(f"Batch {batch} is served by {decode.config(*args)}.")
    print(f"{tilekit.counters().compiles} compiles")


def check():
    from tilekit.testing import assert_matches

    device = "cuda" if tilekit.gpu_status() else "cpu"
    assert_matches(decode, expected, *problem([70, 3], 128, 4, 2, 32, 64, device))
    print(f"{device}: matches torch")


if __name__ == "__main__":
    {"bundle": bundle, "serve": serve}[sys.argv[1]](sys.argv[2]) if sys.argv[1:] else check()
