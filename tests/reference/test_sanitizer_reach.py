"""Where the sanitizer draws the line between a bug and a harmless look-alike."""

import cuda.tile as ct
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import tilekit
from emulated import without_real_cupy
from gallery import ZERO, ints, lanes, ones
from tilekit import tile_kernel
from tilekit.emulation import plain_cutile_on_cpu


def findings_of(kernel, grid, *args, seed=None):
    with tilekit.schedule(seed), tilekit.sanitize(keep_going=True) as findings:
        kernel[grid](*args)
    return findings


def kinds_of(*launch, **options):
    return [finding.kind for finding in findings_of(*launch, **options)]


@tile_kernel
def embed(ids, table, out, HOW: ct.Constant[str]):
    index = ct.load(ids, (0,), (8,))
    if ct.static_eval(HOW == "checked"):
        found = ct.gather(table, (index, 0))
    elif ct.static_eval(HOW == "rows"):
        rows = ct.load_advanced_indexing(table, (index, ct.Slice(0, 2)), padding_mode=ZERO)
        found = ct.sum(rows, 1)
    else:
        if ct.static_eval(HOW == "clipped"):
            index = ct.minimum(ct.maximum(index, 0), table.shape[0] - 1)
        elif ct.static_eval(HOW == "modulo"):
            index = index % table.shape[0]
        elif ct.static_eval(HOW == "floored"):
            index = ct.maximum(index, 0)
        found = ct.gather(table, (index, 0), check_bounds=False)
    ct.store(out, (0,), found)


@pytest.mark.parametrize("how", ["checked", "rows", "clipped", "modulo"])
def test_padding_as_a_safe_index_matters_only_if_its_result_does(how):
    assert kinds_of(embed, 1, ints(1, 2, 3), ones(20, 2), ones(3), how) == []
    (finding,) = findings_of(embed, 1, ints(1, 2, 3), ones(20, 2), ones(4), how)
    assert (finding.kind, finding.argument, finding.index) == ("undefined-value", "out", (3,))


def test_an_index_clipped_at_one_end_is_not_safe():
    (finding,) = findings_of(embed, 1, ints(1, 2, 3), ones(20, 2), ones(3), "floored")
    assert "reaches an address" in finding.message


@pytest.mark.parametrize("left", [True, False])
def test_an_integer_zero_cancels_padding_in_a_product(left):
    @tile_kernel
    def product(a, b, out, LEFT: ct.Constant[bool]):
        undetermined = ct.PaddingMode.UNDETERMINED
        x = ct.load(a, (0, 0), (16, 16), padding_mode=ZERO if LEFT else undetermined)
        y = ct.load(b, (0, 0), (16, 16), padding_mode=undetermined if LEFT else ZERO)
        ct.store(out, (0, 0), ct.mma(x, y, ct.zeros((16, 16), ct.int32)))

    def kinds(columns, rows):
        arrays = np.ones((16, columns), "i1"), np.ones((rows, 16), "i1"), np.ones((16, 16), "i4")
        return kinds_of(product, 1, *arrays, left)

    assert kinds(13, 13) == []
    assert kinds(*(14, 13) if left else (13, 14)) == ["undefined-value"]


def test_unsigned_arithmetic_that_is_meant_to_wrap():
    @tile_kernel
    def meant(x, out):
        i = ct.arange(8, dtype=ct.uint32)
        stencil = ct.gather(x, i - 1) + ct.gather(x, i - 1 + i % 2 + 1)
        ct.scatter(out, i, stencil, mask=(i - 2 < 4) | (i * 2654435761 < 1 << 30))

    @tile_kernel
    def unmeant(x, count):
        last = ct.load(count, (0,), ()) - 1
        i = ct.arange(8, dtype=ct.uint32)
        ct.scatter(x, i, 0.0, mask=i < last)

    assert kinds_of(meant, 1, ones(8), ones(8)) == []
    assert kinds_of(unmeant, 1, ones(8), np.uint32([3])) == []
    assert kinds_of(unmeant, 1, ones(8), np.uint32([0])) == ["overflow"]


def test_a_negative_difference_behind_a_counted_comparison_is_no_overflow():
    @tile_kernel
    def pick(out, a, b):
        ct.scatter(out, ct.astype(a - b > 0, ct.int32), 2.0)

    assert kinds_of(pick, 1, out := ones(2), 3, 5) == [] and out.tolist() == [2, 1]
    assert kinds_of(pick, 1, ones(2), -(2**31), 5) == ["overflow"]


def test_overflow_that_ends_a_while_loop():
    @tile_kernel
    def stride_on(out, step):
        i = step
        while i > 0 and i < 2**31 - 1:
            i += step
        ct.store(out, (0,), i + 0.0)

    assert kinds_of(stride_on, 1, ones(1), 2**30) == ["overflow"]


