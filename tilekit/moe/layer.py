"""A whole expert layer. Its activations stay in slot order between the two GEMMs."""

from typing import Any

from ..arrays.torch_tensors import is_traced
from ..errors import ArgumentError
from . import checks, tiles
from .gemm_kernels import SORTED, sum_routes
from .matmul import launch_gemm
from .routing import MoeRouting, require
from .work import Work

_SUM_TOKENS, _SUM_WIDTH, _GRID_SIDE = 4, 256, 65535


def expert_layer(
    input: Any,
    gate_up_weights: Any,
    down_weights: Any,
    routing: MoeRouting,
    route_weights: Any,
    *,
    out: Any = None,
    stream: Any = None,
    allow_large_weights: bool = False,
) -> Any:
    """For each token, the weighted sum over its experts of `down(silu(gate(x)) * up(x))`.

    `input` is bf16 `[tokens, hidden]`. `gate_up_weights` is bf16 `[experts, 2 * inner, hidden]`,
    gate rows first, and `down_weights` is bf16 `[experts, out_features, inner]`. `route_weights`
    is float32 `[tokens, top_k]`. The result is bf16 `[tokens, out_features]`.
    """
    if is_traced(input):
        from . import traced

        result = traced.layer(
            input,
            gate_up_weights,
            down_weights,
            route_weights,
            *traced.fields(routing),
            allow_large_weights,
        )
        return result if out is None else out.copy_(result)
    arguments = input, gate_up_weights, down_weights, routing, route_weights, out, stream
    return plan_layer(*arguments, allow_large_weights, warming=False)[1]


def plan_layer(
    input: Any,
    gate_up_weights: Any,
    down_weights: Any,
    routing: MoeRouting,
    route_weights: Any,
    out: Any,
    stream: Any,
    allow_large_weights: bool,
    warming: bool,
) -> tuple[Work, Any]:
    experts, tokens, top_k = require(routing).num_experts, routing.tokens, routing.top_k
    gate_up = checks.weights("gate_up_weights", gate_up_weights, experts, allow_large_weights)
    down = checks.weights("down_weights", down_weights, experts, allow_large_weights)
    (_, width, inner), hidden = down.shape, gate_up.shape[2]
    if gate_up.shape[1] != 2 * inner:
        raise ArgumentError(
            f"Argument `gate_up_weights` has shape {gate_up.shape} and `down_weights` has"
            f" {down.shape}. Pass [experts, 2 * inner, hidden] and [experts, out_features, inner]."
        )
    reason = "the routing's tokens, by in_features of `gate_up_weights`"
    views = [checks.rows("input", input, (tokens, hidden), reason), gate_up, down]
    views.append(checks.route_weights(route_weights, tokens, top_k))
    views += checks.output(out, (tokens, width), views)
    checks.fits_i32("The element count of the routed rows", tokens * top_k * max(inner, width))
    work = Work([*views, routing._view()], stream, warming)

    if out is None:
        out = work.empty((tokens, width), "bfloat16")
    if tokens:
        halves = gate_up.library.reshape(gate_up, (experts, 2, inner, hidden))
        # Scattering small blocks saves writing their padding. Large ones store faster whole.
        slots, stays_sorted = routing._slots.shape[0], routing._rows > tiles.SMALL_ROWS
        activated = work.empty((slots, inner), "bfloat16")
        rows = work.empty((slots if stays_sorted else tokens * top_k, width), "bfloat16")
        launch_gemm(
            work,
            routing,
            input,
            halves,
            activated,
            None,
            inner,
            hidden,
            top_k,
            sorted_out=True,
            gated=True,
        )
        launch_gemm(
            work,
            routing,
            activated,
            down_weights,
            rows,
            None,
            width,
            inner,
            SORTED,
            sorted_out=stays_sorted,
        )
        groups = -(-tokens // _SUM_TOKENS)
        grid = -(-width // _SUM_WIDTH), min(groups, _GRID_SIDE), -(-groups // _GRID_SIDE)
        positions = routing._positions if stays_sorted else None
        work.launch(
            sum_routes,
            grid,
            rows,
            positions,
            route_weights,
            out,
            width,
            top_k,
            _SUM_TOKENS,
            _SUM_WIDTH,
        )
    return work, out
