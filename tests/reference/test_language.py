"""What ops compute, against NumPy or known values, on both backends."""

from typing import Annotated

import cuda.tile as ct
import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

import tilekit
from hardware.cases import kernel_from
from small_kernels import ZERO, Int
from tilekit import tile_kernel

pytestmark = pytest.mark.usefixtures("tilekit_backend")
rng = np.random.default_rng(0)
NAN, INF = float("nan"), float("inf")


def apply(expression, shape=None, dtype=None, **names):
    """The value of an expression in a kernel. The arrays among `names` are loaded whole."""
    arrays = {name: value for name, value in names.items() if isinstance(value, np.ndarray)}
    first = next(iter(arrays.values()))
    out = np.zeros(first.shape if shape is None else shape, dtype or first.dtype)
    lines = [
        f"def kernel({', '.join(arrays)}, out):",
        *(f"{name} = ct.load({name}, {(0,) * a.ndim}, {a.shape})" for name, a in arrays.items()),
        f"ct.store(out, {(0,) * out.ndim}, {expression})\n",
    ]
    kernel_from("\n    ".join(lines), **names)[1](*arrays.values(), out)
    return out


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def test_bfloat16_arithmetic_and_rounding():
    assert apply("x + 2.0", x=f32(2.5).astype(bfloat16)) == 4.5
    halfway = f32(1.00390625, 1.01171875)
    rounded = apply("x.astype(ct.bfloat16)", x=halfway, dtype=bfloat16)
    assert rounded.tolist() == [1.0, 1.015625]


X, Y = i32(-7, 5, 6, 0), i32(2, 5, 3, 1)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("ct.bitwise_or(ct.bitwise_and(x, y), ct.bitwise_not(x))", X & Y | ~X),
        ("ct.bitwise_xor(ct.bitwise_lshift(x, y), ct.bitwise_rshift(x, y))", X << Y ^ X >> Y),
        ("ct.floordiv(x, y) * 10 + ct.mod(x, y)", X // Y * 10 + X % Y),
        ("ct.divmod(x, y)[0] * 10 + ct.divmod(x, y)[1]", X // Y * 10 + X % Y),
        ("ct.abs(ct.negative(x)) + ct.prod(y)", abs(X) + 30),
        ("ct.equal(x, y) * 4 + ct.less(x, y) * 2 + ct.greater(x, y)", [2, 4, 1, 2]),
        ("ct.not_equal(x, y) * 4 + ct.less_equal(x, y) * 2 + ct.greater_equal(x, y)", [6, 3, 5, 6]),
        (
            "ct.sum(ct.matmul(ct.expand_dims(x + 0.0, 1), y[None, :] + 0.0), 1).astype(x.dtype)",
            X * 11,
        ),
        ("x + ct.sum(x, keepdims=True).item() + ct.ensure_constant(x.ndim)", X + 5),
        ("ct.transpose(x.reshape((2, 2))).permute((1, 0)).reshape((4,))", X),
        ("x.insert((1,), y.extract((0,), (2,)))", [-7, 5, 2, 5]),
    ],
)
def test_functions_by_name(expression, expected):
    assert_array_equal(apply(expression, x=X, y=Y), expected)


def test_compile_time_helpers_and_view_attributes():
    listed = Annotated[list, ct.ListAnnotation(element=ct.IndexedWithInt64)]

    @tile_kernel
    def describe(arrays: listed, out):
        ct.static_assert(out.ndim == 1)
        if out.dtype != ct.int64:
            raise ct.static_exception(TypeError("int64 is due"))
        view = arrays[0].tiled_view((4,), traversal_steps=(2,))
        facts = view.tile_shape[0] * 10 + view.traversal_steps[0]
        ct.store(out, (0,), arrays[0].strides[0] * 100 + facts)

    describe[1]([np.zeros(9)[::3]], out := np.zeros(1, np.int64))
    assert out[0] == 342
    with pytest.raises(ct.StaticException, match="int64 is due"):
        describe[1]([np.zeros(9)], np.zeros(1))


def test_an_array_built_from_a_pointer():
    @tile_kernel
    def diagonal(x, out):
        view = ct.Array.from_foreign(x.foreign_pointer, (3,), (x.strides[0] + 1,))
        target = ct.Array.from_foreign(out.foreign_pointer, out.shape, out.strides)
        ct.store(target, (0,), ct.load(view, (0,), (ct.static_eval(2**2),)))

    with tilekit.sanitize():
        diagonal[1](np.arange(15).reshape(3, 5)[:, :3], out := np.zeros(3, np.int64))
    assert out.tolist() == [0, 6, 12]