@pytest.mark.parametrize("bounds", [(40, -1, -8), (0, 8, -1), (0, 8, 0), (3, 3, 0)])
@pytest.mark.parametrize("leaves", [False, True])
def test_a_step_that_is_not_positive(bounds, leaves):
    @tile_kernel
    def walk(out, start, stop, step, LEAVES: ct.Constant[bool]):
        total = 0
        for i in range(start, stop, step):
            total += i
            if LEAVES and total > 100:
                break
        ct.store(out, (0,), total)

    assert kinds_of(walk, 1, ints(0), 0, 8, 3, leaves) == []
    (finding,) = findings_of(walk, 1, ints(0), *bounds, leaves)
    assert finding.kind == "assumption" and f"step {bounds[2]}," in finding.message


def test_a_store_through_a_zero_stride():
    @tile_kernel
    def spread(out, slope):
        ct.store(out, (0,), lanes(16) * slope)

    out = as_strided(ints(0), (16,), (0,))
    assert kinds_of(spread, 1, out, 0) == []
    (finding,) = findings_of(spread, 1, out, 1)
    assert finding.kind == "race" and "different values" in finding.message


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_a_race_says_when_its_values_were_equal(seed):
    @tile_kernel
    def same(out, odd_one):
        ct.store(out, (0,), ct.where(lanes(16) == 9, ct.bid(0) != odd_one, True))

    (equal,) = findings_of(same, 8, np.zeros(16, bool), -1, seed=seed)
    assert equal.kind == "race" and "equal values" in equal.message
    (unequal,) = findings_of(same, 8, np.zeros(16, bool), 5, seed=seed)
    assert unequal.index == (9,) and "equal values" not in unequal.message


@pytest.mark.parametrize("seed", [None, 0])
def test_slices_of_slices_and_gathers_from_slices(seed):
    @tile_kernel
    def nested(x, out, start, stop, inner_stop):
        outer = x.slice(1, start, stop)
        inner = outer.slice(1, 1, inner_stop)
        tile = ct.load(inner, (0, 0), (2, 8), padding_mode=ZERO)
        ct.store(out, (ct.bid(0), 0), tile / outer.shape[1])

    @tile_kernel
    def gathered(x, out, start, shift):
        part = x.slice(1, start, start + 4)
        ct.store(out, (ct.bid(0),), ct.gather(part, (0, lanes(4) + shift), check_bounds=False))

    assert kinds_of(nested, 2, ones(2, 16), ones(4, 8), 2, 7, 5, seed=seed) == []
    assert kinds_of(nested, 2, ones(2, 16), ones(4, 8), 2, 7, 6, seed=seed) == ["out-of-bounds"]
    assert kinds_of(gathered, 2, ones(2, 8), ones(8), 4, 0, seed=seed) == []
    for start, shift in [(4, -1), (5, 0), (8, 0)]:
        found = kinds_of(gathered, 2, ones(2, 8), ones(8), start, shift, seed=seed)
        assert found == ["out-of-bounds"]


def test_advanced_indexing_pads_unless_it_misses_altogether():
    @tile_kernel
    def rows(x, out, row, column):
        index = (lanes(4) + row, ct.Slice(column, 4))
        ct.store(out, (0, 0), ct.load_advanced_indexing(x, index, padding_mode=ZERO))

    for row, column in [(-3, 0), (7, 0), (0, -3), (0, 7)]:
        assert kinds_of(rows, 1, ones(8, 8), ones(4, 4), row, column) == []
    for row, column in [(-4, 0), (8, 0), (0, -4), (0, 8)]:
        assert kinds_of(rows, 1, ones(8, 8), ones(4, 4), row, column) == ["out-of-bounds"]


def returns_early(x, i):
    if i >= x.shape[0]:
        return 0.0
    return ct.gather(x, i, check_bounds=False)


def turned_round(x, i):
    if i < x.shape[0]:
        return ct.gather(x, i, check_bounds=False)
    return 0.0


def loads_first(x, i):
    value = ct.gather(x, i, check_bounds=False)
    if i >= x.shape[0]:
        return 0.0
    return value


def test_a_hoisted_load_is_explained_and_its_cure_works():
    def findings(helper):
        @tile_kernel
        def pick(x, out):
            ct.store(out, (ct.bid(0),), helper(x, ct.bid(0)))

        return findings_of(pick, 3, ones(2), ones(3))

    (finding,) = findings(returns_early)
    guard = returns_early.__code__.co_firstlineno + 1
    assert f"hoisted this load above the early `return` under line {guard}" in finding.message
    assert "Turn that test round" in finding.message and findings(turned_round) == []
    assert "hoisted" not in findings(loads_first)[0].message


