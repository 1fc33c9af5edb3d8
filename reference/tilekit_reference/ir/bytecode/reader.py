"""The primitives of the byte format: varints, lists, tables and sections."""

from itertools import pairwise

from ...errors import BytecodeError

HEADER_BYTES = 12


class Reader:
    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data = data
        self.position = position

    def take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        if self.position > len(self.data):
            raise BytecodeError(f"it ends {self.position - len(self.data)} bytes too early")
        return self.data[start : self.position]

    def byte(self) -> int:
        return self.take(1)[0]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 77, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise BytecodeError("a number is longer than 64 bits")

    def zigzag(self) -> int:
        value = self.varint()
        return ~(value >> 1) if value & 1 else value >> 1

    def fixed(self, width: int, count: int) -> tuple[int, ...]:
        data = self.take(width * count)
        return tuple(
            int.from_bytes(data[start : start + width], "little", signed=True)
            for start in range(0, len(data), width)
        )

    def sized(self, width: int) -> tuple[int, ...]:
        return self.fixed(width, self.varint())

    def aligned(self, width: int) -> tuple[int, ...]:
        """A count, padding up to a multiple of `width`, then that many integers."""
        count = self.varint()
        self.take(-self.position % width)
        return self.fixed(width, count)

    def table(self, width: int) -> list[bytes]:
        """The entries of a table that fills the rest of the data."""
        starts = self.aligned(width)
        entries = self.data[self.position :]
        return [entries[start:end] for start, end in pairwise((*starts, len(entries)))]

    def sections(self) -> dict[int, bytes]:
        sections = {}
        while header := self.byte():
            length = self.varint()
            if header & 0x80:
                alignment = self.varint()
                self.take(-self.position % alignment)
            sections[header & 0x7F] = self.take(length)
        return sections