def test_zero_dimensional_arrays():
    @tile_kernel
    def bump(x, out, n):
        for _ in range(n):
            ct.store(out, (), ct.load(out, (), ()) + ct.gather(x, ()))
        ct.atomic_add(
            x,
            (),
            ct.load(
                out, (), (), memory_order=ct.MemoryOrder.ACQUIRE, memory_scope=ct.MemoryScope.DEVICE
            ),
        )

    bump[1](x := np.array(2, np.int32), out := np.array(1, np.int32), 16)
    assert (x, out) == (35, 33)


def test_floor_division_of_constants_scalars_and_tiles():
    @tile_kernel
    def divide(x, n, out):
        tile = ct.load(x, (0,), ())
        results = (-7 // 2, -7 % 2, n // 2, n % 2, tile // 2, tile % 2)
        for position, value in ct.static_iter(enumerate(results)):
            ct.store(out, (position,), value)

    out = np.zeros(6, np.int32)
    divide[1](i32(-7), -7, out)
    assert out.tolist() == [-4, 1] * 3


def test_reductions_and_nan():
    assert np.isnan(apply("ct.sum(x)", x=f32(1, NAN, 2, 3), shape=()))
    assert apply("ct.max(x)", x=f32(NAN, 6, 8, 1), shape=()) == 8
    assert apply("ct.argmax(x)", x=f32(NAN, 6, 8, 1), shape=(), dtype=np.int32) == 2
    assert np.isnan(apply("ct.min(x, propagate_nan=True)", x=f32(NAN, 6), shape=()))


def test_fused_multiply_add_rounds_once():
    x = f32(1 + 2**-12)
    assert apply("x * x - z", x=x, z=f32(1 + 2 ** (-11))) == 2**-24
    x = np.array([1 + 2**-30])
    assert apply("x * x - z", x=x, z=np.array([1 + 2 ** (-29)])) == 2**-60


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_float_sums_and_scans_stay_within_the_bound(dtype, axis):
    x = rng.standard_normal((32, 64)).astype(dtype)
    exact, eps = x.astype(np.longdouble if dtype is np.float64 else float), float(finfo(dtype).eps)
    bound = x.shape[axis] * eps * np.abs(exact).sum(axis, keepdims=True)
    total = apply("ct.sum(x, axis, keepdims=True)", x=x, axis=axis, shape=bound.shape)
    assert (np.abs(total.astype(float) - exact.sum(axis, keepdims=True)) <= bound).all()
    running = apply("ct.cumsum(x, axis)", x=x, axis=axis)
    assert (np.abs(running.astype(float) - exact.cumsum(axis)) <= bound).all()


def test_custom_reduce_and_scan_bodies():
    def compose(a0, b0, a1, b1):  # affine maps: associative and not commutative
        return a0 * a1, b0 * a1 + b1

    a, b = rng.integers(-2, 3, (2, 4, 16), np.int32)
    expected = np.zeros_like(b)
    for column in range(16):
        expected[:, column] = expected[:, column - 1] * a[:, column] * (column > 0) + b[:, column]
    assert_array_equal(
        apply("ct.scan((a, b), 1, compose, (1, 0))[1]", a=a, b=b, compose=compose), expected
    )
    bits = apply("ct.reduce(a, 0, lambda p, q: (p | q) & -1, 0)", a=a, shape=(16,))
    assert_array_equal(bits, np.bitwise_or.reduce(a))
    backwards = apply("ct.cumprod(a, 1, reverse=True)", a=a)
    assert_array_equal(backwards, a[:, ::-1].cumprod(1)[:, ::-1])


def test_a_reduce_body_reads_a_value_of_its_block():
    @tile_kernel
    def capped(out):
        cap = ct.bid(0) * 10
        lanes = ct.arange(8, dtype=ct.int32).reshape((2, 4))
        ct.store(out, (ct.bid(0),), ct.reduce(lanes, 1, lambda p, q: min(p + q, cap), 0))

    out = np.zeros(8, np.int32)
    capped[4](out)
    assert out.tolist() == [0, 0, 6, 10, 6, 20, 6, 22]


@pytest.mark.parametrize(
    "dtype", [bfloat16, np.float16, np.float32, np.float64, float8_e4m3fn, float8_e5m2, np.int8]
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_mma_of_small_integers_is_exact(dtype, batch):
    x, y = rng.integers(-2, 3, (2, *batch, 32, 32))
    wide = {np.int8: np.int32, np.float64: np.float64}.get(dtype, np.float32)
    result = apply(
        "ct.mma(x, y, acc)", acc=np.ones(x.shape, wide), x=x.astype(dtype), y=y.astype(dtype)
    )
    assert_array_equal(result, x @ y + 1)


def test_integer_mma_reads_signs_and_saturates():
    x, y = np.full((128, 32), 200, np.uint8), np.full((32, 128), -100, np.int8)
    acc = np.zeros((128, 128), np.int32)
    acc[0] = -(2**31) + 5
    result = apply("ct.mma(x, y, acc)", acc=acc, x=x, y=y)
    assert result[:2, 0].tolist() == [-(2**31), -640000]


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32])
def test_float_mma_stays_within_the_bound(dtype):
    x, y = rng.standard_normal((2, 64, 64)).astype(dtype)
    result = apply("ct.mma(x, y, acc)", acc=np.zeros((64, 64), np.float32), x=x, y=y)
    x, y = x.astype(float), y.astype(float)
    assert (np.abs(result - x @ y) <= 64 * 2.0**-23 * (np.abs(x) @ np.abs(y))).all()


