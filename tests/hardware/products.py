"""Matrix products for Hypothesis to generate: shapes, dtypes, surroundings and edge values."""

import hashlib
import math
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

import tilekit
from tilekit.arrays.dtypes import numpy_dtype

from .cases import kernel_from

FP8 = "float8_e4m3fn", "float8_e5m2"
TYPES = [
    *((name, acc) for name in ("float16", *FP8) for acc in ("float32", "float16")),
    *((name, "float32") for name in ("bfloat16", "bfloat16", "tfloat32", "float32", *FP8)),
    ("float64", "float64"),
    ("int8", "int32"),
    ("uint8", "int32"),
]
FORMS = "plain", "loop", "transposed", "computed", "chained", "operator"
VALUES = "normal", "positive", "wide", "any", "tiny", "huge", "sparse", "cancelling", "special"
BLOCKS, STEPS = 2, 3


class Kernel(NamedTuple):
    dtype: str
    acc: str
    batch: int
    """0 for two-dimensional tiles."""
    m: int
    n: int
    k: int
    form: str = "plain"
    fast: bool = False
    warps: int | None = None
    ctas: int | None = None

    def source(self):
        lead, zero = ((self.batch,), "0, ") if self.batch else ((), "")
        cast = ".astype(ct.tfloat32)" if self.dtype == "tfloat32" else ""
        order = f", order={(0, 2, 1) if self.batch else (1, 0)}"
        a, b, order = ("at", "bt", order) if self.form == "transposed" else ("a", "b", "")
        fast = ", use_fast_acc=True" * self.fast
        product = {
            "computed": f"ct.mma(ct.where(k < 9, x, ct.zeros(x.shape, x.dtype)), y, z{fast})",
            "operator": "z + (x @ y).astype(z.dtype)",
        }.get(self.form, f"ct.mma(x, y, z{fast})")
        step = [
            f"x = ct.load({a}, ({zero}i, k), {(*lead, self.m, self.k)}{order}){cast}",
            f"y = ct.load({b}, ({zero}k, 0), {(*lead, self.k, self.n)}{order}){cast}",
            f"z = {product}",
        ]
        loop = ["for k in range(steps):", *(f"    {line}" for line in step)]
        again = [
            f"w = ct.zeros({(*lead, self.m, self.k)}, z.dtype)",
            f"w = ct.mma(z.astype(x.dtype), ct.transpose(y, -1, -2), w{fast})",
            f"ct.store(second, ({zero}i, 0), w)",
        ]
        lines = [
            "def kernel(a, b, at, bt, c, out, second, steps):",
            "i = ct.bid(0)",
            f"z = ct.load(c, ({zero}i, 0), {(*lead, self.m, self.n)})",
            *(loop if self.form == "loop" else ["k = steps - 1", *step]),
            f"ct.store(out, ({zero}i, 0), z)",
            *(again if self.form == "chained" else []),
        ]
        return "\n    ".join(lines) + "\n"

    def build(self):
        function = kernel_from(self.source()).__wrapped__
        return tilekit.tile_kernel(function, num_worker_warps=self.warps, num_ctas=self.ctas)


