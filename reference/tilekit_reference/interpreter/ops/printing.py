"""ct.print and ct.printf, with C's formats. A tile prints as nested lists."""

import re
import sys
from typing import Any

from ...ir import Op
from ...ir.elements import Array, Element, unsigned
from ..floats import widen
from ..group import Group
from .table import Execute, expand, grouped

_CONVERSION = re.compile(r"%%|(%[-+ #0]*\d*(?:\.\d*)?)(?:hh|h|ll|l|j|z|t|L)?([a-zA-Z])")


def _numbers(tile: Array, element: Element, conversion: str) -> Any:
    if element.format:
        return widen(tile, element).tolist()
    if conversion in "uxXop":
        # C widens an argument to int before it reads it as unsigned.
        return unsigned(tile if tile.itemsize >= 4 else unsigned(tile).astype("i4")).tolist()
    return tile.tolist()


def _render(numbers: Any, options: str, conversion: str) -> str:
    if isinstance(numbers, list):
        return f"[{', '.join(_render(number, options, conversion) for number in numbers)}]"
    if conversion in "aA":
        text = re.sub(r"\.?0*p", "p", float(numbers).hex())
        return text if conversion == "a" else text.upper()
    if conversion == "p":
        return hex(numbers)
    if conversion == "o" and "#" in options:
        return (options.replace("#", "") + "s") % (f"0{numbers:o}" if numbers else "0")
    return (options + conversion) % numbers


@grouped("print_tko")
def _print(op: Op) -> Execute:
    def line(tiles: tuple[Array, ...], lane: int) -> str:
        pending = zip(tiles, op.operands, strict=True)

        def substitute(match: re.Match[str]) -> str:
            if match[0] == "%%":
                return "%"
            tile, operand = next(pending)
            own = expand(tile, operand.type.shape)[lane % len(tile)][None]
            return _render(_numbers(own, operand.type.element, match[2])[0], match[1], match[2])

        return _CONVERSION.sub(substitute, op.attributes["format"])

    def show(group: Group, *tiles: Array) -> None:
        if not group.launch.quiet:
            sys.stdout.write("".join(line(tiles, lane) for lane in range(len(group.blocks))))

    return show