def test_shape_ops():
    x = np.arange(64, dtype=np.int16).reshape(2, 4, 8)
    moved = apply("ct.permute(x, (2, 0, 1)).reshape((16, 4))", x=x, shape=(16, 4))
    assert_array_equal(moved, x.transpose(2, 0, 1).reshape(16, 4))
    joined = apply("ct.cat((x, ct.ones((2, 4, 8), ct.int16)), 1)", x=x, shape=(2, 8, 8))
    assert_array_equal(joined, np.concatenate([x, np.ones_like(x)], 1))
    swapped = apply("ct.insert(x, (0, 1, 0), ct.extract(x, (1, 0, 1), (1, 2, 4)))", x=x)
    x[:1, 2:, :4] = x[1:, :2, 4:]
    assert_array_equal(swapped, x)


def test_literal_tiles():
    bits = (True, False, False, True, True, False, True, False) * 2
    chosen = apply(
        "ct.where(ct.astile(bits, dtype=ct.bool_), x, 0)", x=np.ones(16, np.int8), bits=bits
    )
    assert chosen.tolist() == list(bits)
    literal = apply("x + ct.astile((1.5, -3.0), dtype=ct.tfloat32).astype(x.dtype)", x=f32(0, 0))
    assert literal.tolist() == [1.5, -3.0]


def test_pack_unpack_and_bitcast():
    x = f32(1, -2, 0.1, INF)
    packed = apply("ct.pack_to_bytes(x)", x=x, shape=(16,), dtype=np.uint8)
    assert_array_equal(packed, x.view(np.uint8))
    halves = apply("ct.unpack_from_bytes(x, ct.int16)", x=packed, shape=(8,), dtype=np.int16)
    assert_array_equal(halves, x.view(np.int16))
    assert_array_equal(apply("ct.bitcast(x, ct.uint32)", x=x, dtype="u4"), x.view("u4"))


@pytest.mark.parametrize(
    ("mode", "value"),
    [("ZERO", 0.0), ("NEG_ZERO", -0.0), ("NAN", NAN), ("POS_INF", INF), ("NEG_INF", -INF)],
)
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_padding_modes(mode, value, dtype):
    @tile_kernel
    def pad(x, out, MODE: ct.Constant):
        ct.store(out, (0, 0), ct.load(x, (1, 1), (2, 4), padding_mode=MODE))

    out = np.ones((2, 4), dtype)
    pad[1](np.full((3, 6), 7, dtype), out, ct.PaddingMode[mode])
    assert str(out.astype(float).tolist()) == str([[7.0, 7.0, value, value], [value] * 4])


def test_gather_never_wraps_and_scatter_drops_what_is_outside():
    @tile_kernel
    def move(x, indices, gathered, scattered):
        index = ct.load(indices, (0,), (4,))
        ct.store(gathered, (0,), ct.gather(x, index))
        ct.scatter(scattered, index, 1 + ct.arange(4, dtype=ct.int32))

    gathered, scattered = np.ones(4, np.int32), np.zeros(3, np.int32)
    move[1](i32(10, 20, 30), i32(-1, 0, 3, 2), gathered, scattered)
    assert (gathered.tolist(), scattered.tolist()) == ([0, 10, 0, 30], [2, 0, 4])


