"""Tunes each GEMM of a layer with `autotune`, on made-up weights and a skewed routing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from ..arrays import HOST, ArraySpec
from ..core import modes
from ..tuning.autotuner import autotune
from ..tuning.configs import Config
from . import execution, requests, steps, tuned
from . import tiles as shapes
from .configs import GROUP, TALL_BLOCKS, Tiles
from .kernels.gemm import grouped_gemm
from .plan import Gemm, Machine, MoeOperation, Plan, plan

_SKEW = 0.5
"""The Zipf exponent of the experts' popularity."""
_PATTERN = (1 << 20) + 1
_MOST_SUMS_PER_THREAD = 160
_RESIDENCIES = (1, 8), (1, 4), (2, 4), (4, 4)
"""Occupancy and warps."""


class Outcome(NamedTuple):
    key: str
    tokens: int
    tiles: Tiles
    seconds: float
    shipped_seconds: float | None
    """None if the shipped tiles were dropped."""


def tune(operation: MoeOperation, max_tokens: int) -> Iterator[Outcome]:
    """Each GEMM that some token count needs is tuned at the middle one of those counts."""
    with modes.backend("cuda"):
        machine = Machine.at(backends.resolve(HOST))._replace(tuned=frozenset())
    counts = {min(max_tokens, round(2 ** (i / 4))) for i in range(4 * max_tokens.bit_length() + 1)}
    uses: dict[str, list[tuple[int, Gemm]]] = {}
    for tokens in sorted(counts):
        for gemm in plan(operation, tokens, machine).gemms:
            uses.setdefault(gemm.key, []).append((tokens, gemm))
    for found in uses.values():
        tokens, gemm = found[len(found) // 2]
        with modes.backend("cuda"):
            outcome = _search(operation, tokens, plan(operation, tokens, machine), gemm)
        yield outcome


def candidates(gemm: Gemm) -> list[Tiles]:
    """The shipped tiles come first. The others take from them what they do not vary."""
    config, shipped = gemm.config, gemm.tiles
    depths = (GROUP,) if gemm.is_fp8 else (32, 64) if config.scaling else (64, 128)
    swaps = (False, True) if config.rows <= 64 else (config.share == TALL_BLOCKS,)
    found = [shipped]
    for columns, depth, (occupancy, warps), swap, persistent in product(
        (64, 128, 256), depths, _RESIDENCIES, swaps, (False, True)
    ):
        # FP8 has a second accumulator, and a multiprocessor's blocks share its registers.
        sums = columns * config.rows * (1 + gemm.is_fp8) // (32 * warps)
        if 8 <= sums <= _MOST_SUMS_PER_THREAD * 2 // max(occupancy, 2):
            own = Tiles(columns, depth, occupancy, warps, swap, persistent)
            own = replace(
                own,
                group=shipped.group,
                serial=shipped.serial,
                chained=config.rows <= 64 and not persistent,
            )
            found.append(shapes.fitted(own, config))
    return list(dict.fromkeys(found))


def _search(operation: MoeOperation, tokens: int, work: Plan, gemm: Gemm) -> Outcome:
    tables = _tables(operation, tokens)
    arrays = [
        tables[name] if name in tables else name and _filled(work.arrays[name])
        for name in gemm.arrays
    ]
    blocks = min(gemm.blocks, len(tables["owners"]) - 1)

    def grid(values: dict[str, Any]) -> int:
        count = steps.count_tiles(gemm.config, values["tiles"], blocks)
        return steps.spread(work, grouped_gemm, values["tiles"], count)[2]

    configs = [
        Config(tiles=own, occupancy=own.occupancy, num_worker_warps=own.warps)
        for own in candidates(gemm)
    ]
    report = autotune(configs)(grouped_gemm)[grid].tune(*arrays, gemm.config)
    seconds = {trial.config["tiles"]: trial.seconds for trial in report.trials}
    best = report.best["tiles"]
    tuned.keep(gemm.key, best, report.gpu, work.machine.architecture)
    return Outcome(gemm.key, tokens, best, seconds[best], seconds[gemm.tiles])


def _tables(operation: MoeOperation, tokens: int) -> dict[str, Any]:
    rng, experts = np.random.default_rng(0), operation.experts
    scores = rng.gumbel(size=(tokens, experts)) - _SKEW * np.log(rng.permutation(experts) + 1)
    ids = np.argsort(-scores)[:, np.arange(operation.top_k) % experts].astype(np.int32, order="C")
    tables = execution.run(requests.route(ids, experts), None)
    # Some tiles fill the unused blocks and some skip them, which would count as disagreeing.
    used = tables["owners"][-1:]
    return tables | {"owners": np.concatenate([tables["owners"][: used[0]], used])}


def _filled(spec: ArraySpec) -> np.ndarray:
    """Zeros would take less power, and so run faster than real values."""
    pattern = np.random.default_rng(0).standard_normal(_PATTERN, np.float32) / 8
    return np.resize(pattern.astype(spec.dtype), spec.shape)
