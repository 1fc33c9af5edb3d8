"""Random MoE problems on torch tensors, and their answers from float64 autograd."""

from dataclasses import dataclass, field

import pytest
import torch
from torch.nn import functional

from tilekit import ArraySpec
from tilekit.moe import (
    Activation,
    Fp8Weights,
    Int4Weights,
    MoeInputMode,
    MoeRouting,
    Mxfp4Weights,
    Nvfp4Weights,
    expert_layer,
    routed_grouped_matmul,
)
from tilekit.moe.formats import FORMATS
from tilekit.moe.plans import layer
from tilekit.moe.plans.call import LAYER, NAMES, Operands

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GPT_OSS = Activation(interleaved=True, limit=1.5, alpha=1.702, offset=1)
ACTIVATIONS = {
    "swiglu": Activation(),
    "geglu": Activation("gelu_tanh"),
    "clamped": Activation(limit=0.75),
    "gpt_oss": GPT_OSS,
    "relu2": Activation("relu2", gated=False),
    "clamped_after": Activation(limit=0.75, limit_after=True),
    "capped": Activation(gate_cap=1.5, up_cap=20),
}


def activate(x, activation):
    function = {
        "silu": lambda x: x * torch.sigmoid(activation.alpha * x),
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "relu2": lambda x: x.relu().square(),
    }[activation.function]
    if not activation.gated:
        return function(x)
    gate, up = (x[:, ::2], x[:, 1::2]) if activation.interleaved else x.chunk(2, 1)
    if cap := activation.gate_cap:
        return (
            cap
            * (gate / cap).tanh()
            * gate.sigmoid()
            * activation.up_cap
            * (up / activation.up_cap).tanh()
        )
    limit = activation.limit or torch.inf
    first = (
        function(gate).clamp(max=limit)
        if activation.limit_after
        else function(gate.clamp(max=limit))
    )
    return first * (up.clamp(-limit, limit) + activation.offset)


def project(rows, weights, bias, experts):
    """Each row by its own expert. With no rows, the gradients are still zeros."""
    result = rows.new_zeros(len(rows), weights.shape[1]) + 0 * (rows.sum() + weights.sum())
    for expert, matrix in zip(used := experts.unique(), weights[used], strict=True):
        result[experts == expert] = rows[experts == expert] @ matrix.T
    return result if bias is None else result + bias[experts]


def error(actual, exact):
    assert actual.shape == exact.shape
    difference = (actual.detach().cpu().double() - exact.detach().cpu().double()).norm()
    return float(difference / exact.detach().cpu().double().norm().clamp(min=1e-30))


