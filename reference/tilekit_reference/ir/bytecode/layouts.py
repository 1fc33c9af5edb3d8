"""Each op's number and fields, by bytecode version.

A layout lists fields in the order of their bytes:

    R, R*          one result type, or a counted list of them
    flags:a,b      a varint whose bits are named a and b
    kind:name      an attribute or operand; a trailing ? makes it depend on the flag of that name
    v:, v*:        one operand, or a counted list of them
    regions        a counted list of regions
"""

ENUMS = {
    "rounding": ("even", "zero", "down", "up", "approx", "full", "int_zero", "away"),
    "overflow": ("none", "nsw", "nuw", "nw"),
    "signed": (False, True),
    "ordered": (False, True),
    "reverse": (False, True),
    "predicate": ("eq", "ne", "lt", "le", "gt", "ge"),
    "order": ("weak", "relaxed", "acquire", "release", "acq_rel"),
    "scope": ("block", "device", "system"),
    "mode": ("and", "or", "xor", "add", "addf", "max", "min", "umax", "umin", "xchg"),
    "reduction": ("add", "min", "max", "and", "or", "xor", "umin", "umax"),
}

_X, _XY = "v:x", "v:x v:y"
_ROUNDED = "R flags:ftz enum:rounding"
_ORDERED = "enum:order enum:scope? hints:hints?"
_VIEWED = "v:view v*:index"

_OPCODES_13_5: dict[str, dict[str, int]] = {
    "R": {"iota": 58, "make_token": 68},
    "R R R": {"get_num_tile_blocks": 46, "get_tile_block_id": 48},
    f"R {_X}": {
        "absf": 0, "absi": 1, "bitcast": 9, "broadcast": 11, "ceil": 13, "cos": 18, "cosh": 19,
        "floor": 39, "int_to_ptr": 51, "log": 63, "log2": 64, "make_partition_view": 66,
        "negf": 79, "ptr_to_int": 86, "ptr_to_ptr": 87, "reshape": 91, "sin": 98, "sinh": 99,
        "tan": 105, "pack": 111, "unpack": 112, "make_gather_scatter_view": 115,
        "make_strided_view": 116, "memory_fence_alias_tko": 122, "erf": 126, "erfc": 127,
    },
    f"R {_XY}": {
        "andi": 4, "mulhii": 77, "offset": 81, "ori": 82, "fpowf": 84, "remf": 89, "xori": 108,
        "atan2": 110, "fpowi": 121,
    },
    f"{_ROUNDED} {_X}": {"sqrt": 100},
    f"{_ROUNDED} {_XY}": {"addf": 2, "divf": 20, "mulf": 76, "subf": 103},
    f"{_ROUNDED} {_XY} v:z": {"fma": 40},
    f"R flags:ftz {_X}": {"exp2": 24, "rsqrt": 93},
    f"R flags:propagate_nan,ftz {_XY}": {"maxf": 69, "minf": 71},
    f"R enum:rounding {_X}": {"exp": 23, "ftof": 42, "tanh": 106},
    f"R enum:overflow {_X}": {"negi": 80, "trunci": 107},
    f"R enum:overflow {_XY}": {"addi": 3, "muli": 78, "shli": 96, "subi": 104},
    f"R enum:signed {_X}": {"exti": 37},
    f"R enum:signed {_XY}": {"maxi": 70, "mini": 72, "remi": 90, "shri": 97},
    f"R enum:signed enum:rounding {_X}": {"itof": 59},
    f"R enum:signed enum:rounding {_XY}": {"divi": 21},
    f"R flags:saturating enum:signed enum:rounding {_X}": {"ftoi": 43},
    f"R enum:predicate enum:ordered {_XY}": {"cmpf": 14},
    f"R enum:predicate enum:signed {_XY}": {"cmpi": 15},
    f"R v:condition {_XY}": {"select": 95},
    f"R int:axis {_XY}": {"cat": 12},
    f"R ints:permutation {_X}": {"permute": 83},
    f"R tagged:predicate {_X}": {"assume": 6},
    "R constant:data": {"constant": 16},
    "R string:name": {"get_global": 44},
    "R flags:global int:count int:alignment": {"alloca": 113},
    f"R flags:fast {_XY} v:acc": {"mmaf": 73},
    f"R signed:x_signed signed:y_signed {_XY} v:acc": {"mmai": 74},
    f"R {_XY} v:acc v:x_scale v:y_scale": {"mmaf_scaled": 114},
    "R* v*:x": {
        "break": 10, "continue": 17, "extract": 38, "join_tokens": 60, "return": 92, "yield": 109,
        "insert": 118,
    },
    "R* v:view": {"get_index_space_shape": 45, "get_tensor_shape": 47},
    "R* v:base v*:extent v*:stride": {"make_tensor_view": 67},
    "R* v:condition regions": {"if": 50},
    "R* v*:x regions": {"loop": 65},
    "R* flags:unsigned v*:x regions": {"for": 41},
    "R* int:axis array:identities v*:x regions": {"reduce": 88},
    "R* int:axis enum:reverse array:identities v*:x regions": {"scan": 94},
    "string:message v:condition": {"assert": 5},
    "R* flags:token string:format v*:x v:token?": {"print_tko": 85},
    "R flags:token v:token?": {"gdc_launch_dependents_tko": 119, "gdc_wait_tko": 120},
    f"R R flags:scope,hints,mask,padding,token {_ORDERED} v:base v:mask? v:padding? v:token?": {
        "load_ptr_tko": 61
    },
    f"R flags:scope,hints,mask,token {_ORDERED} v:base v:value v:mask? v:token?": {
        "store_ptr_tko": 101
    },
    f"R* flags:scope,hints,token {_ORDERED} bools:inbounds {_VIEWED} v:token?": {
        "load_view_tko": 62
    },
    f"R* flags:scope,hints,token {_ORDERED} bools:inbounds v:value {_VIEWED} v:token?": {
        "store_view_tko": 102
    },
    "R R flags:mask,token enum:order enum:scope v:base v:expected v:value v:mask? v:token?": {
        "atomic_cas_tko": 7
    },
    "R R flags:mask,token enum:order enum:scope enum:mode v:base v:value v:mask? v:token?": {
        "atomic_rmw_tko": 8
    },
    f"R* flags:token enum:order enum:scope enum:mode bools:inbounds {_VIEWED} v:value v:token?": {
        "atomic_red_view_tko": 117
    },
    f"R* flags:scope,token enum:order enum:scope? enum:reduction bools:inbounds {_VIEWED}"
    " v:token?": {"multimem_load_reduce_view_tko": 123},
    "R* flags:token enum:order enum:scope enum:reduction bools:inbounds v:view v:value v*:index"
    " v:token?": {"multimem_reduce_view_tko": 124},
    "R* flags:scope,token enum:order enum:scope? bools:inbounds v:view v:value v*:index"
    " v:token?": {"multimem_store_view_tko": 125},
}  # fmt: skip

Field = tuple[str, str, bool]
Layouts = dict[int, tuple[str, list[Field]]]


def _field(text: str) -> Field:
    kind, _, name = text.removesuffix("?").partition(":")
    return kind, name, text.endswith("?")


def _by_opcode(opcodes: dict[str, dict[str, int]]) -> Layouts:
    return {
        opcode: (name, [_field(text) for text in layout.split()])
        for layout, ops in opcodes.items()
        for name, opcode in ops.items()
    }


LAYOUTS: dict[str, Layouts] = {"13.5": _by_opcode(_OPCODES_13_5)}
