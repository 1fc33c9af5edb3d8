"""`tilekit tune-moe`: tunes the expert layer for one model on this GPU."""

import argparse
import os
from pathlib import Path
from typing import Any

from ..arrays import ArraySpec
from ..backends.cuda.status import gpu_status
from ..compiler import cache
from ..errors import ArgumentError, GpuError
from ..moe import Activation, Fp8Weights, MoeRouting
from ..moe.common import checks
from ..moe.formats import FORMATS, int4, mxfp4, nvfp4
from ..moe.formats.four_bit_rounding import pack_results
from ..moe.formats.fp8_quantizer import GRANULARITIES, scales_shape
from ..moe.formats.fp8_rounding import FP8
from ..moe.plans import passes, tuning
from ..moe.plans.call import LAYER, Call, Operands
from ..moe.routing import routes_of
from ..moe.tiles import stored
from ..ops.plan import Machine
from ..testing.checked_run import check_output
from ..tuning import choices

_SIZES = {
    "experts": "the experts of a layer, on one GPU",
    "top-k": "the experts of a token",
    "hidden": "the length of a token's row",
    "inner": "the length of the activation's rows, on one GPU",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    for name, meaning in _SIZES.items():
        parser.add_argument(f"--{name}", type=int, required=True, metavar="N", help=meaning)
    parser.add_argument("--max-tokens", type=int, default=8192, metavar="N", help="default: 8192")
    parser.add_argument("--dtype", choices=checks.HALF_FLOATS, default="bfloat16")
    format = parser.add_mutually_exclusive_group()
    format.add_argument("--fp8", choices=GRANULARITIES, help="FP8 weights, with a scale for each")
    format.add_argument("--mxfp4", action="store_true", help="MXFP4 weights")
    format.add_argument("--nvfp4", action="store_true", help="NVFP4 weights")
    format.add_argument(
        "--int4", choices=[*map(str, int4.GROUPS), "row"], help="int4, in groups of"
    )
    parser.add_argument("--ungated", action="store_true", help="there is no up projection")
    parser.add_argument("--interleaved", action="store_true", help="gates and ups alternate")
    parser.add_argument("--transposed", action="store_true", help="weights are passed as .mT")
    parser.add_argument("-o", "--output", type=Path, help="add the choices to this file too")


def run(options: argparse.Namespace) -> int:
    operation = _layer(options)
    if not operation.plan(options.max_tokens, Machine.of(None)).gemms:
        raise ArgumentError(
            f"--max-tokens is {options.max_tokens}. At these sizes so few tokens take the decoding"
            " kernels, which have no tiles to tune. Pass more tokens, or use the layer untuned."
        )
    if options.output:
        check_output("--output", options.output, choices.FORMAT)
    if not (gpu := gpu_status()):
        raise GpuError(f"Tuning needs the GPU that the layer will run on. {gpu.reason}")
    directory = cache.enable(options.dir) if options.dir else cache.enable_default()
    if not (options.output or os.access(directory, os.W_OK)):
        raise ArgumentError(f"--dir {directory} is not writable. Choose another, or pass --output.")
    for outcome in tuning.tune(operation, options.max_tokens):
        shipped = (
            f"{outcome.shipped_seconds * 1e6:.1f} us" if outcome.shipped_seconds else "dropped"
        )
        print(f"{outcome.key}, at {outcome.tokens} tokens")
        print(
            f"  {outcome.seconds * 1e6:.1f} us (shipped: {shipped}) with {outcome.tiles}",
            flush=True,
        )
        if options.output:
            choices.add_to_file(options.output, choices.rows([stored.NAME]))
    print(f"The layer uses these tiles after tilekit.jit_cache.enable({str(directory)!r})")
    if options.output:
        print(f"or tilekit.load_choices({str(options.output)!r})")
    return 0


def _layer(options: argparse.Namespace) -> Any:
    experts = checks.count("--experts", options.experts, checks.MOST_EXPERTS)
    top_k, hidden, inner, tokens = (
        checks.count(f"--{name}", getattr(options, name.replace("-", "_")), checks.I32_MAX)
        for name in ("top-k", "hidden", "inner", "max-tokens")
    )
    activation = Activation(gated=not options.ungated, interleaved=options.interleaved)

    groups = {"mxfp4": mxfp4.GROUP, "nvfp4": nvfp4.GROUP}
    groups["int4"] = int(options.int4) if options.int4 not in (None, "row") else 0

    def stack(n: int, k: int) -> Any:
        for name in (name for name in groups if getattr(options, name)):
            if options.transposed:
                raise ArgumentError(f"--transposed does not go with --{name}. Leave it out.")
            specs = pack_results(ArraySpec((experts, n, k), options.dtype), name, groups[name])
            return FORMATS[name].public_class(*(spec.array() for spec in specs))
        strides = (n * k, 1, n) if options.transposed else None
        values = ArraySpec((experts, n, k), FP8 if options.fp8 else options.dtype, strides=strides)
        if not options.fp8:
            return values
        return Fp8Weights(values, ArraySpec(scales_shape(values.shape, options.fp8), "float32"))

    x, scales = ArraySpec((tokens, hidden), options.dtype), ArraySpec((tokens, top_k), "float32")
    gate_up, down = stack(inner * (1 + activation.gated), hidden), stack(hidden, inner)
    routes = routes_of(MoeRouting(ArraySpec((tokens, top_k), "int32"), experts))
    operands = Operands(x, gate_up, None, scales, down)
    return passes.check_forward(Call(LAYER, operands, routes, True, activation)).operation
