"""FP8 scales in the shapes and dtypes in which checkpoints store them."""

import warnings

import pytest
import torch
from moe_problems import DEVICES, Fp8Problem, assert_same_bits

from tilekit import TilekitError
from tilekit.moe import Activation, Fp8Weights, MoeInputMode, MoeRouting, routed_grouped_matmul

on_both = pytest.mark.parametrize("device", DEVICES)


@on_both
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("per", "dtype", "axes"),
    [
        ("block", torch.bfloat16, 0),
        ("block", torch.float8_e8m0fnu, 0),
        ("channel", torch.float16, 1),
        ("expert", torch.uint8, 2),
    ],
)
@pytest.mark.exhaustive
def test_a_stored_scale_gives_the_bits_of_its_float32(device, tokens, per, dtype, axes):
    def with_scales(convert):
        problem.stacks = {
            n: Fp8Weights(w.values, convert(powers[n])) for n, w in problem.stacks.items()
        }
        return problem.solve()

    def stored(power):
        scales = (power + 127 if dtype == torch.uint8 else power.exp2()).cpu().to(dtype)
        return scales.to(device).view(*power.shape, *[1] * axes)

    problem = Fp8Problem.random(device, tokens, hidden=256, inner=128, per=per)
    powers = {name: stack.scales.log2().round() for name, stack in problem.stacks.items()}
    assert_same_bits(with_scales(stored), with_scales(lambda power: 2.0 ** power.cpu().to(device)))


@on_both
def test_the_ends_of_e8m0(device):
    values, x = torch.ones(3, 16, 16).to(device, torch.float8_e4m3fn), torch.ones(3, 16).bfloat16()
    weights = Fp8Weights(values, torch.tensor([0, 130, 255], dtype=torch.uint8, device=device))
    routing = MoeRouting(torch.arange(3, device=device)[:, None], 3)
    rows = routed_grouped_matmul(x.to(device), weights, routing, MoeInputMode.TOKEN_ROWS)[:, 0]
    assert rows[:2].tolist() == [2.0**-123, 128] and rows[2].isnan()


def joined(problem):
    """The first stack's values and scales, with its halves quantised apart."""
    name = next(iter(problem.stacks))
    gates, ups = problem.arrays[name].chunk(2, 1)
    ups /= 8
    halves = [Fp8Weights.quantize(half.contiguous()) for half in (gates, ups)]
    values = torch.cat([half.values.view(torch.uint8) for half in halves], 1)
    return name, values.view(torch.float8_e4m3fn), torch.cat([half.scales for half in halves], 1)


@on_both
@pytest.mark.parametrize(
    ("tokens", "inner", "options"),
    [
        (1, 224, {}),
        (30, 96, {}),
        (30, 160, {"activation": Activation(interleaved=True)}),
        (230, 208, {}),
        (30, 440, {"mode": MoeInputMode.TOKEN_ROWS}),
    ],
)
def test_halves_that_were_quantised_apart(device, tokens, inner, options):
    problem = Fp8Problem.random(device, tokens, hidden=256, inner=inner, **options)
    name, values, scales = joined(problem)
    problem.stacks[name] = Fp8Weights(values, scales.unflatten(1, (2, -1)))
    problem.check(problem.solve())


@on_both
def test_scales_that_can_mean_two_things_are_never_taken_wrongly_in_silence(device):
    problem = Fp8Problem.random(device, experts=8, hidden=512, inner=224)
    _, values, scales = joined(problem)
    with pytest.raises(TilekitError, match=r"scales.reshape\(8, 2, -1, 4\)"):
        Fp8Weights(values, scales)
    with pytest.warns(RuntimeWarning, match="taken to have been quantised whole"):
        Fp8Weights((values.float() / 2).to(values.dtype), scales)
    whole = Fp8Weights.quantize(problem.arrays["gate_up_weights"])
    with warnings.catch_warnings(action="error"):
        Fp8Weights(whole.values, whole.scales), Fp8Weights(values, scales[:, None])
