import pickle
import tracemalloc

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from gallery import GALLERY
from small_kernels import new_add, vectors
from tilekit import SanitizerError, TilekitError, tile_kernel


def finding_of(launch, **options):
    with pytest.raises(SanitizerError) as error, tilekit.sanitize(**options):
        launch()
    return error.value.finding


@pytest.mark.parametrize("seed", [None, 0, 1])
@pytest.mark.parametrize("name", GALLERY)
def test_each_planted_bug_is_found_and_its_twin_is_clean(name, seed):
    exhibit = GALLERY[name]
    with tilekit.schedule(seed):
        exhibit.check(bug=False)
        with pytest.raises(SanitizerError) as error:
            exhibit.check(bug=True)
    finding = error.value.finding
    assert (finding.kind, finding.kernel, finding.location[0].function) == (
        exhibit.kind,
        name,
        name,
    )


def total_of(x):
    return ct.sum(ct.load(x, (1,), (8,)))


@tile_kernel
def careless_sum(x, out, n):
    if ct.bid(1) == 2:
        ct.store(out, (n,), total_of(x))


def test_a_finding_names_lines_block_argument_and_element():
    finding = finding_of(lambda: careless_sum[1, 3](np.ones(13), np.zeros(20), 16))
    assert (finding.block, finding.argument, finding.index) == ((0, 2, 0), "out", (16,))
    assert [frame.function for frame in finding.other_location] == ["total_of", "careless_sum"]
    text = str(pickle.loads(pickle.dumps(SanitizerError(finding))))
    for part in (__file__, "ct.store(out, (n,), total_of(x))", "return ct.sum(", "block (0, 2, 0)"):
        assert part in text


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int8])
def test_padding_never_gives_a_plausible_sum(dtype):
    careless_sum[1, 3](np.ones(13, dtype), out := np.zeros(1, dtype), 0)
    assert not -8 <= out[0] <= 8


def test_a_race_names_both_blocks_and_lines():
    finding = finding_of(lambda: GALLERY["flag_without_release"].launch(True))
    assert (finding.block, finding.other_block, finding.argument) == (
        (1, 0, 0),
        (0, 0, 0),
        "message",
    )
    assert "ct.load(message" in str(finding) and "ct.store(message" in str(finding)


def test_a_race_between_arguments_that_overlap():
    a, b, _ = vectors(48)
    with tilekit.sanitize():
        new_add()[3](a, b, a)
    assert finding_of(lambda: new_add()[2](a[16:], b, a)).kind == "race"

    @tile_kernel
    def punned(words, octets):
        if ct.bid(0) == 0:
            ct.store(words, (1,), 1)
        else:
            ct.store(octets, (7,), ct.uint8(1))

    words = np.zeros(2, np.int32)
    assert finding_of(lambda: punned[2](words, words.view(np.uint8))).kind == "race"


def test_wrapping_in_a_hash_is_no_finding():
    @tile_kernel
    def hashed(keys, table, sums, out):
        key = ct.load(keys, (0,), (2,))
        ct.store(sums, (0,), key + key)
        mixed = key * 2654435761
        signed = key.astype(ct.int32) * 1664525 + 1013904223
        found = ct.gather(table, mixed % 7) + ct.gather(table, (mixed ^ (mixed >> 15)) & 7)
        found += ct.gather(table, signed % 8) + ct.gather(table, mixed.astype(ct.uint8))
        ct.store(out, (0,), found)

    keys, sums = np.full(2, 0xFFFF0000, np.uint32), np.zeros(2, np.uint32)
    with tilekit.sanitize():
        hashed[1](keys, np.ones(256), sums, np.zeros(2))
    assert sums.tolist() == [0xFFFE0000] * 2


def test_what_is_hoisted_from_a_loop_that_never_runs_is_no_finding():
    @tile_kernel
    def hoisted(out, n, m):
        for i in range(n):
            ct.store(out, (i,), 8 // n + ct.assume_divisible_by(m, 4))

    with tilekit.sanitize():
        hoisted[1](out := np.ones(1, np.int32), 0, 3)
    assert out[0] == 1


def test_unwritten_outputs_are_reported_only_on_request():
    add, (a, b, out) = new_add(), vectors(40)
    with tilekit.sanitize():
        add[2](a, b, out)
    for request in (True, "out", ["out"]):
        finding = finding_of(lambda: add[2](a, b, out), unwritten=request)
        assert (finding.argument, finding.index) == ("out", (32,))
        assert "8 of the 40" in finding.message
    with pytest.raises(TilekitError, match="'output'.*'out'"), tilekit.sanitize(unwritten="output"):
        add[2](a, b, out)


@pytest.mark.parametrize("checked", [False, True])
@pytest.mark.parametrize("view", [np.s_[1, 4:8], np.s_[:, 4:8]])
def test_out_of_bounds_never_touches_other_memory(checked, view, monkeypatch):
    @tile_kernel
    def wild(x, out, offset):
        ct.store(out, (0,), x.get_raw_memory().load_offset(offset))
        x.get_raw_memory().store_offset(offset, -1.0)

    monkeypatch.setenv("TILEKIT_SANITIZE", str(int(checked)))
    memory, out = np.ones((4, 12)), np.zeros(1)
    for offset in (-1, 4, 5, 2**31 - 1):
        with pytest.raises(TilekitError, match="(?s)out.of.bounds.*`x`") as error:
            wild[1](memory[view], out, offset)
        assert isinstance(error.value, SanitizerError) == checked
        assert (memory == 1).all() and out[0] != 1


@pytest.mark.parametrize("checked", [False, True])
def test_an_array_that_is_barely_touched_costs_nothing(checked, monkeypatch):
    monkeypatch.setenv("TILEKIT_SANITIZE", str(int(checked)))
    add, huge = new_add(), np.zeros(2**28, np.float16)
    add[1](huge, huge, huge)
    tracemalloc.start()
    add[1](huge, huge, huge)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
