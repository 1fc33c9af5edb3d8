"""The tiles that `tilekit tune-moe` chose. They are stored as any other choices are."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

from ..compiler import cache
from ..errors import TilekitError
from ..support import storage
from ..tuning import choices
from ..tuning.choices import Choice
from ..tuning.space import TuningKey
from .configs import GROUP, SORTED, GemmConfig, Tiles
from .tiles import height_of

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
}
"""The other fields of Tiles are flags."""

Chosen = tuple[tuple[TuningKey, Choice], ...]


def key_of(
    config: GemmConfig, is_fp8: bool, is_few: bool, keeps_preactivations: bool, is_wide: bool
) -> str:
    """What decides a GEMM's speed. The activation's function and the biases hardly do."""
    activation, scaling = config.activation, config.scaling
    notes = {
        "gated": activation and activation.gated,
        "interleaved": activation and activation.interleaved,
        "transposed": config.transposed,
        "fp8 weights": scaling,
        "scaled along k": scaling and scaling.column_stride,
        "fp8 input": is_fp8,
        "gathered": config.routes_per_row != SORTED,
        "scattered": not config.sorted_out,
        "few blocks": is_few,
        "keeps preactivations": keeps_preactivations,
        "float32 output": is_wide,
    }
    sizes = f"{height_of(config)} x {config.k}, {config.share} blocks of {config.rows}"
    return ", ".join([sizes, *(note for note, holds in notes.items() if holds)])


def keep(key: str, tiles: Tiles, gpu: str, architecture: str) -> None:
    tuning_key = TuningKey(NAME, key, _SPACE)
    choice = Choice(gpu, architecture, json.dumps(asdict(tiles)))

    def updated(notes: cache.Notes) -> cache.Notes:
        others = (row for row in notes.get("rows", []) if (row["key"], row["gpu"]) != (key, gpu))
        return {"rows": [*others, choices.row(tuning_key, choice)]}

    cache.update_notes(_NOTES, updated)
    choices.remember(tuning_key, choice)


def known() -> Chosen:
    """This process's, and those in its cache."""
    return _known(choices.generation[0], cache.directory())


def among(chosen: Iterable[tuple[TuningKey, Choice]]) -> Chosen:
    return tuple(pair for pair in chosen if (pair[0].kernel, pair[0].space) == (NAME, _SPACE))


@lru_cache(64)
def table(chosen: Chosen, architecture: str, gpu: str | None) -> frozenset[tuple[str, Tiles]]:
    """A GPU takes its own choices, and otherwise those of another of its architecture."""
    ranked = sorted(chosen, key=lambda pair: (pair[1].gpu == gpu, pair[1].gpu))
    labels = {q.key: choice.config for q, choice in ranked if choice.architecture == architecture}
    return frozenset((key, _parse(key, label)) for key, label in labels.items())


@lru_cache(1)
def _known(generation: int, directory: Path | None) -> Chosen:
    own = {(row["key"], row["gpu"]) for row in choices.rows([NAME])}
    for row in _cached_rows():
        if (row["key"], row["gpu"]) not in own:
            choices.remember(*choices.parse(row))
    return among(map(choices.parse, choices.rows([NAME])))


def _cached_rows() -> list[dict[str, str]]:
    return cache.read_notes(_NOTES).get("rows", [])


def _parse(key: str, label: str) -> Tiles:
    try:
        tiles = Tiles(**json.loads(label))
        for name, value in asdict(tiles).items():
            allowed = _VALID.get(name, (False, True))
            if not any(value == own and type(value) is type(own) for own in allowed):
                raise ValueError(f"`{name}` is {value!r}")
        if "fp8 weights" in key and tiles.depth > GROUP:
            raise ValueError(f"`depth` is {tiles.depth}, and a scale covers {GROUP}")
    except (TypeError, ValueError) as error:
        raise TilekitError(
            f"The stored MoE tiles for `{key}` are damaged ({storage.quoted(error)}). Run"
            " `tilekit tune-moe` again."
        ) from None
    return tiles
