"""Turns the MoE kernel keys of version 1 files back into the calls that they served.

A key holds neither the number of tokens nor that of experts, so each call gets a pair for which
release 0.1 chose that key. The rules here are that release's, and never change.
"""

from collections.abc import Callable, Iterator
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


def _sizes(top_k: int, rows: int, fits: Callable[[int, int], bool]) -> Iterator[tuple[int, int]]:
    """The first (tokens, experts) with blocks of `rows` whose routes and experts fit, if any."""
    for (above, up_to, height), experts in product(_TIERS, range(1, 1024)):
        first, last = above * experts // top_k + 1, up_to * experts // top_k
        for tokens in (first, min(last, _CHUNK // top_k), last) if height == rows else ():
            if first <= tokens <= last and fits(tokens * top_k, experts):
                yield tokens, experts
                return


def _suits(gemm: Key, routes: int, experts: int) -> set[bool]:
    """Hopper had deeper tiles for few blocks. Whether these are few, if the key allows that."""
    if gemm.BM != 16 or gemm.K < 2048 or gemm.K % 8:
        return {False, True}
    blocks = (routes + min(routes, experts + 1) * 15) // 16
    few = blocks * gemm.N * (1 + gemm.GATED) <= 64 * 132
    # Only Hopper's tiles were swapped. A key for another GPU stands for both kinds of call.
    return {few} if not gemm.SWAP else {False, True} if few == (gemm.BK == 256) else set()


def _gemm_sizes(top_k: int, *gemms: Key) -> set[tuple[int, int]]:
    def sizes(kinds: tuple[bool, ...]) -> Iterator[tuple[int, int]]:
        pairs = list(zip(gemms, kinds, strict=True))
        return _sizes(top_k, gemms[0].BM, lambda *s: all(k in _suits(g, *s) for g, k in pairs))

    return {size for kinds in product((False, True), repeat=len(gemms)) for size in sizes(kinds)}


def _row(name: str, top_k: int, tokens: int, experts: int, **arguments: Any) -> Row:
    arguments = {"top_k": top_k, "experts": experts, **arguments}
    return {"operation": name, "arguments": arguments, "tokens": [[tokens, tokens]]}


def _spec(key: Key, name: str, *shape: int | None) -> Row:
    return {"shape": shape, "dtype": "bfloat16", "alignment": key.alignments[name]}


def _route(key: Key) -> Iterator[Row]:
    def fits(routes: int, experts: int) -> bool:
        if key.kernel == "place_routes":
            return routes > _CHUNK and max(16, 1 << experts.bit_length()) == key.BUCKETS
        return routes <= _CHUNK and (routes <= _SMALL_CHUNK) == (key.SIZE == _SMALL_CHUNK)

    # With one choice, the ids' rows have a stride of 1, which is a key of its own.
    top_k = 1 if key.has_one_choice else 2
    for size in _sizes(top_k, key.ROWS, fits):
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
