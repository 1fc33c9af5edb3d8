"""Right functions of kernels, each with bugs that can be planted in it by name."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cuda.tile as ct
import torch
from torch.nn import functional

import tilekit

Int, Bug = ct.Constant[int], ct.Constant[str]
ZERO, NEG_INF, UNSET = ct.PaddingMode.ZERO, ct.PaddingMode.NEG_INF, ct.PaddingMode.UNDETERMINED
EPSILON = 1e-5


class Subject(NamedTuple):
    function: Callable
    """It takes the operands, and `bug`."""
    reference: Callable
    shapes: tuple[str, ...]
    bugs: tuple[str, ...]
    sizes: dict = {}  # noqa: RUF012
    gradients: bool = False


def blocks(extent, tile, bug):
    return max(extent // tile, 1) if bug == "grid" else ct.cdiv(extent, tile)


def steps(extent, tile, BUG):
    return max(extent // tile, 1) if BUG == "tail" else ct.cdiv(extent, tile)


def floats(array, index, shape, padding=ZERO):
    return ct.load(array, index, shape, padding_mode=padding).astype(ct.float32)


def too_narrow(tile, dtype):
    """Rounded to the next type below `dtype`, and widened again."""
    if dtype == ct.float32:
        rounded = tile.astype(ct.tfloat32).astype(ct.float32)
    else:
        rounded = tile.astype(ct.bfloat16 if dtype == ct.float16 else ct.float8_e5m2)
    return rounded.astype(ct.float32)


def as_if_contiguous(x):
    """The same memory, if it is long enough."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


@tilekit.tile_kernel
def norm_kernel(x, weight, out, CENTRED: ct.Constant[bool], BUG: Bug):
    row, n, TILE = ct.bid(0), x.shape[1], 128
    mean = ct.zeros((4, 1), ct.float32)
    if CENTRED:
        for i in range(steps(n, TILE, BUG)):
            own = floats(x, (row, i), (4, TILE), UNSET if BUG == "padding" else ZERO)
            mean += ct.sum(own, axis=1, keepdims=True)
        mean /= n
    squares = ct.zeros((4, TILE), ct.float32)
    for i in range(steps(n, TILE, BUG)):
        own = floats(x, (row, i), (4, TILE), UNSET if BUG == "padding" else ZERO) - mean
        if CENTRED and BUG != "unmasked variance":
            own = ct.where(i * TILE + ct.arange(TILE, dtype=ct.int32) < n, own, 0.0)
        squares += own * own
    count = ct.cdiv(n, TILE) * TILE if BUG == "padded count" else n
    variance = ct.sum(squares, axis=1, keepdims=True) / (max(n - 1, 1) if BUG == "n - 1" else count)
    if BUG == "epsilon outside":
        scale = 1 / (ct.sqrt(variance) + EPSILON)
    else:
        scale = ct.rsqrt(variance + (0.0 if BUG == "epsilon" else EPSILON))
    for i in range(ct.cdiv(n, TILE)):
        own = (floats(x, (row, i), (4, TILE)) - mean) * scale
        own = too_narrow(own, x.dtype) if BUG == "narrowing" else own
        ct.store(out, (row, i), (own * floats(weight, (i,), (TILE,))).astype(out.dtype))


def norm(x, weight, bug="", centred=False):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    x = as_if_contiguous(x) if bug == "contiguity" else x
    norm_kernel[blocks(len(x), 4, bug)](x, weight, out, centred, bug)
    return out


@tilekit.tile_kernel
def softmax_kernel(x, out, BUG: Bug):
    row, n, TILE = ct.bid(0), x.shape[1], 64
    padding = ZERO if BUG == "zero padding" else UNSET if BUG == "padding" else NEG_INF
    top = ct.full((1, 1), 0.0 if BUG in ("maximum", "maximum from zero") else -math.inf, ct.float32)
    total = ct.zeros((1, 1), ct.float32)
    for i in range(steps(n, TILE, BUG)):
        own = floats(x, (row, i), (1, TILE), padding)
        higher = top if BUG == "maximum" else max(top, ct.max(own, axis=1, keepdims=True))
        total = total if BUG == "rescaling" else total * ct.exp(top - higher)
        total += ct.sum(ct.exp(own - higher), axis=1, keepdims=True)
        top = higher
    for i in range(ct.cdiv(n, TILE)):
        own = ct.exp(floats(x, (row, i), (1, TILE), padding) - top) / total
        own = too_narrow(own, x.dtype) if BUG == "narrowing" else own
        ct.store(out, (row, i), own.astype(out.dtype))


