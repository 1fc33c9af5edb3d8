"""Tunes each GEMM of a layer with `autotune`, on made-up weights and a skewed routing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ... import backends
from ...arrays import HOST
from ...core import modes
from ...ops.plan import Spec, substituted
from ...tuning.autotuner import autotune
from ...tuning.configs import Config
from ..common.configs import Tiles
from ..formats import Format
from ..kernels.gemm import grouped_gemm
from ..tiles import stored
from . import routing
from .gemm import spread_gemm
from .routed import Gemm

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


def tune(operation: Any, max_tokens: int) -> Iterator[Outcome]:
    """Each GEMM that some token count needs is tuned at the middle one of those counts."""
    with modes.backend("cuda"):
        machine = operation.machine(backends.resolve(HOST))._replace(tuned=frozenset())
    counts = {min(max_tokens, round(2 ** (i / 4))) for i in range(4 * max_tokens.bit_length() + 1)}
    uses: dict[str, list[tuple[int, Gemm]]] = {}
    for tokens in sorted(counts):
        for gemm in operation.plan(tokens, machine).gemms:
            uses.setdefault(gemm.problem.key, []).append((tokens, gemm))
    for found in uses.values():
        tokens, gemm = found[len(found) // 2]
        with modes.backend("cuda"):
            outcome = _search(operation, tokens, operation.plan(tokens, machine), gemm)
        yield outcome


def candidates(gemm: Gemm) -> list[Tiles]:
    """The shipped tiles come first. The others take from them what they do not vary."""
    config, shipped = gemm.config, gemm.tiles
    swaps = gemm.format.searched_swaps(config)
    found = [shipped]
    for columns, depth, (occupancy, warps), swap, persistent in product(
        (64, 128, 256), gemm.format.searched_depths, _RESIDENCIES, swaps, (False, True)
    ):
        # A multiprocessor's blocks share its registers.
        sums = columns * config.rows * gemm.format.accumulators // (32 * warps)
        if 8 <= sums <= _MOST_SUMS_PER_THREAD * 2 // max(occupancy, 2):
            own = replace(
                shipped,
                columns=columns,
                depth=depth,
                occupancy=occupancy,
                warps=warps,
                swap=swap,
                persistent=persistent,
                latency=shipped.latency if shipped.serial else None,  # or it would not pipeline
                shrinks=shipped.shrinks and not persistent,  # a branch slows a loop down
                merged=False,  # some merged tiles never end, so only shipped ones are tried
                chained=config.rows <= 64 and not persistent,
            )
            found.append(gemm.problem.fitted(own))
    return list(dict.fromkeys(found))


def _search(operation: Any, tokens: int, work: Any, gemm: Gemm) -> Outcome:
    tables = _tables(operation, tokens)
    used = int(tables["owners"][-1])
    if "window" in gemm.arrays:  # the first one stands for all
        experts = work.arrays[gemm.arrays[2]].shape[0]
        within = np.count_nonzero(tables["owners"][:used] < experts)
        tables["window"] = np.array([0, within, 0, experts], np.int32)
    names = (name for own in gemm.arrays for name in (own if type(own) is tuple else [own]))
    filled = {
        name: _filled(name, work.arrays[name], gemm.format)
        for name in names
        if name and name not in tables
    }
    arrays = substituted(gemm.arrays, filled | tables)
    blocks = min(gemm.blocks, used)
    alone = replace(gemm.config, share=gemm.problem.share)

    def grid(values: dict[str, Any]) -> int:
        return spread_gemm(work, gemm._replace(config=alone, tiles=values["tiles"]), blocks)[2]

    configs = [
        Config(tiles=own, occupancy=own.occupancy, num_worker_warps=own.warps)
        for own in candidates(gemm)
    ]
    report = autotune(configs)(grouped_gemm)[grid].tune(*arrays, None, gemm.format, alone)
    seconds = {trial.config["tiles"]: trial.seconds for trial in report.trials}
    best = report.best["tiles"]
    stored.keep(gemm.problem.key, best, report.gpu, work.machine.architecture)
    return Outcome(gemm.problem.key, tokens, best, seconds[best], seconds[gemm.tiles])


def _tables(operation: Any, tokens: int) -> dict[str, Any]:
    rng, experts = np.random.default_rng(0), operation.experts
    scores = rng.gumbel(size=(tokens, experts)) - _SKEW * np.log(rng.permutation(experts) + 1)
    ids = np.argsort(-scores)[:, np.arange(operation.top_k) % experts].astype(np.int32, order="C")
    tables = routing.run(ids, experts).arrays
    # Some tiles fill the unused blocks and some skip them, which would count as disagreeing.
    used = tables["owners"][-1]
    # The -1 says that no block is inactive.
    return tables | {"owners": np.array([*tables["owners"][:used], -1, used], np.int32)}


def _filled(name: str, spec: Spec, format: Format) -> np.ndarray:
    """Zeros would take less power, and so run faster than real values."""
    rng, dtype = np.random.default_rng(0), spec.array().dtype
    if "int" not in spec.dtype:
        pattern = (rng.standard_normal(_PATTERN, np.float32) / 8).astype(dtype)
    elif name.endswith(".scales"):
        pattern = np.full(_PATTERN * dtype.itemsize, format.plain_scale_byte, np.uint8).view(dtype)
    else:
        pattern = rng.integers(0, 256, _PATTERN * dtype.itemsize, np.uint8).view(dtype)
    return np.resize(pattern, spec.shape)
