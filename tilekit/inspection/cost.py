"""The FLOPs and bytes of a launch, and the time that they take at the least."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from . import gpus
from .gpus import Gpu

if TYPE_CHECKING:
    from tilekit_reference.interpreter.cost import Unit


class LineCost(NamedTuple):
    file: str
    line: int
    flops: int
    bytes_read: int
    bytes_written: int


@dataclass(frozen=True)
class Cost:
    lines: list[LineCost]
    """What each line asks for, however often the same element is among it."""
    bytes_read: int
    """Of distinct elements, as is `bytes_written`: the traffic that no cache can spare."""
    bytes_written: int
    _flops_by_unit: Counter["Unit"]
    _gpu: Gpu | None

    @property
    def flops(self) -> int:
        return self._flops_by_unit.total()

    def lower_bound(self, gpu: str | None = None) -> float:
        """Seconds, from a cold cache, at the peak rates of a named GPU or of the inspected one."""
        return max(
            self._bounds(self._gpu if gpu is None and self._gpu else gpus.named(str(gpu))).values()
        )

    def _bounds(self, gpu: Gpu) -> dict[str, float]:
        bounds = {"memory": (self.bytes_read + self.bytes_written) / gpu.bytes_per_second}
        for unit, flops in self._flops_by_unit.items():
            name = "tensor cores" if unit.is_tensor else "arithmetic"
            bounds[name] = bounds.get(name, 0) + flops / gpu.flops_per_second(unit)
        return bounds

    def __str__(self) -> str:
        text = (
            f"{amount(self.flops, 'FLOP')}, {amount(self.bytes_read, 'B')} read and"
            f" {amount(self.bytes_written, 'B')} written"
        )
        if self._gpu is None:
            return text
        limit, seconds = max(self._bounds(self._gpu).items(), key=lambda bound: bound[1])
        bound = f"a lower bound of {seconds * 1e6:.1f} µs on the {self._gpu.name}"
        return f"{text}: {bound}, set by {limit}"


def total(costs: Sequence[Cost], gpu: Gpu) -> Cost:
    """That of several launches. Each reads its arrays anew."""
    return Cost(
        [line for cost in costs for line in cost.lines],
        sum(cost.bytes_read for cost in costs),
        sum(cost.bytes_written for cost in costs),
        sum((cost._flops_by_unit for cost in costs), Counter()),
        gpu,
    )


def amount(count: int, unit: str) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power].strip()}{unit}"
