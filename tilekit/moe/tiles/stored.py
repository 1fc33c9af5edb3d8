"""The tiles that `tilekit tune-moe` chose. They are stored as any other choices are."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

from ...compiler import cache
from ...errors import TilekitError
from ...ops.plan import Choices, Machine
from ...support import storage
from ...tuning import choices
from ...tuning.choices import Choice
from ...tuning.space import TuningKey
from ..common.configs import Tiles
from ..formats import Format
from .problem import Problem

NAME = "tilekit.moe"
_SPACE = "tiles 1"
"""The version of the keys and of the fields of Tiles."""
_NOTES = hashlib.sha256(f"{NAME} {_SPACE}".encode()).hexdigest()
_SIDES = (16, 32, 64, 128, 256, 512)
_VALID: dict[str, Sequence[int | None]] = {
    "columns": _SIDES,
    "depth": _SIDES,
    "occupancy": range(1, 33),
    "warps": (None, 1, 2, 4, 8, 16),
    "latency": (None, *range(1, 11)),
    "group": range(1, 1025),
    "unroll": (1, 2, 4, 8),
    "preloaded_kib": (16, 32),
}
"""The other fields of Tiles are flags."""


def keep(key: str, tiles: Tiles, gpu: str, architecture: str) -> None:
    tuning_key = TuningKey(NAME, key, _SPACE)
    choice = Choice(gpu, architecture, json.dumps(asdict(tiles)))

    def updated(notes: cache.Notes) -> cache.Notes:
        others = (row for row in notes.get("rows", []) if (row["key"], row["gpu"]) != (key, gpu))
        return {"rows": [*others, choices.row(tuning_key, choice)]}

    cache.update_notes(_NOTES, updated)
    choices.remember(tuning_key, choice)


def known() -> Choices:
    """This process's, and those in its cache."""
    return _known(choices.generation[0], cache.directory())


def among(chosen: Choices) -> Choices:
    return tuple(pair for pair in chosen if (pair[0].kernel, pair[0].space) == (NAME, _SPACE))


@lru_cache(1)
def _known(generation: int, directory: Path | None) -> Choices:
    own = {(row["key"], row["gpu"]) for row in choices.rows([NAME])}
    for row in cache.read_notes(_NOTES).get("rows", []):
        if (row["key"], row["gpu"]) not in own:
            choices.remember(*choices.parse(row))
    return among(map(choices.parse, choices.rows([NAME])))


def for_gemm(machine: Machine, problem: Problem, format: Format) -> Tiles | None:
    if (label := dict(machine.tuned).get(problem.key)) is None:
        return None
    try:
        tiles = Tiles(**json.loads(label))
        for name, value in asdict(tiles).items():
            allowed = _VALID.get(name, (False, True))
            if not any(value == own and type(value) is type(own) for own in allowed):
                raise ValueError(f"`{name}` is {value!r}")
        if not format.takes_depth(tiles.depth, problem.k):
            raise ValueError(f"`depth` is {tiles.depth}, which {format.name} weights cannot have")
    except (TypeError, ValueError) as error:
        raise TilekitError(
            f"The stored MoE tiles for `{problem.key}` are damaged ({storage.quoted(error)})."
            " Run `tilekit tune-moe` again."
        ) from None
    return tiles