@st.composite
def kernels(draw):
    dtype, acc = draw(st.sampled_from(TYPES))
    batch = draw(st.sampled_from([0] * 8 + [1, 2, 4]))
    m = draw(st.sampled_from([64, 16, 32, 128, 64, 8, 1, 64, 16]))
    n = draw(st.sampled_from([32, 8, 16, 64, 128, 4, 1, 16, 32]))
    k = draw(st.sampled_from([32, 16, 64, 8, 128, 256, 4, 1, 2, 32, 64]))
    # Without tensor cores a large product takes long to compile.
    is_plain = dtype in ("float32", "float64") or m < 16 or n < 8
    most = 2**15 if is_plain else 2**18 if dtype == "tfloat32" or batch else 2**20
    while max(batch, 1) * m * n * k > most:
        m, n, k = (m, n, k // 2) if k >= max(m, n) else (m // 2, n, k) if m > n else (m, n // 2, k)
    form = draw(st.sampled_from(FORMS[:4] if acc == "int32" else FORMS))
    fast = dtype in FP8 and form != "operator" and draw(st.booleans())
    options = [(None, None)] * 7 + [(4, None), (8, None), (8, None), (None, 2)]
    return Kernel(dtype, acc, batch, m, n, k, form, fast, *draw(st.sampled_from(options)))


def inputs(kernel, values, seed):
    """From a hash, since NumPy does not promise the same random numbers for ever."""
    lead, steps = (kernel.batch,) * bool(kernel.batch), STEPS if kernel.form == "loop" else 1
    rows, depth = BLOCKS * kernel.m, steps * kernel.k
    stored = numpy_dtype("float32" if kernel.dtype == "tfloat32" else kernel.dtype)
    acc = numpy_dtype(kernel.acc)

    def array(name, shape, dtype, result=None):
        data = hashlib.shake_256(f"{seed} {name}".encode()).digest(32 * math.prod(shape))
        uniform = (np.frombuffer(data, "<u8") >> 11).reshape(4, *shape) / 2**53
        return (_integers if acc.kind == "i" else _floats)(uniform, values, dtype, result)

    a = array("a", (*lead, rows, depth), stored, acc)
    b = array("b", (*lead, depth, kernel.n), stored, acc)
    c = array("c", (*lead, rows, kernel.n), acc)
    if values == "cancelling" and depth > 1 and acc.kind != "i":
        a[..., 1::2], b[..., 1::2, :] = -a[..., :-1:2], b[..., :-1:2, :]
    second = np.zeros((*lead, rows, kernel.k), acc)
    return a, b, a.mT.copy(), b.mT.copy(), c, np.zeros_like(c), second, steps


def _floats(uniform, values, dtype, result):
    """A factor is told its product's `result` type, whose limits the product should reach."""
    fraction, height, sign, luck = uniform
    is_factor = result is not None
    own, limits = ml_dtypes.finfo(dtype), ml_dtypes.finfo(result if is_factor else dtype)
    share = 1 + is_factor
    least, tiny = own.minexp - own.nmant, max(own.minexp, limits.minexp // share)
    huge = min(own.maxexp, limits.maxexp // share - is_factor)
    low, high = {
        "wide": (max(least, -12), 5),
        "any": (least, own.maxexp),
        "tiny": (max(least - 1, tiny - min(limits.nmant, 24) // share), tiny - is_factor),
        "huge": (huge - 3, huge),
        "sparse": (least, 5),
    }.get(values, (-3, 2))
    numbers = np.ldexp(1 + fraction, np.floor(low + height * (high - low)).astype(int))
    numbers = np.minimum(numbers, float(own.max))
    if values == "sparse" or (values in ("tiny", "cancelling") and not is_factor):
        numbers[luck < 0.7] = 0
    if values == "special":
        rare = 0.2 / math.sqrt(numbers.size / BLOCKS)
        numbers[luck < 0.1] = 0
        numbers[luck < 2 * rare] = float(own.max) if "e4m3" in dtype.name else np.inf
        numbers[luck < rare / 2] = np.nan
    numbers = numbers if values == "positive" else np.copysign(numbers, sign - 0.5)
    # Some releases of ml_dtypes round float64 twice on the way to bfloat16, so all are made to.
    return (numbers.astype(np.float32) if dtype.name == "bfloat16" else numbers).astype(dtype)


def _integers(uniform, values, dtype, result):
    fraction, height, sign, _ = uniform
    limits = np.iinfo(dtype)
    if result is not None or values in ("normal", "any"):
        least = 0 if values == "positive" else limits.min
        return np.floor(least + fraction * (limits.max + 1.0 - least)).astype(dtype)
    margin = np.floor(fraction * 2 ** np.floor(10 + 10 * height))
    return np.where(sign < 0.5, limits.min + margin, limits.max - margin).astype(dtype)


def run(built, arguments, backend):
    """The results, and whether exact_mma vouches for them."""
    arguments = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    with (
        warnings.catch_warnings(record=True) as caught,
        tilekit.backend(backend),
        tilekit.exact_mma("sm_90"),
    ):
        warnings.simplefilter("always")
        built[BLOCKS](*arguments)
    is_modelled = not any("exact_mma" in str(warning.message) for warning in caught)
    return np.concatenate([result.ravel() for result in arguments[5:7]]), is_modelled


def digest(result):
    """The sign and payload of a NaN are unspecified."""
    if result.dtype.kind == "f":
        result = np.where(np.isnan(result), np.nan, result).astype(result.dtype)
    return hashlib.sha256(result.tobytes()).hexdigest()[:12]
