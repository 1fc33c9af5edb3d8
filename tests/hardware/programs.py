"""A Hypothesis strategy for whole kernels, made of the ops that must match bit for bit."""

import numpy as np
from hypothesis import strategies as st

from tilekit.arrays.dtypes import numpy_dtype
from tilekit.testing.values import random_values

from .cases import Case
from .edges import FLOATS, INTEGERS

NUMBERS = INTEGERS + FLOATS
VIEWS = {  # a view of `a`, and the shape of `a` that gives the view r rows and c columns
    "a": lambda r, c: (r, c),
    "a.T": lambda r, c: (c, r),
    "a[:, 1:]": lambda r, c: (r, c + 1),
    "a[::2, ::3]": lambda r, c: (2 * r, 3 * c),
}
ANY = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "(-{})",
    "abs({})",
    "({} * {} + {})",
    "ct.minimum({}, {})",
    "ct.maximum({}, {})",
]
INTEGER = [
    "({} & {})",
    "({} | {})",
    "({} ^ {})",
    "(~{})",
    "({} << ({} & 7))",
    "({} >> ({} & 7))",
    "({} // (({} & 63) + 1))",
    "({} % (({} & 63) + 1))",
    "ct.cdiv({} >> 1, ({} & 31) + 1)",
    "ct.cumsum({}, 1)",
    "ct.cumsum({}, 0, reverse=True)",
]
FLOAT = [
    "({} / {})",
    "ct.sqrt({})",
    "ct.floor({})",
    "ct.ceil({})",
    "({} * {} - {})",
    "ct.maximum({}, {}, propagate_nan=True)",
]
DIRECTED = [
    f"ct.{op}({{}}, {{}}, rounding_mode=R.{mode})"
    for op in ("add", "mul", "truediv")
    for mode in ("RZ", "RM", "RP")
]


def cast(text, source, target):
    if source in FLOATS and target not in (*FLOATS, "int32", "int64"):
        # Out of range this is undefined, and the compiler's answer depends on the ops around it.
        text = f"ct.minimum(ct.maximum({text}, {0 if 'uint' in target else -120}), 120)"
    return text if source == target else f"{text}.astype(ct.{target})"


class Writer:
    def __init__(self, draw, shape, variables):
        self.draw, self.shape, self.variables = draw, shape, variables

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def leaf(self, dtype):
        name = self.pick([*self.variables, "lanes"])
        return cast(name, self.variables.get(name, "int32"), dtype)

    def tile(self, dtype, depth):
        if depth == 0:
            return self.leaf(dtype)
        rows, columns = self.shape

        def sub(of=dtype):
            return self.tile(of, self.draw(st.integers(0, depth - 1)))

        match self.pick(["op", "op", "op", "op", "cast", "where", "reduce", "move", "constant"]):
            case "op":
                extra = INTEGER if "int" in dtype else FLOAT + DIRECTED * (dtype in FLOATS[2:])
                template = self.pick(ANY + extra)
                return template.format(*(sub() for _ in range(template.count("{}"))))
            case "cast":
                source = self.pick(NUMBERS)
                return cast(sub(source), source, dtype)
            case "where":
                other, relation = self.pick(NUMBERS), self.pick(["<", "<=", "==", "!=", ">"])
                return f"ct.where({sub(other)} {relation} {sub(other)}, {sub()}, {sub()})"
            case "reduce":
                name = self.pick(["max", "min", "argmax", "argmin", *["sum"] * ("int" in dtype)])
                reduced = f"ct.{name}({sub()}, {self.pick([0, 1, None])}, keepdims=True)"
                return f"ct.broadcast_to({reduced}, {self.shape}).astype(ct.{dtype})"
            case "move":
                if self.draw(st.booleans()):
                    return f"{sub()}.transpose().reshape({self.shape})"
                joined = f"ct.cat(({sub()}, {sub()}), 0).reshape({(rows, 2 * columns)})"
                return f"ct.extract({joined}, (0, (i + j) % 2), {self.shape})"
            case _:
                return f"({sub()} {self.pick('+*')} {self.draw(st.integers(0, 9))})"

    def condition(self):
        name = self.pick(self.variables)
        return self.pick(["i % 2 == 0", "j < i", "i + j == n % 3", f"ct.max({name}) > 1"])

    def statements(self, indent, depth):
        lines = []
        for _ in range(self.draw(st.integers(1, 3 if depth == 2 else 2))):
            kind = self.pick(["set", "set", "if", "for", "while"] if depth else ["set"])
            counter = f"k{depth}"
            if kind == "set":
                name = self.pick(self.variables)
                lines.append(f"{indent}{name} = {self.tile(self.variables[name], 2)}")
                continue
            body = self.statements(indent + "    ", depth - 1)
            if kind == "if":
                lines += [f"{indent}if {self.condition()}:", *body]
                if self.draw(st.booleans()):
                    lines += [f"{indent}else:", *self.statements(indent + "    ", depth - 1)]
            elif kind == "for":
                bounds = self.pick(["i + 1", "j, 3", "n % 3", "0, i + j, 2"])
                lines += [f"{indent}for {counter} in range({bounds}):", *body]
            else:
                lines += [f"{indent}{counter} = 0", f"{indent}while {counter} < j + 2:"]
                lines += [f"{indent}    {counter} += 1", f"{indent}    if {self.condition()}:"]
                lines += [f"{indent}        {self.pick(['break', 'continue'])}", *body]
        return lines