@pytest.mark.parametrize("width", [16, 13])
@pytest.mark.parametrize("style", ["gather", "advanced", "raw"])
def test_row_gathers_and_scatters(style, width):
    @tile_kernel
    def move(x, rows, out, back, STYLE: ct.Constant):
        row, column = ct.load(rows, (ct.bid(0),), (16,)), ct.arange(16, dtype=ct.int32)[None, :]
        if STYLE == "gather":
            tile = ct.gather(x, (row[:, None], column))
            ct.scatter(back, (row[:, None], column), tile)
        elif STYLE == "advanced":
            tile = ct.load_advanced_indexing(x, (row, ct.Slice(0, 16)), padding_mode=ZERO)
            ct.store_advanced_indexing(back, (row, ct.Slice(0, 16)), tile)
        else:
            valid = ((row >= 0) & (row < x.shape[0]))[:, None] & (column < x.shape[1])
            offsets = (row.astype(ct.int64) * x.shape[1])[:, None] + column
            tile = x.get_raw_memory().load_offset(offsets, mask=valid)
            back.get_raw_memory().store_offset(offsets, tile, mask=valid)
        ct.store(out, (ct.bid(0), 0), tile)

    x = rng.random((60, width), np.float32)
    rows = rng.permutation(np.arange(-2, 62, dtype=np.int32))
    out, back = np.ones((64, width), np.float32), np.zeros_like(x)
    move[4](x, rows, out, back, style)
    assert_array_equal(out, np.where(((rows >= 0) & (rows < 60))[:, None], x[rows % 60], 0))
    assert_array_equal(back, x)


def test_advanced_indexing_along_the_last_axis():
    @tile_kernel
    def columns(x, out):
        index = ct.arange(4, dtype=ct.int32) * 2 + ct.bid(0)
        tile = ct.load_advanced_indexing(x, (ct.Slice(ct.bid(0), 2), index), padding_mode=ZERO)
        ct.store(out, (ct.bid(0), 0), tile)

    x, out = np.arange(24, dtype=np.int32).reshape(3, 8), np.zeros((4, 4), np.int32)
    columns[2](x, out)
    assert_array_equal(out, np.concatenate([x[:2, ::2], x[1:, 1::2]]))


