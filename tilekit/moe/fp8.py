"""Fp8Weights: a stack of weights in 8-bit floats, with its scales."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import driver
from ..arrays import HOST, NOWHERE, View
from ..arrays.torch_state import needs_op
from ..backends.cuda import streams
from ..backends.cuda.transfer import to_host
from ..errors import ArgumentError
from ..support import caller
from . import checks, execution, requests
from .configs import FP8, GROUP, scales_shape

_BITS_OF_448, _SAMPLED = 0x7E, 1 << 24


@dataclass(frozen=True, eq=False)
class Fp8Weights:
    """Stands wherever a stack of weights does. A weight is its value times its scale.

    `values` is float8_e4m3fn `[experts, n, k]`. `scales` is `[experts, ceil(n / 128), ceil(k /
    128)]` for blocks of 128 x 128, `[experts, n]` for rows, or `[experts]`. Halves that were
    quantised apart have `[experts, 2, ceil(n / 256), ceil(k / 128)]`.
    """

    values: Any
    scales: Any

    def __post_init__(self) -> None:
        if not needs_op(self.values):  # a compiled call checks them when it runs
            values = checks.stack("values", self.values, (FP8,))
            _check_halves(values, checks.scales("scales", self.scales, values))

    @classmethod
    def quantize(cls, weights: Any, per: str = "block", *, stream: Any = None) -> "Fp8Weights":
        """Rounds bf16 or fp16 weights where they live, with a scale per "block", "channel" or
        "expert". The results are of their kind."""
        if needs_op(weights):
            from . import torch_tracing

            return cls(*torch_tracing.quantize(weights, per, stream))
        arrays = execution.run(requests.quantizing(weights, per), stream)
        vars(result := object.__new__(cls)).update(values=arrays["values"], scales=arrays["scales"])
        return result  # whose layout needs no check


def _check_halves(values: View, scales: View) -> None:
    """Gates and ups that were quantised apart and joined can have the shape of a whole's scales.

    Only the values then tell the two apart: a quantiser brings each block's largest to 448.
    """
    (experts, n, k), half = values.shape, values.shape[1] // 2
    is_ambiguous = n % 2 == 0 and half % GROUP > GROUP // 2
    if not is_ambiguous or scales.shape != scales_shape(values.shape, "block") or not values.span:
        return
    if values.device == NOWHERE:
        return
    as_halves = as_whole = False
    if values.device == HOST or not driver.is_capturing(streams.home(values)):
        sample = replace(
            values, shape=(min(experts, 1 + _SAMPLED // (n * k)), n, k), owner=(values.owner,)
        )
        magnitudes = to_host(sample).view(np.uint8) & 0x7F
        as_whole = _is_scaled_in_blocks(magnitudes)
        as_halves = all(map(_is_scaled_in_blocks, np.split(magnitudes, 2, axis=1)))
    cure = (
        "If its two halves, such as gates and ups, were quantised apart, pass"
        f" scales.reshape({experts}, 2, -1, {scales.shape[2]}). If not, pass scales[:, None]."
    )
    if as_halves and not as_whole:
        raise ArgumentError(f"Argument `values` was not quantised whole, as `scales` says. {cure}")
    if as_halves == as_whole:
        caller.warn(f"`values` has {n} rows, and is taken to have been quantised whole. {cure}")


def _is_scaled_in_blocks(magnitudes: np.ndarray) -> bool:
    for axis in (2, 1):
        magnitudes = np.maximum.reduceat(magnitudes, range(0, magnitudes.shape[axis], GROUP), axis)
    return bool(np.isin(magnitudes, (0, _BITS_OF_448)).all())


def unpacked(weights: Any) -> tuple[Any, Any]:
    """Any stack's values, and its scales or None."""
    return (weights.values, weights.scales) if isinstance(weights, Fp8Weights) else (weights, None)


def operands(
    input: Any,
    weights: Any,
    bias: Any,
    route_weights: Any,
    down_weights: Any = None,
    down_bias: Any = None,
) -> requests.Operands:
    (weights, scales), (down_weights, down_scales) = unpacked(weights), unpacked(down_weights)
    return requests.Operands(
        input, weights, bias, route_weights, down_weights, down_bias, scales, down_scales
    )
