"""The families of ops, by name."""

from .nodes import Op, Tile

LOADS = ("load_view_tko", "load_ptr_tko")
STORES = ("store_view_tko", "store_ptr_tko")
ATOMICS = ("atomic_rmw_tko", "atomic_cas_tko", "atomic_red_view_tko")
WRITES = STORES + ATOMICS
ACCESSES = LOADS + WRITES
ELEMENTWISE = frozenset([
    "absf", "absi", "addf", "addi", "andi", "assume", "atan2", "bitcast", "ceil", "cmpf", "cmpi",
    "cos", "cosh", "divf", "divi", "exp", "exp2", "exti", "floor", "fma", "fpowf", "fpowi", "ftof",
    "ftoi", "int_to_ptr", "itof", "log", "log2", "maxf", "maxi", "minf", "mini", "mulf", "muli",
    "negf", "negi", "offset", "ori", "ptr_to_int", "ptr_to_ptr", "remf", "remi", "rsqrt", "select",
    "shli", "shri", "sin", "sinh", "sqrt", "subf", "subi", "tan", "tanh", "trunci", "xori",
])  # fmt: skip


def accessed_tile(access: Op) -> Tile:
    return access.type if access.name in LOADS else access.named("value")[0].type
