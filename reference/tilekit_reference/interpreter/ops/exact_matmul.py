"""Matrix products with the order and the roundings of a GPU's instruction."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...ir import Op, Value
from ...ir.elements import BF16, F16, F32, F64, TF32, Array, Element
from .. import exact
from ..floats import narrow, widen
from ..group import Group
from ..hopper import Choice, FmaChain, Instruction, TensorCore
from .matmul import integer_factors
from .table import PURE, Execute, expand

Product = Callable[[Array, Array, Array], Array]
"""Takes stacks of [K, M], [K, N] and [M, N] matrices, as widened values."""

_PIECE = 8192
"""Results at a time, so that their terms stay in the cache."""
_NO_EXPONENT = -8000
"""Of a zero. Twice this fits an int16."""
_LEAST_ALIGNMENT = -133


def build(op: Op, choice: Choice) -> Execute:
    """The result takes the running group first, and notes on its trail what it cannot vouch for."""
    instruction = choice.instruction
    follow = _integers if op.name == "mmai" else _floats
    multiply = follow(op, instruction) if instruction else PURE[op.name](op)
    is_fusion_unknown = isinstance(instruction, FmaChain) and not instruction.surely_fused

    def mma(group: Group, x: Array, y: Array, *rest: Array) -> Array:
        unmodelled = group.launch.trail.unmodelled
        if choice.doubt:
            unmodelled[op] = choice.doubt
        elif is_fusion_unknown and op not in unmodelled and _has_inexact_product(op, x, y):
            unmodelled[op] = "in a tile this small the compiler may or may not round each product"
        return multiply(x, y, *rest)

    return mma


def _widened(tile: Array, value: Value) -> Array:
    return expand(widen(tile, value.type.element), value.type.shape)


def _has_inexact_product(op: Op, x: Array, y: Array) -> bool:
    if op.operands[0].type.element not in (BF16, TF32, F32, F64):
        return False
    x, y = _widened(x, op.operands[0]), _widened(y, op.operands[1])
    for k in range(x.shape[-1]):
        a, b = x[..., k, None], y[..., k, None, :]
        if (products := a * b).dtype == np.float32:
            is_inexact = products != a.astype(np.float64) * b
        else:  # the remainder of a tiny product would itself underflow
            is_inexact = exact.compute("fma", F64, "even", a, b, -products) != 0
            is_inexact |= (np.abs(products) < exact.TINY_PRODUCT) & (a != 0) & (b != 0)
        if (is_inexact & np.isfinite(a) & np.isfinite(b)).any():
            return True
    return False


def _floats(op: Op, instruction: Instruction) -> Execute:
    result = op.type.element
    if isinstance(instruction, FmaChain):
        product = partial(_fma_chain, instruction)
    else:
        product = partial(_tensor_core, instruction, result)
    return lambda *tiles: narrow(_in_pieces(product, *map(_widened, tiles, op.operands)), result)


def _integers(op: Op, instruction: Instruction) -> Execute:
    def mma(x: Array, y: Array, acc: Array) -> Array:
        x, y = integer_factors(op, x, y)
        if isinstance(instruction, FmaChain):
            return (x @ y + acc).astype(np.int64).astype(np.int32)
        for start in range(0, x.shape[-1], instruction.run):
            run = slice(start, start + instruction.run)
            acc = np.clip(x[..., run] @ y[..., run, :] + acc, -(2**31), 2**31 - 1)
        return acc.astype(np.int32)

    return mma


def _in_pieces(product: Product, x: Array, y: Array, acc: Array) -> Array:
    lanes = max(len(x), len(y), len(acc))
    shape, (rows, columns) = (lanes, *acc.shape[1:]), acc.shape[-2:]
    x, y, acc = (
        np.broadcast_to(tile, (lanes, *tile.shape[1:])).reshape(-1, *tile.shape[-2:])
        for tile in (x.mT, y, acc)
    )
    result = np.empty(acc.shape, acc.dtype)
    count, height = max(1, _PIECE // (rows * columns)), max(1, _PIECE // columns)
    for first in range(0, len(result), count):
        own = slice(first, first + count)
        for top in range(0, rows, height):
            band = slice(top, top + height)
            result[own, band] = product(x[own, :, band], y[own], acc[own, band])
    return result.reshape(shape)


def _fma_chain(chain: FmaChain, x: Array, y: Array, acc: Array) -> Array:
    element, depth = F64 if acc.dtype == np.float64 else F32, x.shape[1]
    starts_from_acc = chain.accumulator_first or depth == 1
    total = acc if starts_from_acc else np.zeros(acc.shape, acc.dtype)
    for k in range(depth):
        total = exact.compute("fma", element, "even", x[:, k, :, None], y[:, k, None, :], total)
    return total if starts_from_acc else total + acc


def _tensor_core(core: TensorCore, result: Element, x: Array, y: Array, acc: Array) -> Array:
    x, y = x.astype(np.float64, order="C"), y.astype(np.float64, order="C")
    if core.promotes is None:
        return _accumulate(core, result, x, y, acc.astype(np.float64))
    for start in range(0, x.shape[1], core.promotes):
        span = slice(start, start + core.promotes)
        part = _accumulate(core, result, x[:, span], y[:, span], np.zeros(acc.shape))
        acc = acc + part.astype(np.float32)
    return acc


def _accumulate(core: TensorCore, result: Element, x: Array, y: Array, acc: Array) -> Array:
    """In float64, which holds each product and each run's sum exactly."""
    x_exponents, y_exponents = _exponents(x, core.factors), _exponents(y, core.factors)
    for start in range(0, x.shape[1], core.run):
        run = slice(start, start + core.run)
        largest = (x_exponents[:, run, :, None] + y_exponents[:, run, None, :]).max(1)
        largest = np.maximum(largest, _exponents(acc, result)).clip(_LEAST_ALIGNMENT)
        scale = np.ldexp(1.0, core.kept - largest)
        terms = x[:, run, :, None] * y[:, run, None, :]
        terms *= scale[:, None]
        total = (np.trunc(terms, out=terms).sum(1) + np.trunc(acc * scale)) / scale
        acc = _rounded(total, result, core.kept) + 0.0  # a zero is never negative
    return acc


def _exponents(values: Array, element: Element) -> Array:
    """A subnormal has that of the least normal number."""
    assert element.format
    exponents = np.maximum(np.frexp(values)[1] - 1, 1 - element.format.bias).astype(np.int16)
    exponents[values == 0] = _NO_EXPONENT
    return exponents


def _rounded(total: Array, result: Element, kept: int) -> Array:
    """float16 rounds to nearest. float32 truncates, and yet overflows to infinity."""
    if result is F16:
        return total.astype(np.float16).astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(total)[1] - 1, -126) - min(kept, 23))
    return (np.trunc(total / step) * step).astype(np.float32).astype(np.float64)