def test_slices_strided_views_and_tile_counts():
    @tile_kernel
    def windows(x, bounds, out):
        i = ct.bid(0)
        part = x.slice(0, ct.load(bounds, (i,), ()), ct.load(bounds, (i + 1,), ()))
        view = part.tiled_view((4,), padding_mode=ZERO, traversal_steps=(2,))
        total = ct.num_tiles(part, 0, (4,)) * 1000
        for tile in range(view.num_tiles(0)):
            total += ct.sum(view.load((tile,)))
        ct.store(out, (i,), total)

    x, bounds, out = np.arange(20, dtype=np.int32), i32(0, 3, 3, 12, 20), np.zeros(4, np.int32)
    windows[4](x, bounds, out)
    assert out.tolist() == [
        -(-len(part) // 4) * 1000 + part.sum() + part[2:].sum()
        for part in np.split(x, bounds[1:-1])
    ]


def test_a_load_is_a_copy():
    @tile_kernel
    def swap(x, same):
        first, second = ct.load(x, (0,), (2,)), ct.load(same, (1,), (2,))
        ct.store(same, (0,), second)
        ct.store(same, (1,), first)

    x = i32(1, 2, 3, 4)
    swap[1](x, x)
    assert x.tolist() == [3, 4, 1, 2]


def test_atomic_add_with_duplicates_and_old_values():
    @tile_kernel
    def count(indices, counts, old):
        ct.store(old, (0,), ct.atomic_add(counts, ct.load(indices, (0,), (4,)), 1))

    counts, old = np.zeros(4, np.int32), np.zeros(4, np.int32)
    count[1](i32(0, 1, 1, 3), counts, old)
    assert counts.tolist() == [1, 2, 0, 1]
    count[1](i32(0, 0, 0, 0), counts := i32(10), old)
    assert (sorted(old), counts[0]) == ([10, 11, 12, 13], 14)


@pytest.mark.parametrize("cells", [2, 200])
@pytest.mark.parametrize(
    ("name", "ufunc", "dtype"),
    [
        *[("add", np.add, dtype) for dtype in (np.int64, np.float16, np.float32, np.float64)],
        *[("max", np.maximum, dtype) for dtype in (np.int32, np.uint32)],
        *[("min", np.minimum, dtype) for dtype in (np.int64, np.uint64)],
        ("and", np.bitwise_and, np.int32),
        ("or", np.bitwise_or, np.int32),
        ("xor", np.bitwise_xor, np.int64),
    ],
)
def test_every_atomic_through_pointers_and_views(name, ufunc, dtype, cells):
    atomic = getattr(ct, f"atomic_{name}")
    atomic_store = getattr(ct.TiledView, f"atomic_store_{name}")

    @tile_kernel
    def update(indices, values, scattered, tiled):
        value = ct.load(values, (ct.bid(0),), (32,))
        atomic(scattered, ct.load(indices, (ct.bid(0),), (32,)), value)
        atomic_store(tiled.tiled_view((32,)), (0,), value)

    indices, values = rng.integers(0, cells, 256, np.int32), rng.integers(-8, 8, 256).astype(dtype)
    scattered, tiled = np.full(cells, 5, dtype), np.full(30, 5, dtype)
    expected = scattered.copy()
    ufunc.at(expected, indices, values)
    update[8](indices, values, scattered, tiled)
    assert_array_equal(scattered, expected)
    assert_array_equal(tiled, ufunc(ufunc.reduce(values.reshape(8, 32))[:30], dtype(5)))


@pytest.mark.parametrize("lanes", [4, 64])
def test_exchange_and_compare_and_swap(lanes):
    @tile_kernel
    def contend(cells, old, LANES: Int):
        mine, first = ct.arange(LANES, dtype=ct.int32) + 1, ct.zeros((LANES,), ct.int32)
        ct.store(old, (0,), ct.atomic_xchg(cells, first, mine))
        ct.store(old, (1,), ct.atomic_cas(cells, first + 1, 0, mine))

    cells, old = np.zeros(2, np.int32), np.zeros(2 * lanes, np.int32)
    contend[1](cells, old, lanes)
    assert sorted([*old[:lanes], cells[0]]) == list(range(lanes + 1))
    assert sorted(old[lanes:]) == [0] + [cells[1]] * (lanes - 1)


def test_divergent_control_flow():
    @tile_kernel
    def collatz(out):
        n, steps = ct.bid(0) + ct.num_blocks(0) * (ct.bid(1) + 3 * ct.bid(2)), 0
        cell = n
        if n == 0:
            return
        while n != 1:
            steps += 1
            if n % 2 == 0:
                n //= 2
                continue
            n = 3 * n + 1
            if steps > 50:
                break
        ct.store(out, (cell,), steps)

    def steps(n, done=0):
        if n == 1:
            return done
        if n % 2 and done >= 50:
            return done + 1
        return steps(3 * n + 1 if n % 2 else n // 2, done + 1)

    out = np.full(60, -1, np.int32)
    collatz[10, 3, 2](out)
    assert out.tolist() == [-1] + [steps(n) for n in range(1, 60)]


@pytest.mark.parametrize(("mode", "value"), [("POS_INF", np.inf), ("NEG_INF", -np.inf)])
def test_infinite_padding_needs_a_type_with_an_infinity(mode, value, tilekit_backend):
    kernel = kernel_from(
        "def kernel(x, out):\n"
        f"    tile = ct.load(x, (0,), (16,), padding_mode=ct.PaddingMode.{mode})\n"
        "    ct.store(out, (0,), tile.astype(ct.float32))\n"
    )
    kernel[1](np.ones(13, float8_e5m2), out := np.zeros(16, np.float32))
    assert out.tolist() == [1] * 13 + [value] * 3
    with pytest.raises(tilekit.TilekitError, match=r"(?s)f8E4M3FN has no \w+_inf.*line 4"):
        kernel[1](np.ones(13, float8_e4m3fn), out)


@pytest.mark.parametrize(
    ("dtype", "top", "sign"),
    [
        (np.int32, 30, 1),
        (np.int64, 40, 1),
        (np.int64, 60, 1),
        (np.int64, 62, -1),
        (np.uint64, 63, 1),
    ],
)
def test_wide_integers_round_once(dtype, top, sign, tilekit_backend):
    @tile_kernel
    def convert(x, out):
        ct.store(out, (0,), ct.load(x, (0,), (4,)).astype(out.dtype))

    step = 2 ** (top - 7)
    offsets = [step // 2 - 1, step // 2, step // 2 + 1, 3 * step // 2 - 1]
    convert[1](
        np.array([sign * (2**top + o) for o in offsets], dtype), out := np.zeros(4, bfloat16)
    )
    assert [int(float(x)) for x in out] == [sign * (2**top + o) for o in (0, 0, step, step)]


def test_a_tile_from_a_read_only_view_of_an_output_keeps_its_values(tilekit_backend):
    @tile_kernel
    def swap(source, target, old):
        tile = ct.load(source, (0,), (16,))
        ct.store(target, (0,), ct.zeros((16,), ct.int32))
        ct.store(old, (0,), tile)

    target, old = np.ones(16, np.int32), np.zeros(16, np.int32)
    (source := target.view()).flags.writeable = False
    swap[1](source, target, old)
    assert old.all() and not target.any()
