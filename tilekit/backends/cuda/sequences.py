"""Launches that are packed once, and repeated together on arrays at other addresses."""

from collections.abc import Mapping, Sequence
from operator import itemgetter

from ...arrays import View
from ...core.backend import Launch
from ...core.specialization import totals
from .cubins import Cubin
from .packing import Packed


class PackedSequence:
    """Each submission rewrites its memory, so threads must not share one."""

    def __init__(
        self, launches: Sequence[tuple[Launch, Cubin]], places: Mapping[View, int]
    ) -> None:
        """`places` says where each array's address is among those that `submit` takes."""
        self.needs_freeze = any(cubin.key != launch.arguments.key for launch, cubin in launches)
        """It has another key's code, which only `frozen` allows."""
        self._constants: list[float] = []
        self._launches = []

        def constant(value: float) -> int:
            self._constants.insert(0, value)  # they are counted from the end, behind the stream
            return -1 - len(self._constants)

        for launch, cubin in launches:
            arguments = launch.arguments
            packed = Packed(cubin, arguments.device, arguments, launch.starts_early)
            sources = [
                places[value] if isinstance(value, View) else constant(number)
                for value, number in zip(arguments.values, packed.variables, strict=True)
            ]
            sources += map(constant, (*launch.grid, 1, 1, 1))
            self._launches.append((packed, itemgetter(*sources, -1)))

    def submit(self, addresses: list[int], stream: int) -> None:
        values = (*addresses, *self._constants, stream)
        for packed, pick in self._launches:
            packed.fill(packed.memory, 0, *pick(values))
            if packed.try_launch():
                packed.launch()
        totals.hits += len(self._launches)
