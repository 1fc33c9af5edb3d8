"""A kernel means under tile_kernel what it means under ct.launch."""

import cuda.tile as ct
import numpy as np
import pytest
from hypothesis import given, settings

import tilekit
from hardware.cases import kernel_from
from hardware.programs import programs
from tilekit import tile_kernel
from tilekit.kernel import kernel_of
from tilekit_reference.ir.bytecode import decode


def without_assumptions(bytecode):
    """Each op with its attributes, types, place and operands, which are numbered afresh."""
    numbers, assumed = {}, 0

    def define(values):
        numbers.update({value: len(set(numbers.values())) + i for i, value in enumerate(values)})

    def listing(region):
        nonlocal assumed
        define(region.arguments)
        for op in region.ops:
            if op.name == "assume":
                numbers[op.results[0]] = numbers[op.operands[0]]
                assumed += 1
                continue
            inner = [list(listing(region)) for region in op.regions]
            types = [str(value.type) for value in op.results]
            yield (
                op.name,
                op.attributes,
                types,
                op.location,
                [numbers[v] for v in op.operands],
                inner,
            )
            define(op.results)

    return list(listing(decode(bytecode).body)), assumed


@settings(max_examples=40)
@given(programs(early_return=True))
@pytest.mark.exhaustive
def test_a_hint_adds_assumptions_and_changes_nothing_else(case):
    # A program may leave `n` unused, and nothing is then assumed of it.
    source = case.source.replace("out, n):\n", "out, n):\n    ct.assert_(n > 0)\n")
    kernel, arrays = kernel_from(source), case.arguments()[1][:-1]
    plain, hinted = (
        without_assumptions(kernel_of(kernel).family.get(kernel[1].key(*arrays, n)).export())
        for n in (1, 16)
    )
    assert hinted[0] == plain[0] and hinted[1] > plain[1]


@pytest.mark.parametrize("shift", [1, 16])
def test_a_load_stays_behind_an_early_return(shift, tilekit_backend):
    @tile_kernel
    def pick(table, ids, out, shifts):
        i = ct.load(ids, (ct.bid(0),), ())
        if i < 0:
            return
        ct.store(out, (ct.bid(0),), ct.gather(table, i, check_bounds=False) + shifts[0])

    ids, out = np.int32([-2 * 10**9, 1]), np.zeros(2, np.float32)
    with tilekit.sanitize():
        pick[2](np.ones(4, np.float32), ids, out, (shift,))
    assert out.tolist() == [0, 1 + shift]


SCALE = 2


def scaled(tile):
    return tile * SCALE


def test_globals_are_read_when_a_key_is_compiled(monkeypatch):
    @tile_kernel
    def scale(x, TILE: ct.Constant[int]):
        ct.store(x, (0,), scaled(ct.load(x, (0,), (TILE,))) + SCALE)

    def run(tile):
        scale[1](x := np.ones(4, np.int32), tile)
        return x[0]

    assert run(4) == 4
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert (run(4), run(8)) == (4, 6)


def test_a_child_forked_during_a_compile_can_compile(python):
    script = """
        import os, signal, threading, time, cuda.tile as ct, numpy as np, tilekit
        inside = threading.Event()
        def dawdle():
            inside.set(), time.sleep(0.5)
        @tilekit.tile_kernel
        def slow(x, N: ct.Constant[int]):
            ct.static_eval(dawdle())
            ct.store(x, (0,), N)
        x = np.zeros(1, np.int32)
        threading.Thread(target=slow[1].warmup, args=(x, 1)).start()
        inside.wait()
        if not os.fork():
            signal.alarm(60)
            slow[1](x, 1), slow[1](x, 2)
            os._exit(int(x[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script=script).stdout == "2\n"
