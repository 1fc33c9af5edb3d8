"""Turns the bytes of a module with one kernel into a Function."""

from typing import Any

from ... import VERSION
from ...errors import BytecodeError
from ..nodes import Function, Op, Region, Value
from .layouts import ENUMS, LAYOUTS, Layouts
from .reader import HEADER_BYTES, Reader
from .tables import Tables

_MAGIC = b"\x7fTileIR\x00"
FUNCTIONS = 2
# What reading a wrong index, enum or text raises.
_DAMAGE = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


def decode(bytecode: bytes) -> Function:
    if not bytecode.startswith(_MAGIC) or len(bytecode) < HEADER_BYTES:
        raise BytecodeError("This is not Tile IR bytecode: its header is missing.")
    version = f"{bytecode[8]}.{bytecode[9]}"
    if version not in LAYOUTS:
        raise BytecodeError(
            f"The bytecode has version {version}. Export it with bytecode_version={VERSION!r}."
        )
    try:
        sections = Reader(bytecode, HEADER_BYTES).sections()
        return _Decoder(Reader(sections[FUNCTIONS]), Tables(sections), LAYOUTS[version]).function()
    except (BytecodeError, *_DAMAGE) as error:
        cause = error if isinstance(error, BytecodeError) else f"a field is invalid ({error!r})"
        raise BytecodeError(f"The bytecode is damaged: {cause}. Export it again.") from error


class _Decoder:
    def __init__(self, reader: Reader, tables: Tables, layouts: Layouts) -> None:
        self.reader, self.tables, self.layouts = reader, tables, layouts
        self.visible: list[Value] = []

    def function(self) -> Function:
        reader, tables = self.reader, self.tables
        if (count := reader.varint()) != 1:
            raise BytecodeError(f"it holds {count} functions where one kernel is due")
        self.result = Function(tables.string(reader), Region([], []))
        parameters = tables.type(reader)
        reader.byte()  # entry-point flag
        self.locations = tables.op_locations(reader.varint())[::-1]
        self.result.hints = tables.tagged(reader)
        tables.tagged(reader)  # argument attributes
        length = reader.varint()
        end = reader.position + length
        body = self.result.body
        body.arguments = self._define(parameters)
        while reader.position < end:
            body.ops.append(self._op())
        return self.result

    def _define(self, types: list[Any], op: Op | None = None) -> list[Value]:
        values = [self.result.new_value(type, op) for type in types]
        for value in values:
            value.number = len(self.visible)
            self.visible.append(value)
        return values

    def _op(self) -> Op:
        reader, tables = self.reader, self.tables
        start, opcode = reader.position, reader.varint()
        if opcode not in self.layouts:
            raise BytecodeError(f"op number {opcode} is unknown")
        op_name, fields = self.layouts[opcode]
        op = Op(op_name, self.locations.pop())
        result_types = []
        for kind, name, optional in fields:
            if optional and not op.attributes.pop(name):
                continue
            match kind:
                case "R":
                    result_types.append(tables.type(reader))
                case "R*":
                    result_types += tables.type_list(reader)
                case "flags":
                    bits = reader.varint()
                    for bit, flag in enumerate(name.split(",")):
                        op.attributes[flag] = bool(bits >> bit & 1)
                case "v" | "v*":
                    for _ in range(reader.varint() if kind == "v*" else 1):
                        op.operands.append(self.visible[reader.varint()])
                        op.roles.append(name)
                case "regions":
                    op.regions = [self._region() for _ in range(reader.varint())]
                case _:
                    op.attributes[name] = self._attribute(kind, name)
        op.results, op.span = self._define(result_types, op), slice(start, reader.position)
        return op

    def _attribute(self, kind: str, name: str) -> Any:
        reader, tables = self.reader, self.tables
        match kind:
            case "enum":
                return ENUMS[name][reader.byte()]
            case "signed":
                return ENUMS[kind][reader.byte()]
            case "int":
                return reader.varint()
            case "ints":
                return reader.sized(4)
            case "bools":
                return tuple(map(bool, reader.sized(1)))
            case "constant":
                return tables.constants[reader.varint()]
            case "hints":
                return tables.dictionary(reader)
            case _:
                return getattr(tables, kind)(reader)

    def _region(self) -> Region:
        if self.reader.varint() != 1:
            raise BytecodeError("a region does not have exactly one block")
        outer = len(self.visible)
        arguments = self._define(self.tables.type_list(self.reader))
        ops = [self._op() for _ in range(self.reader.varint())]
        del self.visible[outer:]
        return Region(arguments, ops)
