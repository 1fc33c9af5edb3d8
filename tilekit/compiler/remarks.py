"""What tileiras says of the instructions that it chose, line by line."""

import re
from typing import NamedTuple

_PLACE = re.compile(r"File: +'?(.*?)'?,\s+Line: (\d+),\s+Column: (\d+)", re.DOTALL)
_KEPT = ("RemarkMemoryTmaLoadFailed", "RemarkMemoryTmaStoreFailed", "RemarkTensorCoreMMA")


class Remark(NamedTuple):
    is_mma: bool
    """Otherwise it is of a load or a store that missed TMA."""
    file: str
    line: int
    column: int
    detail: str
    """The instruction that an mma uses, or why TMA was not."""


def parse(yaml: str) -> list[Remark]:
    remarks = []
    for record in yaml.split("--- !"):
        name, place = re.search(r"Name: +(\w+)", record), _PLACE.search(record)
        if name and place and name[1] in _KEPT:
            found = re.findall(
                r"- (?:Instruction|Reason): +'?(?:loc\(.*\): )?(.*?)'?$", record, re.M
            )
            where = place[1].replace("''", "'"), int(place[2]), int(place[3])
            remarks.append(Remark("MMA" in name[1], *where, "; ".join(dict.fromkeys(found))))
    return list(dict.fromkeys(remarks))