def softmax(x, bug=""):
    out = torch.empty_like(x)
    softmax_kernel[min(len(x), 128) if bug == "grid" else len(x)](x, out, bug)
    return out


@tilekit.autotune([{"BM": 32, "BK": 32}, {"BM": 64, "BK": 16}, {"BM": 64, "BK": 64}])
@tilekit.tile_kernel
def matmul_kernel(a, b, out, BUG: Bug, BM: Int, BK: Int):
    m, n, padding = ct.bid(0), ct.bid(1), UNSET if BUG == "padding" else ZERO
    acc = floats(out, (m, n), (BM, BM)) if BUG == "accumulator" else ct.zeros((BM, BM), ct.float32)
    for k in range(steps(a.shape[1], max(BK, 32) if BUG == "one configuration" else BK, BUG)):
        left = ct.load(a, (m, k), (BM, BK), padding_mode=padding)
        acc = ct.mma(left, ct.load(b, (n, k), (BM, BK), padding_mode=padding).transpose(), acc)
        acc = too_narrow(acc, a.dtype) if BUG == "narrowing" else acc
    ct.store(out, (m, n), acc.astype(out.dtype))


def linear(a, b, bug=""):
    out = a.new_empty(len(a), len(b))
    rows, columns = out.shape[::-1] if bug == "swapped grid" else out.shape
    b = as_if_contiguous(b) if bug == "contiguity" else b
    matmul_kernel[lambda v: (blocks(rows, v["BM"], bug), ct.cdiv(columns, v["BM"]))](a, b, out, bug)
    return out


@tilekit.tile_kernel
def attention_kernel(q, k, v, out, scale, D: Int, BUG: Bug):
    i, TILE = ct.bid(0), 32
    queries = ct.load(q, (i, 0), (TILE, D), padding_mode=ZERO)
    top = ct.full((TILE, 1), 0.0 if BUG == "maximum" else -math.inf, ct.float32)
    total, acc = ct.zeros((TILE, 1), ct.float32), ct.zeros((TILE, D), ct.float32)
    for j in range(steps(k.shape[0], TILE, BUG)):
        keys = ct.load(k, (j, 0), (TILE, D), padding_mode=ZERO)
        scores = ct.mma(queries, keys.transpose(), ct.zeros((TILE, TILE), ct.float32)) * scale
        column = j * TILE + ct.arange(TILE, dtype=ct.int32)[None, :]
        end = k.shape[0] + (1 if BUG == "mask off by one" else TILE if BUG == "mask" else 0)
        scores = ct.where(column < end, scores, -math.inf)
        higher = top if BUG == "maximum" else max(top, ct.max(scores, axis=1, keepdims=True))
        weights, decay = ct.exp(scores - higher), ct.exp(top - higher)
        total = total * decay + ct.sum(weights, axis=1, keepdims=True)
        values = ct.load(v, (j, 0), (TILE, D), padding_mode=UNSET if BUG == "padding" else ZERO)
        acc = ct.mma(weights.astype(v.dtype), values, acc if BUG == "rescaling" else acc * decay)
        top = higher
    ct.store(out, (i, 0), (acc / total).astype(out.dtype))


def attention(q, k, v, bug=""):
    out, depth = torch.empty_like(q), 1 << (q.shape[1] - 1).bit_length()
    scale = (depth if bug == "padded scale" else q.shape[1]) ** -0.5
    attention_kernel[blocks(len(q), 32, bug)](q, k, v, out, scale, depth, bug)
    return out


@tilekit.tile_kernel
def column_sums_kernel(x, out, BUG: Bug):
    own = floats(x, (ct.bid(0), ct.bid(1)), (8, 64), UNSET if BUG == "padding" else ZERO)
    columns, sums = ct.bid(1) * 64 + ct.arange(64, dtype=ct.int32), ct.sum(own, axis=0)
    if BUG == "not atomic":
        ct.scatter(out, columns, ct.gather(out, columns) + sums)
    else:
        ct.atomic_add(out, columns, too_narrow(sums, x.dtype) if BUG == "narrowing" else sums)


def column_sums(x, bug=""):
    out = (torch.empty if bug == "accumulator" else torch.zeros)(x.shape[1], device=x.device)
    column_sums_kernel[blocks(len(x), 8, bug), ct.cdiv(x.shape[1], 64)](x, out, bug)
    return out.to(x.dtype)


