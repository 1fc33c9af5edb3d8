"""The activations and their derivatives, on float32 tiles. Each keeps a NaN, as torch does."""

import math

import cuda.tile as ct

from ..activation import Activation

_LOG2_E = math.log2(math.e)
# (1 + tanh(z)) / 2 is sigmoid(2 z), so GELU is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _times_sigmoid(factor: ct.Tile, x: ct.Tile, activation: Activation) -> ct.Tile:
    if activation.function == "silu":
        exponent = x * (activation.alpha * -_LOG2_E)
    else:
        exponent = x * (x * x * (_CUBIC * -_LOG2_E) + _LINEAR * -_LOG2_E)
    damping = 1 + ct.exp2(exponent, flush_to_zero=True)
    # The damping is never subnormal, and a division that allows for that takes more instructions.
    return factor * ct.truediv(
        1.0, damping, rounding_mode=ct.RoundingMode.APPROX, flush_to_zero=True
    )


def _relu(x: ct.Tile) -> ct.Tile:
    return ct.where(x < 0, 0.0, x)


def _tanh(z: ct.Tile) -> ct.Tile:
    """Near zero the exponential would cancel, and the series is as exact."""
    damping = 1 + ct.exp2(z * (2 * _LOG2_E), flush_to_zero=True)
    far = 1 - ct.truediv(2.0, damping, rounding_mode=ct.RoundingMode.APPROX)
    return ct.where(ct.abs(z) < 1 / 16, z - z * z * z * (1 / 3), far)


def _capped(x: ct.Tile, cap: float | None) -> ct.Tile:
    return x if cap is None else _tanh(x * (1 / cap)) * cap


def _slope_of_cap(x: ct.Tile, cap: float | None) -> ct.Tile | float:
    return 1.0 if cap is None else 1 - _tanh(x * (1 / cap)) * _tanh(x * (1 / cap))


def function(x: ct.Tile, activation: Activation) -> ct.Tile:
    if activation.function == "relu2":
        result = _relu(x) * _relu(x)
    else:
        result = _times_sigmoid(_capped(x, activation.gate_cap), x, activation)
    return result


def slope(x: ct.Tile, activation: Activation) -> ct.Tile:
    if activation.function == "relu2":
        result = 2 * _relu(x)
    else:
        sigmoid, cap = (
            _times_sigmoid(ct.ones(x.shape, ct.float32), x, activation),
            activation.gate_cap,
        )
        rate = activation.alpha if activation.function == "silu" else 3 * _CUBIC * x * x + _LINEAR
        first = sigmoid if cap is None else sigmoid * _slope_of_cap(x, cap)
        result = first + sigmoid * (1 - sigmoid) * _capped(x, cap) * rate
    return result


def _at_most(x: ct.Tile, limit: float | None) -> ct.Tile:
    return x if limit is None else ct.where(x > limit, limit, x)


def _factors(gate: ct.Tile, up: ct.Tile, activation: Activation) -> tuple[ct.Tile, ct.Tile]:
    limit = activation.limit
    if activation.limit_after:
        first = _at_most(function(gate, activation), limit)
    else:
        first = function(_at_most(gate, limit), activation)
    if limit is not None:
        up = ct.where(up > limit, limit, ct.where(up < -limit, -limit, up))
    up = _capped(up, activation.up_cap)
    return first, up + activation.offset if activation.offset != 0 else up


def activate(halves: tuple[ct.Tile, ...], activation: Activation) -> ct.Tile:
    """`halves` is the gate and, if there is one, the up."""
    if activation.gated:
        first, second = _factors(halves[0], halves[1], activation)
        result = first * second
    else:
        result = function(halves[0], activation)
    return result


def gradients(
    halves: tuple[ct.Tile, ...], upstream: ct.Tile, activation: Activation
) -> tuple[ct.Tile, ...]:
    """The gradient of each half. A value exactly at the limit has one, as in torch."""
    gate, limit = halves[0], activation.limit
    if activation.gated:
        first, second = _factors(gate, halves[1], activation)
        of_gate, of_up = upstream * second * slope(gate, activation), upstream * first
        if activation.up_cap is not None:
            of_up *= _slope_of_cap(halves[1], activation.up_cap)
        if limit is not None:
            limited = function(gate, activation) if activation.limit_after else gate
            of_gate = ct.where(limited > limit, 0.0, of_gate)
            of_up = ct.where(ct.abs(halves[1]) > limit, 0.0, of_up)
        result: tuple[ct.Tile, ...] = (of_gate, of_up)
    else:
        result = (upstream * slope(gate, activation),)
    return result