@tile_kernel
def spill(x, out):
    ct.store(out, (0,), ct.load(x, (0,), (8,)))  # tilekit: allow[undefined-value]


@tile_kernel
def total(x, out):
    ct.store(out, (0,), ct.sum(ct.load(x, (0,), (8,), padding_mode=ZERO)).astype(out.dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_waived_store_is_followed_until_it_is_overwritten(dtype):
    def spoiled():
        memory = np.ones(16, dtype)
        assert kinds_of(spill, 1, np.ones(5, dtype), memory) == []
        return memory

    memory = spoiled()
    assert kinds_of(total, 1, memory[:5], ones(1)) == []
    (finding,) = findings_of(total, 1, memory[4:], ones(1))
    assert finding.kind == "undefined-value" and "kernel spill stored" in finding.message
    memory[5:] = 3
    assert kinds_of(total, 1, memory, ones(1)) == []
    memory = spoiled()
    assert kinds_of(spill, 1, np.ones(8, dtype), memory) == []
    assert kinds_of(total, 1, memory, ones(1)) == []


def test_zeroing_after_a_waived_store_of_zeros_is_no_finding():
    memory = ones(8)
    with tilekit.debug.padding("zero"):
        assert kinds_of(spill, 1, ones(5), memory) == []
    memory[:] = 0
    assert kinds_of(total, 1, memory, ones(1)) == []


@pytest.fixture
def checking(monkeypatch):
    without_real_cupy(monkeypatch)
    with plain_cutile_on_cpu(), tilekit.sanitize(keep_going=True) as findings:
        yield findings


@pytest.mark.parametrize(
    "empty",
    [
        lambda: torch.empty(8, device="cuda"),
        lambda: torch.empty(8).cuda(),
        lambda: torch.empty_like(torch.ones(8, device="cuda", dtype=torch.bfloat16)),
        lambda: torch.ones(1, device="cuda", dtype=torch.int8).new_empty(1 << 16)[-8:],
        lambda: torch.empty_strided((8,), (3,), device="cuda"),
        lambda: __import__("cupy").empty(8, "f4"),
    ],
)
def test_memory_that_nobody_wrote(checking, empty):
    x = empty()
    x[:5] = 1
    total[1](x[:5], out := ones(1))
    assert checking == [] and out[0] == 5
    total[1](empty(), out)
    (finding,) = checking
    assert finding.kind == "uninitialized" and f"at {__file__}:" in finding.message


def test_kernels_and_the_host_define_memory_element_by_element(checking):
    @tile_kernel
    def mark(arrays):
        ct.scatter(arrays[ct.bid(0)], lanes(4) * 2, 1.0)

    first, second = torch.empty(8, device="cuda"), torch.empty(8, device="cuda")
    mark[2]([first, second])
    first[1::2], second.numpy()[1:6:2] = 1, 1
    total[1](first, out := ones(1))
    total[1](second[:7], ones(1))
    assert checking == [] and out[0] == 8
    total[1](second, out)
    assert [finding.kind for finding in checking] == ["uninitialized"]


def test_an_atomic_update_reads_and_an_exchange_does_not(checking):
    @tile_kernel
    def update(x, ADD: ct.Constant[bool]):
        if ADD:
            ct.atomic_add(x, 0, 1.0)
        else:
            ct.atomic_xchg(x, 0, 1.0)

    update[2](x := torch.empty(1, device="cuda"), False)
    update[2](x, True)
    assert checking == []
    update[2](x := torch.empty(1, device="cuda"), True)
    assert ["an atomic update" in finding.message for finding in checking] == [True]
    assert x.item() == 2  # a program that got away with it still does


def test_bytes_that_the_host_wrote_are_never_taken_for_unwritten(checking):
    @tile_kernel
    def copy(x, out):
        ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (4096,)))

    x = torch.empty(1 << 16, dtype=torch.uint8, device="cuda")
    copy[16](x.random_(generator=torch.Generator().manual_seed(0)), torch.empty_like(x))
    assert checking == []


def test_atomics_race_only_with_a_plain_access_to_the_same_memory():
    @tile_kernel
    def count(weights, bins):
        ct.atomic_add(bins, 0, ct.load(weights, (0,), ()))

    bins = ints(1, 0)
    assert kinds_of(count, 3, ints(1), bins) == []
    assert kinds_of(count, 3, bins[:1], bins) == ["race"]
    with (
        pytest.raises(tilekit.SanitizerError, match="1 of the 2"),
        tilekit.sanitize(unwritten=True),
    ):
        count[3](ints(1), bins)
