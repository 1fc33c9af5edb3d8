"""Turns the MoE kernel keys of version 1 files back into the calls that they served.

A key holds neither the number of tokens nor that of experts, and today's kernels depend on both in
other ways. So it stands for many calls: for each of a spread of expert counts, all the token counts
at which release 0.1 chose that key. The rules here are that release's, and never change.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

_MODULES = ("tilekit.moe.gemm_kernels", "tilekit.moe.routing_kernels")
_CONSTANTS = {
    "grouped_gemm": ("N", "K", "ROUTES_PER_ROW", "GATED", "BM", "BK", "SWAP"),
    "sum_routes": ("N", "TOP_K"),
    "route_one_chunk": ("ROWS", "SIZE"),
    "count_routes": ("BUCKETS",),
    "scan_counts": (),
    "place_routes": ("BUCKETS", "ROWS"),
}
_TIERS = ((0, 8, 16), (8, 20, 32), (20, 48, 64), (48, 104, 128), (104, 148, 160), (148, 999, 128))
"""Routes per expert, above and up to, and the rows of a block there."""
_CHUNK, _SMALL_CHUNK = 128, 32
_EXPERTS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1023)
Condition = Callable[[int, int], bool]
Key = SimpleNamespace
Row = dict[str, Any]


def is_library_kernel(name: str) -> bool:
    return name.partition(":")[0] in _MODULES


def read(stored: dict[str, Any]) -> Key:
    leaves = {leaf["name"]: leaf for leaf in stored["leaves"]}
    constants = {name: leaves[name]["constant"]["value"] for name in _CONSTANTS[stored["kernel"]]}
    if not all(isinstance(value, int) and value >= 0 for value in constants.values()):
        raise ValueError(f"{constants} are invalid")
    if constants.get("BM", constants.get("ROWS", 16)) not in [rows for *_, rows in _TIERS]:
        raise ValueError(f"{constants} have no valid block height")
    arrays = {name: leaf["array"] for name, leaf in leaves.items() if "array" in leaf}
    return Key(
        kernel=stored["kernel"],
        alignments={name: max(array["address_divisor"], 2) for name, array in arrays.items()},
        ids_dtype=arrays["ids"]["dtype"] if "ids" in leaves else None,
        has_one_choice=any(
            arrays[name]["strides"][0] == 1 for name in ("ids", "route_weights") if name in arrays
        ),
        **constants,
    )


def operations(keys: list[Key]) -> list[Row]:
    def of(kernel: str) -> list[Key]:
        return [key for key in keys if key.kernel == kernel]

    gemms = of("grouped_gemm")
    gated, down = [k for k in gemms if k.GATED], [k for k in gemms if not k.ROUTES_PER_ROW]
    rows = [row for key in of("route_one_chunk") + of("place_routes") for row in _route(key)]
    rows += [row for key in gemms if key not in gated + down for row in _matmul(key)]
    return rows + [
        row for three in product(gated, down, of("sum_routes")) for row in _layer(*three)
    ]


def _sizes(
    top_k: int, rows: int, counts: Iterable[int], *conditions: Condition
) -> Iterator[tuple[range, int]]:
    """(tokens, experts) with blocks of `rows`. As the routes grow, a condition changes once."""
    for (above, up_to, height), experts in product(_TIERS, counts):
        tokens = range(above * experts // top_k + 1, up_to * experts // top_k + 1)
        for condition in conditions:
            tokens = _where(lambda n: condition(n * top_k, experts), tokens)  # noqa: B023
        if tokens and height == rows:
            yield tokens, experts


def _where(holds: Callable[[int], bool], span: range) -> range:
    if span and holds(span[0]):
        return span[: bisect_left(span, True, key=lambda n: not holds(n))]
    return span[bisect_left(span, True, key=holds) :]


def _suits(gemm: Key, routes: int, experts: int) -> bool:
    """Hopper had deeper tiles for few blocks. Only its tiles were swapped."""
    if gemm.BM != 16 or gemm.K < 2048 or gemm.K % 8 or not gemm.SWAP:
        return True
    blocks = (routes + min(routes, experts + 1) * 15) // 16
    return (blocks * gemm.N * (1 + gemm.GATED) <= 64 * 132) == (gemm.BK == 256)


def _gemm_sizes(top_k: int, *gemms: Key) -> Iterator[tuple[range, int]]:
    return _sizes(top_k, gemms[0].BM, _EXPERTS, *(partial(_suits, gemm) for gemm in gemms))


def _row(name: str, top_k: int, tokens: range, experts: int, **arguments: Any) -> Row:
    arguments = {"top_k": top_k, "experts": experts, **arguments}
    return {"operation": name, "arguments": arguments, "tokens": [[tokens[0], tokens[-1]]]}


def _spec(key: Key, name: str, *shape: int | None) -> Row:
    return {"shape": shape, "dtype": "bfloat16", "alignment": key.alignments[name]}


def _route(key: Key) -> Iterator[Row]:
    def has_the_kernel(routes: int, experts: int) -> bool:
        return (routes > _CHUNK) == (key.kernel == "place_routes")

    def has_the_size(routes: int, experts: int) -> bool:
        if key.kernel == "place_routes":
            return max(16, 1 << experts.bit_length()) == key.BUCKETS
        return (routes <= _SMALL_CHUNK) == (key.SIZE == _SMALL_CHUNK)

    # With one choice, the ids' rows have a stride of 1, which is a key of its own.
    top_k = 1 if key.has_one_choice else 2
    counts = sorted({*_EXPERTS, *(count - 1 for count in _EXPERTS[1:-1])})
    for size in _sizes(top_k, key.ROWS, counts, has_the_kernel, has_the_size):
        yield _row("moe.route", top_k, *size, ids_dtype=key.ids_dtype)


def _matmul(key: Key) -> Iterator[Row]:
    weighted = "route_weights" in key.alignments
    by_token = key.ROUTES_PER_ROW > 1 or key.has_one_choice
    top_k = key.ROUTES_PER_ROW if by_token else 2
    for tokens, experts in _gemm_sizes(top_k, key):
        yield _row(
            "moe.matmul",
            top_k,
            tokens,
            experts,
            input=_spec(key, "x", None, key.K),
            expert_weights=_spec(key, "weights", experts, key.N, key.K),
            out=_spec(key, "out", None, key.N),
            by_token=by_token,
            weighted=weighted,
        )


def _layer(gated: Key, down: Key, total: Key) -> Iterator[Row]:
    joints = (gated.N, gated.BM, gated.ROUTES_PER_ROW, down.N, down.BM > 32)
    if joints != (down.K, down.BM, total.TOP_K, total.N, "positions" in total.alignments):
        return
    for tokens, experts in _gemm_sizes(total.TOP_K, gated, down):
        yield _row(
            "moe.layer",
            total.TOP_K,
            tokens,
            experts,
            input=_spec(gated, "x", None, gated.K),
            gate_up_weights=_spec(gated, "weights", experts, 2 * gated.N, gated.K),
            down_weights=_spec(down, "weights", experts, down.N, down.K),
            out=_spec(total, "out", None, down.N),
        )