@dataclass
class Problem:
    """A layer, or with a `mode` a matmul. `arrays` are named as the call names them."""

    ids: torch.Tensor
    experts: int
    hidden: int = 24
    inner: int = 40
    mode: MoeInputMode | None = None
    activation: Activation = ACTIVATIONS["swiglu"]
    biased: bool = False
    transposed: bool = False
    weighted: bool = True
    dtype: torch.dtype = torch.bfloat16
    route_dtype: torch.dtype = torch.float32
    arrays: dict[str, torch.Tensor] = field(init=False)

    def __post_init__(self):
        generator, (tokens, top_k) = torch.Generator().manual_seed(0), self.ids.shape

        def normal(*shape, dtype=self.dtype, deviation=1.0):
            return (torch.randn(shape, generator=generator) * deviation).to(self.ids.device, dtype)

        def projection(weights, bias, n, k):
            shape = (k, n) if self.transposed else (n, k)
            stack = normal(self.experts, *shape, deviation=k**-0.5)
            self.arrays[weights] = stack.mT if self.transposed else stack
            if self.biased:
                self.arrays[bias] = normal(self.experts, n)

        rows = tokens * top_k if self.mode is MoeInputMode.ROUTED_ROWS else tokens
        self.arrays = {"input": normal(rows, self.hidden)}
        if self.weighted or not self.mode:
            self.arrays["route_weights"] = normal(tokens, top_k, dtype=self.route_dtype)
        if self.mode:
            projection("expert_weights", "bias", self.inner, self.hidden)
            self.upstream = normal(tokens * top_k, self.inner)
        else:
            height = self.inner * (1 + self.activation.gated)
            projection("gate_up_weights", "gate_up_bias", height, self.hidden)
            projection("down_weights", "down_bias", self.hidden, self.inner)
            self.upstream = normal(tokens, self.hidden)

    @classmethod
    def random(cls, device, tokens=21, top_k=2, experts=4, **options):
        """Some routes are inactive, and expert 0 has none."""
        ids = torch.randint(experts, (tokens, top_k), generator=torch.Generator().manual_seed(1))
        return cls((ids + 1).to(device), experts, **options)

    def call(self, ids, arrays, **options):
        routing = MoeRouting(ids, self.experts, stream=options.get("stream"))
        if self.mode:
            return routed_grouped_matmul(routing=routing, input_mode=self.mode, **arrays, **options)
        return expert_layer(routing=routing, activation=self.activation, **arrays, **options)

    def request(self):
        """That of a layer with its routing."""
        operands = Operands(*map((self.arrays | getattr(self, "stacks", {})).get, NAMES[LAYER]))
        return layer.check_with_routing(self.ids, self.experts, operands, self.activation)

    def plan(self, machine):
        request = self.request()
        return request.operation.plan(request.tokens, machine)

    def leaves(self, wanted=None):
        wanted = self.arrays if wanted is None else wanted
        return {n: array.detach().requires_grad_(n in wanted) for n, array in self.arrays.items()}

    def solve(self, wanted=None, call=None, **options):
        """The result as `out`, and the gradients by name."""
        leaves = self.leaves(wanted)
        out = (call or self.call)(self.ids, leaves, **options)
        out.backward(self.upstream)
        return {"out": out} | {n: leaf.grad for n, leaf in leaves.items() if leaf.requires_grad}

    def exact(self):
        leaves = {n: a.detach().cpu().double().requires_grad_() for n, a in self.arrays.items()}
        (tokens, top_k), ids = self.ids.shape, self.ids.cpu().long().flatten()
        routes = ((ids >= 0) & (ids < self.experts)).nonzero()[:, 0]
        rows = leaves["input"][routes if self.mode is MoeInputMode.ROUTED_ROWS else routes // top_k]
        if self.mode:
            rows = project(rows, leaves["expert_weights"], leaves.get("bias"), ids[routes])
        else:
            rows = project(rows, leaves["gate_up_weights"], leaves.get("gate_up_bias"), ids[routes])
            if self.activation.limit:  # the rounded value decides whether a clamp has a gradient
                rows = rows + (rows.to(self.dtype).double() - rows).detach()
            rows = activate(rows, self.activation)
            rows = project(rows, leaves["down_weights"], leaves.get("down_bias"), ids[routes])
        if "route_weights" in leaves:
            rows = rows * leaves["route_weights"].reshape(-1, 1)[routes]
        out = rows.new_zeros(tokens * top_k, rows.shape[1]).index_add(0, routes, rows)
        out = out if self.mode else out.view(tokens, top_k, rows.shape[1]).sum(1)
        out.backward(self.upstream.cpu().double())
        return {"out": out} | {name: leaf.grad for name, leaf in leaves.items()}

    def check(self, solution):
        """At most five roundings to the dtype lie behind any of them."""
        exact, rounding = self.exact(), torch.finfo(self.dtype).eps / 2
        errors = {name: error(value, exact[name]) for name, value in solution.items()}
        assert all(value <= 2.5 * rounding for value in errors.values()), errors
        return solution


@dataclass
class Fp8Problem(Problem):
    """`arrays` hold the dequantised weights, and calls take `stacks` in their place."""

    per: str = "block"

    def __post_init__(self):
        super().__post_init__()
        self.stacks = {}
        for name in [name for name, array in self.arrays.items() if array.dim() == 3]:
            experts, n, k = (weights := self.arrays[name]).shape
            # Each block and each row gets a size of its own.
            rows, columns = (torch.arange(size, device=weights.device) for size in (n, k))
            weights = weights / (1 + rows[:, None] % 2 + rows[:, None] // 128 + columns // 128)
            stack = Fp8Weights.quantize(weights.contiguous(), self.per)
            values = stack.values.mT.contiguous().mT if self.transposed else stack.values
            self.stacks[name] = Fp8Weights(values, stack.scales) if self.transposed else stack
            scales = stack.scales
            if self.per == "block":
                scales = scales[:, rows // 128][:, :, columns // 128]
            scales = scales if self.per == "block" else scales.reshape(experts, -1, 1)
            self.arrays[name] = (values.float() * scales).to(self.dtype).contiguous()

    def call(self, ids, arrays, **options):
        return super().call(ids, arrays | self.stacks, **options)

    def leaves(self, wanted=None):
        return super().leaves(self.arrays.keys() - self.stacks.keys() if wanted is None else wanted)

    def check(self, solution):
        """At most three factors of a term were rounded to FP8, each by under 2^-5 on average."""
        exact = self.exact()
        errors = {name: error(value, exact[name]) for name, value in solution.items()}
        assert all(value <= 2 * 2**-5 for value in errors.values()), errors
        return solution


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


FOUR_BIT = {
    "mxfp4": Mxfp4Weights.quantize,
    "nvfp4": Nvfp4Weights.quantize,
    "int4": Int4Weights.quantize,
    "int4 by 64": lambda weights: Int4Weights.quantize(weights, 64),
    "int4 by 128": lambda weights: Int4Weights.quantize(weights, 128),
    "int4 by rows": lambda weights: Int4Weights.quantize(weights, None),
    "int4, float32 scales": lambda weights: Int4Weights(
        (own := Int4Weights.quantize(weights)).packed, own.scales.float() * 1.003
    ),
    "nvfp4 in halves": lambda weights: Nvfp4Weights(
        (own := Nvfp4Weights.quantize(weights)).values,
        own.scales,
        own.global_scales[:, None] * own.global_scales.new_tensor([0.75, 1.25]),
    ),
}


def dequantised(weights):
    """The float64 weights that a 4-bit stack of tensors stands for, worked out with torch."""
    values, scales, *others = (array.cpu() for array in vars(weights).values())
    packed = values.flatten(2).contiguous().view(torch.uint8).long()
    codes = torch.stack([packed & 15, packed >> 4], 3).flatten(2)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    exact = codes - 8.0 if isinstance(weights, Int4Weights) else torch.cat([sizes, -sizes])[codes]
    if isinstance(weights, Mxfp4Weights):
        scales = scales.view(torch.float8_e8m0fnu)
    exact = (exact.unflatten(2, (scales.shape[2], -1)) * scales.double()[..., None]).flatten(2)
    for own in (own.reshape(len(own), -1, 1, 1) for own in others):
        exact = (exact.unflatten(1, (own.shape[1], -1)) * own).flatten(1, 2)
    return exact


@dataclass
class FourBitProblem(Fp8Problem):
    """It is held to the accuracy of the layer on the dequantised weights."""

    hidden: int = 128
    inner: int = 128
    format: str = "mxfp4"
    check = Problem.check

    def __post_init__(self):
        Problem.__post_init__(self)
        self.stacks = {}
        for name in [name for name, array in self.arrays.items() if array.dim() == 3]:
            _, n, k = (weights := self.arrays[name]).shape
            rows, columns = (torch.arange(size, device=weights.device) for size in (n, k))
            weights = weights * 2 / (1 + rows[:, None] % 3 + columns // 16 % 5)
            self.stacks[name] = FOUR_BIT[self.format](weights)
            self.arrays[name] = dequantised(self.stacks[name]).to(weights)


def four_bit_specs(format, shape, group=32):
    """A stack with no storage."""
    specs = FORMATS[format].stored_as(shape, "bfloat16", group)
    return FORMATS[format].public_class(*(spec.array() for spec in specs))


def four_bit_operation(format, experts, top_k, hidden, inner):
    """That of a layer with no storage, which holds for every token count."""
    gate_up = four_bit_specs(format, (experts, 2 * inner, hidden))
    down = four_bit_specs(format, (experts, hidden, inner))
    x, scales = ArraySpec((1, hidden), "bfloat16"), ArraySpec((1, top_k), "float32")
    ids, operands = ArraySpec((1, top_k), "int32"), Operands(x, gate_up, None, scales, down)
    return layer.check_with_routing(ids, experts, operands, Activation()).operation
