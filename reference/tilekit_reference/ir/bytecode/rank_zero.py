"""Mends loads and stores of 0-d arrays, for which cuTile emits views that tileiras refuses.

Each such access becomes one through the array's pointer, and each view an unused token. Every op
keeps its number of results, so no other op changes.
"""

from ... import VERSION
from ..nodes import TOKEN, Op, TensorView, TileView
from .decoder import FUNCTIONS, decode
from .layouts import ENUMS, LAYOUTS
from .reader import HEADER_BYTES, Reader
from .tables import Tables

_OPCODES = {name: opcode for opcode, (name, _) in LAYOUTS[VERSION].items()}
_ALIGNMENT = 8


def _varints(*numbers: int) -> bytes:
    data = bytearray()
    for number in numbers:
        while number >= 0x80:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def _is_rank_zero(type: object) -> bool:
    tensor = type.tensor if isinstance(type, TileView) else type
    return isinstance(tensor, TensorView) and not tensor.shape


def _replacement(op: Op, types: list[object]) -> bytes | None:
    if op.results and _is_rank_zero(op.results[0].type):
        return _varints(_OPCODES["make_token"], types.index(TOKEN))
    if op.name not in ("load_view_tko", "store_view_tko"):
        return None
    (view,) = op.named("view")
    if not _is_rank_zero(view.type):
        return None
    assert view.op and view.op.operands[0].op
    operands = [view.op.operands[0].op.operands[0], *op.named("value", "token")]
    token_flag = 16 if op.name == "load_view_tko" else 8
    enums = [
        ENUMS[name].index(op.attributes[name])
        for name in ("order", "scope")
        if name in op.attributes
    ]
    return _varints(
        _OPCODES[op.name.replace("view", "ptr")],
        *(types.index(result.type) for result in op.results),
        ("scope" in op.attributes) | token_flag * ("token" in op.roles),
        *enums,
        *(operand.number for operand in operands),
    )


def mend_rank_zero(bytecode: bytes) -> bytes:
    function, sections = decode(bytecode), Reader(bytecode, HEADER_BYTES).sections()
    code, types = bytearray(sections[FUNCTIONS]), Tables(sections).types
    body_start = function.body.ops[0].span.start
    head = code[: body_start - len(_varints(len(code) - body_start))]
    for op in reversed(list(function.body.walk())):
        if (replacement := _replacement(op, types)) is not None:
            code[op.span] = replacement
    sections[FUNCTIONS] = bytes(head + _varints(len(code) - body_start) + code[body_start:])

    result = bytearray(bytecode[:HEADER_BYTES])
    for number, data in sections.items():
        result += bytes([number | 0x80]) + _varints(len(data), _ALIGNMENT)
        result += b"\xcb" * (-len(result) % _ALIGNMENT) + data
    return bytes(result + b"\0")
