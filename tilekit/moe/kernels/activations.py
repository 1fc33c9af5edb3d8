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
    return ct.truediv(factor, damping, rounding_mode=ct.RoundingMode.APPROX)


def _relu(x: ct.Tile) -> ct.Tile:
    return ct.where(x < 0, 0.0, x)


def function(x: ct.Tile, activation: Activation) -> ct.Tile:
    is_relu2 = activation.function == "relu2"
    return _relu(x) * _relu(x) if is_relu2 else _times_sigmoid(x, x, activation)


def slope(x: ct.Tile, activation: Activation) -> ct.Tile:
    if activation.function == "relu2":
        result = 2 * _relu(x)
    else:
        sigmoid = _times_sigmoid(ct.ones(x.shape, ct.float32), x, activation)
        rate = activation.alpha if activation.function == "silu" else 3 * _CUBIC * x * x + _LINEAR
        result = sigmoid + sigmoid * (1 - sigmoid) * x * rate
    return result


def _factors(gate: ct.Tile, up: ct.Tile, activation: Activation) -> tuple[ct.Tile, ct.Tile]:
    if activation.limit is not None:
        limit = activation.limit
        gate = ct.where(gate > limit, limit, gate)
        up = ct.where(up > limit, limit, ct.where(up < -limit, -limit, up))
    return gate, up + activation.offset if activation.offset != 0 else up


def activate(halves: tuple[ct.Tile, ...], activation: Activation) -> ct.Tile:
    """`halves` is the gate and, if there is one, the up."""
    if activation.gated:
        gate, up = _factors(halves[0], halves[1], activation)
        result = function(gate, activation) * up
    else:
        result = function(halves[0], activation)
    return result


def gradients(
    halves: tuple[ct.Tile, ...], upstream: ct.Tile, activation: Activation
) -> tuple[ct.Tile, ...]:
    """The gradient of each half. A value exactly at the limit has one, as in torch."""
    if activation.gated:
        gate, up = _factors(halves[0], halves[1], activation)
        of_gate = upstream * up * slope(gate, activation)
        of_up = upstream * function(gate, activation)
        if activation.limit is not None:
            of_gate = ct.where(halves[0] > activation.limit, 0.0, of_gate)
            of_up = ct.where(ct.abs(halves[1]) > activation.limit, 0.0, of_up)
        result: tuple[ct.Tile, ...] = (of_gate, of_up)
    else:
        result = (upstream * slope(halves[0], activation),)
    return result
