"""The tables that ops refer to: strings, types, constants and source locations."""

from typing import Any

from ...errors import BytecodeError
from .. import elements
from ..nodes import TOKEN, Frame, Location, TensorView, Tile, TileView
from .reader import Reader

_STRINGS, _DEBUG, _CONSTANTS, _TYPES = 1, 3, 4, 5
_DYNAMIC = -(1 << 63)
_PADDINGS = ("zero", "neg_zero", "nan", "pos_inf", "neg_inf")
_SIMPLE_TYPES = {
    0: elements.I1, 1: elements.I8, 2: elements.I16, 3: elements.I32, 4: elements.I64,
    5: elements.F16, 6: elements.BF16, 7: elements.F32, 8: elements.TF32, 9: elements.F64,
    10: elements.E4M3, 11: elements.E5M2, 17: TOKEN, 18: elements.E8M0, 19: elements.E2M1,
    22: elements.I4, 130: elements.E5M3,
}  # fmt: skip
_POINTER, _TILE, _TENSOR, _PARTITION, _FUNCTION, _GATHER, _STRIDED = 12, 13, 14, 15, 16, 20, 21
_LEXICAL_BLOCK, _PLACE, _SUBPROGRAM, _CALL_SITE = 3, 4, 5, 6


class Tables:
    def __init__(self, sections: dict[int, bytes]) -> None:
        self.strings = [entry.decode() for entry in Reader(sections[_STRINGS]).table(4)]
        constants = map(Reader, Reader(sections[_CONSTANTS]).table(8))
        self.constants = [entry.take(entry.varint()) for entry in constants]
        self.types: list[Any] = []
        for entry in Reader(sections[_TYPES]).table(4):
            self.types.append(self._define_type(Reader(entry)))

        debug = Reader(sections[_DEBUG])
        self._function_starts = debug.aligned(4)
        self._op_records = debug.aligned(8)
        # Record 0 is "no location". A record refers only to earlier ones.
        self._records: list[Any] = [Location()]
        for entry in debug.table(4):
            self._records.append(self._define_record(Reader(entry)))

    def type(self, reader: Reader) -> Any:
        return self.types[reader.varint()]

    def type_list(self, reader: Reader) -> list[Any]:
        return [self.type(reader) for _ in range(reader.varint())]

    def string(self, reader: Reader) -> str:
        return self.strings[reader.varint()]

    def op_locations(self, function_number: int) -> list[Location]:
        """One location for each op of a function, in the order of their bytes."""
        first_op = self._function_starts[function_number - 1] + 1
        return [Location(self._records[record]) for record in self._op_records[first_op:]]

    def tagged(self, reader: Reader) -> Any:
        """An attribute that names its own kind. Numbers come back as their bits."""
        match reader.byte():
            case 1:
                self.type(reader)
                return reader.varint()
            case 2:
                return reader.byte() if self.type(reader).bits <= 8 else reader.zigzag()
            case 3:
                return bool(reader.byte())
            case 5:
                return self.string(reader)
            case 6:
                return self.array(reader)
            case 8:
                return {"divisor": reader.varint(), **self._optional(reader, "every", "along")}
            case 10 | 11:
                return self.dictionary(reader)
            case 12:
                return self._optional(reader, "low", "high")
            case tag:
                raise BytecodeError(f"attribute kind {tag} is unknown")

    def array(self, reader: Reader) -> list[Any]:
        return [self.tagged(reader) for _ in range(reader.varint())]

    def dictionary(self, reader: Reader) -> dict[str, Any]:
        return {self.string(reader): self.tagged(reader) for _ in range(reader.varint())}

    @staticmethod
    def _optional(reader: Reader, *names: str) -> dict[str, int]:
        present = reader.byte()
        return {name: reader.zigzag() for bit, name in enumerate(names) if present >> bit & 1}

    def _define_type(self, reader: Reader) -> Any:
        tag = reader.varint()
        if tag in _SIMPLE_TYPES:
            return _SIMPLE_TYPES[tag]
        if tag == _TILE:
            return Tile(self.type(reader), reader.sized(8))
        if tag == _FUNCTION:
            return self.type_list(reader)
        has_optional_field = reader.varint() & 1
        if tag == _POINTER:
            return elements.pointer_to(self.type(reader))
        if tag == _TENSOR:
            element = self.type(reader)
            shape, strides = (
                tuple(None if size == _DYNAMIC else size for size in reader.sized(8))
                for _ in range(2)
            )
            return TensorView(element, shape, strides)
        if tag not in (_PARTITION, _STRIDED, _GATHER):
            raise BytecodeError(f"type kind {tag} is unknown")
        tile = reader.sized(4)
        steps = reader.sized(4) if tag == _STRIDED else tile
        tensor = self.type(reader)
        sparse_axis = None
        if tag == _GATHER:
            steps, axes, sparse_axis = (1,) * len(tile), tuple(range(len(tile))), reader.varint()
        else:
            axes = reader.sized(4)
        padding = _PADDINGS[reader.byte()] if has_optional_field else None
        return TileView(tensor, tile, steps, axes, padding, sparse_axis)

    def _define_record(self, reader: Reader) -> Any:
        """A scope becomes its function's name; a place or call site becomes a Location."""
        tag = reader.byte()
        if tag == _SUBPROGRAM:
            reader.varint(), reader.varint()
            return self.string(reader)
        if tag == _LEXICAL_BLOCK:
            return self._records[reader.varint()]
        if tag == _PLACE:
            function, file = self._records[reader.varint()], self.string(reader)
            frame = Frame(file, reader.varint(), reader.varint(), function)
            return Location((frame,))
        if tag == _CALL_SITE:
            return Location(self._records[reader.varint()] + self._records[reader.varint()])
        return None
