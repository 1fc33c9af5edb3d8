"""What keeps large launches affordable: short ways that are still right, and linear memory."""

import gc
import tracemalloc
import weakref

import cuda.tile as ct
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilekit
from gallery import ZERO, ones
from tilekit import tile_kernel
from tilekit_reference.sanitizer.ordering import Ordering

BLOCKS = 5
STEP = st.tuples(
    st.integers(0, BLOCKS - 1),
    st.sampled_from(["acquire", "release", "both", "both", "ask"]),
    st.lists(st.integers(1, 5), min_size=1, max_size=2),
)


@settings(max_examples=60)
@given(st.lists(STEP, min_size=10, max_size=40))
def test_happens_before_is_what_vector_clocks_say(steps):
    ordering = Ordering(BLOCKS)
    known, published = np.zeros((BLOCKS, BLOCKS), int), np.zeros((6, BLOCKS), int)
    for block, action, sequences in [*steps, *((block, "ask", []) for block in range(BLOCKS))]:
        if action == "ask":
            for other in set(range(BLOCKS)) - {block}:
                for epoch in range(known[other, other] + 1):
                    expected = epoch < known[block, other]
                    assert ordering.precedes(other, epoch, block) == expected
                    assert (
                        ordering.plainly_precede(*np.array([[other], [epoch], [block]])) <= expected
                    )
            continue
        event = np.array([block]), np.zeros(len(sequences), int), np.array(sequences)
        if action != "release":
            ordering.note(False, *event)
            known[block] = np.maximum(known[block], published[sequences].max(0))
        if action != "acquire":
            ordering.note(True, *event)
            known[block, block] += 1
            published[sequences] = np.maximum(published[sequences], known[block])
        ordering.end_op(event[0], action != "acquire")


@tile_kernel
def tiles_then_an_element(x, out, places):
    i = ct.bid(0)
    row, column = ct.load(places, (i, 0), ()), ct.load(places, (i, 1), ())
    ct.store(x, (row, column), ct.load(x, (row, column), (4, 8), padding_mode=ZERO) + 1)
    ct.store(out, (i,), ct.gather(x, (ct.load(places, (i, 2), ()), ct.load(places, (i, 3), ()))))


PLACE = st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(0, 9), st.integers(0, 19))


@settings(max_examples=50)
@given(st.lists(PLACE, min_size=2, max_size=3), st.sampled_from([None, 0]), st.booleans())
def test_records_for_whole_tiles_find_what_records_for_elements_would(places, seed, transposed):
    x = ones(20, 10).T if transposed else ones(10, 24)[:, :20]
    with tilekit.schedule(seed), tilekit.sanitize(keep_going=True) as findings:
        tiles_then_an_element[len(places)](x, ones(3), np.int32(places))
    races = any(
        mine[:2] in (theirs[:2], (theirs[2] // 4, theirs[3] // 8))
        for i, mine in enumerate(places)
        for theirs in places[:i] + places[i + 1 :]
    )
    assert {finding.kind for finding in findings} == ({"race"} if races else set())


def peak_of(launch):
    tracemalloc.start()
    with tilekit.sanitize():
        launch()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def test_the_last_block_reduces_in_linear_memory():
    @tile_kernel
    def last_block(partials, counter, out):
        ct.store(partials, (ct.bid(0),), 1)
        if ct.atomic_add(counter, 0, 1) == ct.num_blocks(0) - 1:
            ct.store(out, (0,), ct.sum(ct.load(partials, (0,), (2048,), padding_mode=ZERO)))

    def peak(blocks):
        partials, counter, out = (np.zeros(size, np.int32) for size in (blocks, 1, 1))
        most = peak_of(lambda: last_block[blocks](partials, counter, out))
        assert out[0] == blocks
        return most

    peak(200)
    assert peak(2000) < 12 * peak(200)


@pytest.mark.parametrize("keep_going", [False, True])
def test_a_sanitized_launch_keeps_nothing(keep_going, request):
    request.addfinalizer(gc.enable)
    places, x = np.zeros((1 + keep_going, 4), np.int32), ones(10, 20)
    with tilekit.sanitize(keep_going=keep_going):
        tiles_then_an_element[len(places)](x, ones(2), places)
        gc.disable()
        tiles_then_an_element[len(places)](x := x.copy(), ones(2), places)
        alive = weakref.ref(x)
        del x
        assert alive() is None


def test_a_list_with_an_item_for_each_block_takes_linear_memory():
    @tile_kernel
    def bump(arrays):
        array, i = arrays[ct.bid(0)], ct.arange(64, dtype=ct.int32)
        ct.scatter(array, i, ct.gather(array, i) + ct.bid(0))
        ct.atomic_add(array, i, ct.atomic_add(array, i, 0.0))

    def peak(count):
        arrays = [ones(60 + item % 5) for item in range(count)]
        most = peak_of(lambda: bump[count](arrays))
        assert all((array == 2 * (1 + item)).all() for item, array in enumerate(arrays))
        return most

    peak(20)
    assert peak(200) < 12 * peak(20)


def test_a_long_chain_of_offsets_is_no_deep_recursion():
    @tile_kernel
    def strided(x, out, stride: ct.ScalarInt64):
        offset = ct.arange(8, dtype=ct.int64)
        for _ in ct.static_iter(range(512)):
            offset = offset + stride
        ct.store(out, (0,), x.get_raw_memory().load_offset(offset))

    strided[1](np.arange(1040.0), out := np.zeros(8), 2)
    assert out.tolist() == list(range(1024, 1032))
