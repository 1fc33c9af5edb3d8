"""The warm path of kernels, beside the general path."""

import dataclasses
import gc
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cuda.tile as ct
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilekit
from small_kernels import OnlyDLPack
from tilekit import TilekitError
from tilekit.core import modes
from tilekit.tuning import choices
from tilekit.tuning.kernel_calls import KernelCall
from tilekit.tuning.kernels import tuner_of

I32 = 2**31 - 1


def look(a, b, n, out, TILE: ct.Constant[int] = 1):
    """It touches only `out`, so the other arrays may be of any size."""
    ct.store(out, (0,), ct.full((1,), TILE, out.dtype))


@dataclasses.dataclass(frozen=True)
class Pair:
    x: object
    factor: float


class Foreign:
    """An array of another library, which may claim any address."""

    def __init__(self, address, shape, strides=None, stream=None, read_only=False):
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "<f4",
            "shape": shape,
            "strides": strides,
            "data": (address, read_only),
            "stream": stream,
        }


def outcome(recorder, call):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            call()
        except TilekitError as error:
            return type(error), str(error)
    return recorder.take(), [str(warning.message) for warning in said]


def assert_paths_agree(recorder, call):
    """The first call may compile and learn, and the second shows what was learnt."""
    for _ in range(2):
        warm = outcome(recorder, call)
        with modes.changed():
            assert outcome(recorder, call) == warm


extents = st.sampled_from([0, 1, 2, 5, 16, 17, 48])
strides = st.sampled_from([0, 1, 2, 4, 17, 48])
layouts = st.one_of(
    st.tuples(extents, extents).map(lambda shape: (shape, (max(shape[1], 1), 1))),
    st.tuples(st.tuples(extents, extents), st.tuples(strides, strides)),
    st.tuples(st.tuples(extents), st.tuples(strides)),
    st.sampled_from([((I32, 1), (0, 1)), ((I32 + 1, 1), (0, 1)), ((1, 16), (I32 + 1, 1))]),
)
recipes = st.tuples(
    layouts,
    st.sampled_from([0, 0, 1, 4, 64, 3000]),
    st.sampled_from(["own"] * 6 + ["shared"] * 3 + ["freed", "shrunk", "negated", "half"]),
)
numbers = st.sampled_from(
    [0, 1, 16, 17, -16, I32, I32 + 1, -I32 - 1, 0.5, -0.0, 1e39, float("inf"), True, np.int64(32)]
)
grids = st.sampled_from([1, 2, 0, (1, 3), (2, 1, 2), (1, 65535), (1, 65536)])
calls = st.tuples(recipes, recipes, numbers, grids, st.sampled_from([1, 1, 1, 2]), st.booleans())


def tensor(recipe, shared):
    (shape, steps), offset, kind = recipe
    storage = shared if kind == "shared" else torch.empty_like(shared)
    result = (storage.half() if kind == "half" else storage).as_strided(shape, steps, offset)
    if kind in ("freed", "shrunk"):
        result.untyped_storage().resize_(0 if kind == "freed" else 256)
    return result._neg_view() if kind == "negated" else result


def changing(draw, call):
    """Calls that differ in one thing are what a missing guard would confuse."""
    position, other = draw(st.integers(0, len(call) - 1)), draw(calls)
    if position < 2:
        part = draw(st.integers(0, 2))
        own = (*call[position][:part], other[position][part], *call[position][part + 1 :])
        other = own, own
    return (*call[:position], other[position], *call[position + 1 :])


