"""Every elementwise op and cast, on the edge values of every dtype that Hopper has."""

import cuda.tile as ct
import numpy as np

import tilekit
from tilekit.arrays.dtypes import numpy_dtype
from tilekit.testing.values import edge_values

from .cases import Case, kernel_from

LENGTH = 1024
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool_", *INTEGERS, *FLOATS, "float8_e4m3fn", "float8_e5m2"]
MODES = ["RN", "RZ", "RM", "RP", "RA", "APPROX", "FULL"]

# x and y run through every pair of edge values. z holds each edge value, then random ones.
SAME_DTYPE = [
    "x + y", "x - y", "x * y", "-z", "abs(z)", "x * y + z", "x * y - z", "z - x * y",
    "ct.minimum(x, y)", "ct.maximum(x, y)", "ct.where(x < y, x, z)",
    "ct.broadcast_to(ct.max(z.reshape((512, 2)), 1)[:, None], (512, 2)).reshape((1024,))",
    "ct.broadcast_to(ct.min(y.reshape((256, 4)), 1)[:, None], (256, 4)).reshape((1024,))",
]  # fmt: skip
INTEGER_ONLY = [
    "x & y", "x | y", "x ^ y", "~z", "x << (y & 7)", "x >> (y & 7)", "x << y", "x >> y",
    "x // divisor", "x % divisor", "ct.cdiv(x, divisor)", "ct.cumsum(z)", "ct.cumprod(z | 1)",
    "ct.wrapping_add(x, y)", "ct.wrapping_sub(x, y)", "ct.wrapping_mul(x, y)",
]  # fmt: skip
FLOAT_ONLY = [
    "x / y", "x // y", "x % y", "ct.pow(x, y)", "ct.atan2(x, y)", "ct.pow(z, lane % 7 - 3)",
    "ct.minimum(x, y, propagate_nan=True)", "ct.maximum(x, y, propagate_nan=True)",
    *(f"ct.{name}(z)" for name in (
        "floor", "ceil", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tan",
        "sinh", "cosh", "tanh",
    )),
    *(f"ct.{name}(x, y, rounding_mode=R.{mode})"
      for name in ("add", "sub", "mul", "truediv") for mode in MODES[1:]),
    *(f"ct.{name}(z, rounding_mode=R.{mode})"
      for name in ("sqrt", "exp", "tanh") for mode in MODES[1:]),
    *(f"ct.add(ct.mul(x, y, rounding_mode=R.{mode}), z, rounding_mode=R.{mode})"
      for mode in MODES[1:4]),
    *(f"ct.{name}(x, y, flush_to_zero=True)"
      for name in ("add", "sub", "mul", "truediv", "minimum", "maximum")),
    *(f"ct.{name}(z, flush_to_zero=True)" for name in ("sqrt", "rsqrt", "exp2")),
]  # fmt: skip
PREDICATES = [*(f"x {op} y" for op in ("==", "!=", "<", "<=", ">", ">=")), "ct.isnan(z)"]


def candidates(dtype):
    """(expression, result dtype), including those that cuTile refuses for this dtype."""
    extra = FLOAT_ONLY if "float" in dtype else INTEGER_ONLY
    pairs = [(text, dtype) for text in SAME_DTYPE + extra] + [
        (text, "bool_") for text in PREDICATES
    ]
    for target in [*DTYPES, "tfloat32"]:
        modes = [f", rounding_mode=R.{mode}" for mode in MODES[1:5]]
        for mode in ["", *modes] if "float" in dtype and "float" in target else [""]:
            if target != dtype:
                pairs.append((f"ct.astype(z, ct.{target}{mode})", target.removeprefix("t")))
    return pairs


def inputs(dtype):
    rng, edges = np.random.default_rng(0), edge_values(numpy_dtype(dtype))
    size = numpy_dtype(dtype).itemsize

    def random(count):
        bits = np.frombuffer(rng.bytes(count * size), numpy_dtype(dtype))
        if dtype == "bool_":
            return bits.view(np.uint8) > 127
        if "float" not in dtype:
            return bits
        moderate = rng.standard_normal(count) * 10.0 ** rng.integers(-2, 3, count)
        return np.where(np.arange(count) % 4 == 0, bits, moderate.astype(numpy_dtype(dtype)))

    rest = LENGTH - len(edges) ** 2
    x, y = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    z = np.resize(np.concatenate([edges, random(256 - len(edges))]), LENGTH)
    return [np.concatenate([x, random(rest)]), np.concatenate([y, random(rest)]), z]


def build(dtype, pairs):
    results = list(dict.fromkeys(result for _, result in pairs))
    lines = [
        f"def kernel(xs, ys, zs, {', '.join(f'to_{result}' for result in results)}):",
        *(f"    {name} = ct.load({name}s, (0,), ({LENGTH},))" for name in "xyz"),
        f"    lane = ct.arange({LENGTH}, dtype=ct.int32)",
    ]
    if "int" in dtype:  # division by zero and INT_MIN // -1 are undefined
        lines.append("    divisor = ct.where((y == 0) | (y + 1 == 0), y * 0 + 3, y)")
    outputs, rows = [], dict.fromkeys(results, 0)
    for text, result in pairs:
        tile = f"ct.astype({text}, ct.{result})[None, :]"
        lines.append(f"    ct.store(to_{result}, ({rows[result]}, 0), {tile}, allow_tma=False)")
        outputs.append((3 + results.index(result), rows[result], text))
        rows[result] += 1
    arrays = inputs(dtype) + [np.zeros((rows[r], LENGTH), numpy_dtype(r)) for r in results]
    return Case(
        f"edges-{dtype}", "\n".join(lines) + "\n", (1,), arrays, ["a"] * len(arrays), outputs
    )


def is_accepted(dtype, pair):
    case = build(dtype, [pair])
    try:
        with tilekit.backend("reference", target="sm_90"):
            kernel_from(case.source)[1].warmup(*case.arguments()[1])
    except (ct.TileError, tilekit.TilekitError):
        return False
    return True


def cases_for(dtype):
    accepted = [pair for pair in candidates(dtype) if is_accepted(dtype, pair)]
    cases = [build(dtype, accepted[start : start + 24]) for start in range(0, len(accepted), 24)]
    for number, case in enumerate(cases):
        case.name += f"-{number}"
    return cases