@st.composite
def programs(draw, early_return=False):
    """`early_return` makes sure of one. The scalar is a multiple of 16 half of the time."""
    shape = tuple(draw(st.sampled_from([1, 2, 4, 8, 16])) for _ in range(2))
    extents = [draw(st.integers(1, min(3 * side, 20))) for side in shape]
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    variables = {name: draw(st.sampled_from(NUMBERS)) for name in ("x", "y")}
    writer = Writer(draw, shape, variables)
    lines = [
        "def kernel(xs, ys, out, n):",
        "    i, j = ct.bid(0), ct.bid(1)",
        f"    rows = (i * {shape[0]} + ct.arange({shape[0]}, dtype=ct.int32))[:, None]",
        f"    columns = (j * {shape[1]} + ct.arange({shape[1]}, dtype=ct.int32))[None, :]",
        "    lanes = rows * 3 + columns",
    ]
    for name, dtype in variables.items():
        padding = writer.pick(
            ["ZERO"] if "int" in dtype else ["ZERO", "NEG_INF", "NAN", "NEG_ZERO"]
        )
        padded = f"padding_mode=ct.PaddingMode.{padding}"
        loads = [
            f"ct.load({name}s, (i, j), {shape}, {padded})",
            f"ct.load({name}s, (j, i), {shape[::-1]}, order='F', {padded}).transpose()",
            f"ct.gather({name}s, (rows - 1, columns + n % 2), padding_value=2)",
        ]
        lines.append(f"    {name} = {writer.pick(loads)}")
    if early_return or draw(st.booleans()):
        first_load = len(lines) - len(variables)
        guard = writer.pick(["(i + j + n) % 3 == 0", "i * 16 > n", "j < i"])
        lines.insert(writer.pick([first_load, len(lines)]), f"    if {guard}:\n        return")
    lines += writer.statements("    ", 2)
    if draw(st.booleans()):
        body = [
            f"    if {writer.condition()}:",
            "        return x, y",
            *writer.statements("    ", 1),
        ]
        lines = ["def helper(x, y, lanes, i, j, n):", *body, "    return x, y", *lines]
        lines.append("    x, y = helper(x, y, lanes, i, j, n)")
    result = writer.pick(NUMBERS)
    value = f"{writer.tile(result, 2)}"
    stores = [f"ct.store(out, (i, j), {value})", f"ct.scatter(out, (rows, columns), {value})"]
    lines.append(f"    {writer.pick(stores)}")

    views = [writer.pick(VIEWS) for _ in range(3)]
    arrays = [
        random_values(rng, VIEWS[view](*extents), numpy_dtype(dtype))
        for view, dtype in zip(views[:2], variables.values(), strict=True)
    ]
    arrays.append(np.ones(VIEWS[views[2]](*extents), numpy_dtype(result)))
    grid = tuple(-(-extent // side) for extent, side in zip(extents, shape, strict=True))
    source, scalars = (
        "\n".join(lines) + "\n",
        [draw(st.integers(0, 40) | st.sampled_from([16, 32]))],
    )
    return Case("program", source, grid, arrays, views, [(2, None, "out")], scalars)