@pytest.mark.parametrize("form", ["plain", "list", "dataclass", "tuned"])
def test_the_paths_agree_on_any_sequence_of_calls(recorder, device, form, monkeypatch):
    # Hints cost a compile each, and the stand-in's are quick.
    kernel = tilekit.tile_kernel(look, do_not_specialize="b" if device == "cuda" else ())
    if form == "tuned":
        configs = tilekit.Config.product(TILE=[1, 2])
        kernel = tilekit.autotune(configs, filter=lambda v: v["TILE"] == 1 + len(v["a"]) % 2)(
            kernel
        )
    shared, out = torch.empty(8192, device=device), torch.empty(1, device=device)

    @settings(max_examples=25 if device == "cpu" else 8)
    @given(st.data())
    def run(data):
        call = data.draw(calls)
        for _ in range(10):
            a, b, n, grid, tile, is_frozen = call = changing(data.draw, call)
            a, b = tensor(a, shared), tensor(b, shared)
            args = {
                "plain": (a, b, n, out, tile),
                "list": ([a, b], (b,), n, out),
                "dataclass": (Pair(a, n), b, None, out),
                "tuned": (a, b, n, out),
            }[form]
            with tilekit.frozen() if is_frozen else nullcontext():
                assert_paths_agree(recorder, lambda: kernel[grid](*args))  # noqa: B023

    run()
    assert kernel.specializations


def test_the_paths_agree_on_the_arrays_and_streams_of_other_libraries(stand_in):
    kernel = tilekit.tile_kernel(look)
    arrays = st.builds(
        Foreign,
        st.sampled_from([1 << 20, (1 << 20) + 4, (1 << 20) + 2, 1 << 30]),
        st.sampled_from([(3, 16), (5, 32), (0, 4), (7, 1)]),
        st.sampled_from([None, None, (128, 4), (-128, 4), (130, 4), (4, 4 * I32 + 4)]),
        st.sampled_from([None, 1, 77, 78]),
        st.sampled_from([False, False, False, True]),
    )

    @given(st.lists(st.tuples(arrays, arrays, st.sampled_from([None, 0, 77])), min_size=6))
    def run(sequence):
        def call(a, out, stream):
            stand_in.orderings.clear()
            kernel[(1,), stream](a, torch.empty(0), 1, out)
            stand_in.launches.append(stand_in.orderings[:])

        for a, out, stream in sequence:
            interface = out.__cuda_array_interface__
            interface |= {"shape": interface["shape"][:1], "strides": None}
            assert_paths_agree(stand_in, lambda: call(a, out, stream))  # noqa: B023

    run()


def rows(count, device):
    return torch.empty(count, 64, device=device)


@pytest.mark.parametrize(
    "launch",
    [
        lambda kernel, x, out: kernel[len(x)](x, x[1:], len(x), out),
        lambda kernel, x, out: kernel[len(x), 2](x, n=0.5, b=None, out=out),
        lambda kernel, x, out: kernel[lambda args: len(args["a"])](x, None, 1, out),
        lambda kernel, x, out: kernel[1]([x, x.clone()], (len(x), x), "text", out),
        lambda kernel, x, out: kernel[1]([x.clone() for _ in range(12)], None, 1, out),
        lambda kernel, x, out: kernel[1](Pair(x, len(x) / 2), torch.float16, 1, out),
        lambda kernel, x, out: kernel[1](OnlyDLPack(x), x, 1, out),
        lambda kernel, x, out: kernel[lambda args: args["b"].numel()](x, x.shape, ct.float32, out),
        lambda kernel, x, out: kernel[(1,), 0](x, None, 1, out),
        lambda kernel, x, out: kernel[1].with_options(programmatic_dependent_launch=True)(
            x, None, 1, out
        ),
    ],
)
def test_a_new_shape_is_warm(recorder, device, launch):
    kernel, out = tilekit.tile_kernel(look), torch.zeros(1, device=device)
    launch(kernel, rows(3, device), out)
    for count in range(5, 16):
        launch(kernel, rows(count, device), out)
    assert (recorder.general_launches, len(recorder.take())) == (1, 12)
    assert device == "cpu" or out.item() == 1