@ct.kernel
def swiglu_kernel(gate, up, out):
    at, shape = (ct.bid(0), ct.bid(1)), (8, 64)
    g = ct.load(gate, at, shape)
    ct.store(out, at, g * (1 / (1 + ct.exp(-g))).astype(g.dtype) * ct.load(up, at, shape))


@ct.kernel
def swiglu_gradients_kernel(outer, gate, up, of_gate, of_up, BUG: Bug):
    at, shape = (ct.bid(0), ct.bid(1)), (8, 64)
    g, u, upstream = floats(gate, at, shape), floats(up, at, shape), floats(outer, at, shape)
    upstream = ct.ones(shape, ct.float32) if BUG == "no upstream" else upstream
    sigmoid = 1 / (1 + ct.exp(-g))
    slope = sigmoid * (1 + g * (sigmoid if BUG == "derivative" else 1 - sigmoid))
    slope = sigmoid if BUG == "missing term" else slope
    ct.store(of_gate, at, (upstream * u * slope).astype(of_gate.dtype))
    ct.store(of_up, at, (upstream * g * sigmoid).astype(of_up.dtype))


def launch(kernel, bug, x, *rest):
    grid = blocks(len(x), 8, bug), ct.cdiv(x.shape[1], 64)
    ct.launch(torch.cuda.current_stream(), grid, kernel, (x, *rest))


class Swiglu(torch.autograd.Function):
    """In plain cuTile, as if there were no tilekit."""

    @staticmethod
    def forward(ctx, gate, up, bug):
        assert gate.is_cuda
        ctx.save_for_backward(gate, up)
        ctx.bug, out = bug, torch.empty_like(gate)
        launch(swiglu_kernel, "", gate.detach(), up.detach(), out)
        return out

    @staticmethod
    def backward(ctx, outer):
        gate, up = (tensor.detach() for tensor in ctx.saved_tensors)
        found = [torch.empty(gate.shape, dtype=gate.dtype, device="cuda") for _ in range(2)]
        launch(swiglu_gradients_kernel, ctx.bug, outer, gate, up, *found, ctx.bug)
        return *(found[::-1] if ctx.bug == "swapped" else found), None


NORM_BUGS = "padding", "tail", "grid", "epsilon", "epsilon outside", "padded count", "contiguity"
SUBJECTS = {
    "RMS norm": Subject(
        norm,
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, EPSILON),
        ("m n", "n"),
        (*NORM_BUGS, "narrowing"),
    ),
    "layer norm": Subject(
        lambda x, weight, bug="": norm(x, weight, bug, centred=True),
        lambda x, weight: functional.layer_norm(x, weight.shape, weight, eps=EPSILON),
        ("m n", "n"),
        (*NORM_BUGS, "narrowing", "unmasked variance", "n - 1"),
    ),
    "online softmax": Subject(
        softmax,
        lambda x: x.softmax(1),
        ("m n",),
        (
            "padding",
            "zero padding",
            "tail",
            "grid",
            "maximum",
            "maximum from zero",
            "rescaling",
            "narrowing",
        ),
    ),
    "matmul": Subject(
        linear,
        lambda a, b: a @ b.T,
        ("m k", "n k"),
        (
            "padding",
            "tail",
            "grid",
            "swapped grid",
            "accumulator",
            "one configuration",
            "contiguity",
            "narrowing",
        ),
    ),
    "attention": Subject(
        attention,
        lambda *qkv: functional.scaled_dot_product_attention(*(own[None] for own in qkv))[0],
        ("m d", "n d", "n d"),
        (
            "padding",
            "tail",
            "grid",
            "mask",
            "mask off by one",
            "maximum",
            "rescaling",
            "padded scale",
        ),
        {"d": [16, 24, 64]},
    ),
    "atomic sums": Subject(
        column_sums,
        lambda x: x.sum(0),
        ("m n",),
        ("padding", "grid", "accumulator", "not atomic", "narrowing"),
    ),
    "autograd Function": Subject(
        lambda gate, up, bug="": Swiglu.apply(gate, up, bug),
        lambda gate, up: functional.silu(gate) * up,
        ("m n", "m n"),
        ("derivative", "missing term", "no upstream", "swapped", "grid"),
        gradients=True,
    ),
}