def test_a_tuned_kernel_follows_its_choices_through_new_shapes(stand_in):
    kernel = tilekit.autotune(tilekit.Config.product(TILE=[1, 2]))(tilekit.tile_kernel(look))
    space, out = tuner_of(kernel).space, torch.zeros(1)

    def choose(count, tile):
        call = KernelCall(space, (rows(count, "cpu"), None, 1, out), 1, None)
        key = call.tuning_key(space.variants)
        choices.remember(key, choices.Choice("no GPU", "sm_90", f"TILE={tile}"))

    def tiles_for(*counts):
        for count in counts:
            kernel[lambda args: len(args["a"]) // args["TILE"]](rows(count, "cpu"), None, 1, out)
        return [(own.key.constants["TILE"], own.grid[0]) for own in stand_in.take()]

    choose(64, 1), choose(128, 2)
    assert tiles_for(33, 65, 64, 128, 50, 99) == [
        (1, 33),
        (2, 32),
        (1, 64),
        (2, 64),
        (1, 50),
        (2, 49),
    ]
    assert stand_in.general_launches == 2
    choose(64, 2)
    assert tiles_for(40, 41) == [(2, 20), (2, 20)] and stand_in.general_launches == 3


def test_a_filter_that_changes_its_mind_is_obeyed(stand_in):
    allowed, out = [1], torch.zeros(1)
    decorate = tilekit.autotune([{"TILE": 1}, {"TILE": 2}], filter=lambda v: v["TILE"] in allowed)
    kernel = decorate(tilekit.tile_kernel(look))
    for allowed[0] in (1, 1, 2, 2, 1):
        kernel[1](out, None, 1, out)
        assert stand_in.take()[0].key.constants["TILE"] == allowed[0]


def test_memory_does_not_grow_with_the_shapes(stand_in):
    kernel, x, out = tilekit.tile_kernel(look), torch.empty(5000, 64), torch.zeros(1)

    def launch(counts):
        for count in counts:
            kernel[count](x[:count], None, count, out)
            stand_in.launches.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    launch(range(1, 40))
    tracemalloc.start()
    try:
        before, after = launch(range(300, 1000)), launch(range(1000, 3000))
    finally:
        tracemalloc.stop()
    assert after - before < 2000 * 8  # less than one pointer for each shape


def test_threads_start_warm_and_do_not_mix_their_launches(recorder, device):
    kernel, out = tilekit.tile_kernel(look), torch.zeros(1, device=device)
    kernel[1](out, None, 1, out)

    def launch(first):
        for n in range(first, first + 1600, 16):
            kernel[n](out, None, n, out)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(launch, range(1, 5)))
    assert recorder.general_launches == 1 and len(launches := recorder.take()) == 401
    assert all(own.grid[0].to_bytes(4, "little") == own.parameters[3] for own in launches)


def test_a_trace_keeps_no_array_and_marks_what_it_writes(recorder, device):
    kernel, x, out = tilekit.tile_kernel(look), rows(2, device), torch.zeros(1, device=device)
    kernel[1](None, None, 1, out)
    for launches in (2, 3):
        kernel[1](x, Pair([x], 1.0), 1, out)
        assert (x._version, out._version, recorder.general_launches) == (0, launches, 2)
    references = weakref.ref(x), weakref.ref(out)
    del x, out
    gc.collect()
    assert [reference() is None for reference in references] == [True, True]


def test_a_bound_launch_follows_the_stream_and_notices_freed_storage(stand_in):
    x, out = rows(2, "cpu"), torch.zeros(1)
    bound = tilekit.tile_kernel(look)[3].bind([x], None, 7, out)
    for stand_in.current_stream in (0, 55, 0):
        bound()
    assert [own.stream for own in stand_in.take()] == [0, 55, 0] and not stand_in.general_launches
    x.untyped_storage().resize_(0)
    with pytest.raises(TilekitError, match="freed or resized"):
        bound()


def test_a_bound_launch_lets_go_of_its_arrays_at_once(recorder, device):
    out = torch.zeros(1, device=device)
    bound, reference = tilekit.tile_kernel(look)[1].bind(out, None, 1, out), weakref.ref(out)
    bound()
    del out
    assert reference() is not None
    del bound
    assert reference() is None


def test_an_array_that_is_a_dataclass_is_read_anew(stand_in):
    @dataclasses.dataclass
    class Array:
        def __init__(self, address):
            self.__cuda_array_interface__ = Foreign(address, (4,)).__cuda_array_interface__

    kernel = tilekit.tile_kernel(look)
    for address in (1 << 20, 2 << 20):
        kernel[1](None, None, None, Array(address))
        assert stand_in.take()[0].parameters[0] == address.to_bytes(8, "little")
    assert stand_in.general_launches == 1
