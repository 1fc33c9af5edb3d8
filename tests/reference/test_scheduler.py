"""Blocks that talk to each other."""

import io
import signal
import sys

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from hardware.cases import kernel_from
from tilekit import TilekitError, tile_kernel
from tilekit.errors import DeadlockError
from tilekit.support import progress

ACQUIRE, RELEASE = ct.MemoryOrder.ACQUIRE, ct.MemoryOrder.RELEASE


@tile_kernel
def locked_sum(lock, total):
    for _ in range(2):
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=ACQUIRE) != 0:
            pass
        ct.store(total, (0,), ct.load(total, (0,), ()) + ct.bid(0))
        ct.atomic_xchg(lock, 0, 0, memory_order=RELEASE)


@tile_kernel
def chained(flags, sums, step):
    i, spins = ct.bid(0), 0
    before, value = i - step, 1
    if before >= 0 and before < ct.num_blocks(0):
        while ct.atomic_add(flags, before, 0) == 0:
            spins += 1
        value += ct.load(sums, (before,), ()) + min(spins, 0)
    ct.store(sums, (i,), value)
    ct.atomic_xchg(flags, i, 1)


@tile_kernel
def barriers(arrived, cells, out):
    i, blocks, value = ct.bid(0), ct.num_blocks(0), ct.bid(0)
    for round in range(3):
        ct.store(cells, (round, i), value)
        ct.atomic_add(arrived, 0, 1)
        while ct.atomic_add(arrived, 0, 0) < blocks * (round + 1):
            pass
        value = ct.load(cells, (round, (i + 1) % blocks), ())
    ct.store(out, (i,), value)


def zeros(*shape):
    return np.zeros(shape, np.int32)


def check_all(blocks, step=1):
    total, sums, out = zeros(1), zeros(blocks), zeros(blocks)
    locked_sum[blocks](zeros(1), total)
    chained[blocks](zeros(blocks), sums, step)
    barriers[blocks](zeros(1), zeros(3, blocks), out)
    assert total[0] == blocks * (blocks - 1)
    assert sums[::step].tolist() == list(range(1, blocks + 1))
    assert out.tolist() == [(i + 3) % blocks for i in range(blocks)]


def test_locks_chains_and_barriers(tilekit_backend):
    check_all(48)


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_in_any_order_and_silent_under_the_sanitizer(seed):
    with tilekit.schedule(seed), tilekit.sanitize():
        check_all(24, step=-1)


def test_across_batches():
    check_all(600, step=-1)


def test_the_schedule_is_fixed_unless_seeded():
    @tile_kernel
    def tickets(counter, out):
        ct.store(out, (ct.bid(0),), ct.atomic_add(counter, 0, 1))

    def order(seed):
        with tilekit.schedule(seed):
            tickets[32](zeros(1), out := zeros(32))
        return out.tolist()

    assert order(None) == list(range(32)) == order(0)[::-1]
    assert order(5) == order(5) != order(6)


@pytest.mark.parametrize("blocks", [1, 300])
def test_a_deadlock_is_reported_with_its_line(blocks):
    @tile_kernel
    def forever(flag, out):
        spins = 0
        while ct.atomic_add(flag, 0, 0) == 0:
            spins += 1
            ct.store(out, (0,), -1)
        ct.store(out, (0,), spins)

    with pytest.raises(TilekitError, match=rf"(?s)Deadlock: {blocks} block.*while ct.atomic_add"):
        forever[blocks](zeros(1), zeros(1))


def test_a_spin_with_a_limit_is_no_deadlock():
    @tile_kernel
    def impatient(flag, out):
        spins = 0
        while ct.atomic_add(flag, 0, 0) == 0 and spins < 700:
            spins += 1
        ct.store(out, (ct.bid(0),), spins)

    impatient[2](zeros(1), out := zeros(2))
    assert out.tolist() == [700, 700]


def test_ctrl_c_stops_a_launch_that_shows_progress(monkeypatch):
    @tile_kernel
    def endless(out, n):
        while n != 0:
            n += 2
        ct.store(out, (0,), n)

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "endless: 0/3 blocks" in text:
                signal.raise_signal(signal.SIGINT)
            return super().write(text)

    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(sys, "stderr", Terminal())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            endless[3](zeros(1), 1)
    finally:
        signal.signal(signal.SIGINT, previous)


def look(flags, index):
    return ct.load(flags, (index,), (), memory_order=ACQUIRE, memory_scope=ct.MemoryScope.DEVICE)


@pytest.mark.parametrize("form", ["while", "break", "no branch"])
@pytest.mark.parametrize("blocks", [2, 700])
def test_a_short_wait_lets_the_others_run_however_it_is_written(form, blocks):
    @tile_kernel
    def wait(flag, seen, FORM: ct.Constant[str]):
        found = 0
        if ct.bid(0) == 0:
            if FORM == "while":
                tries = 0
                while found == 0 and tries < 20:
                    found, tries = look(flag, 0), tries + 1
            else:
                for _ in range(20):
                    found = look(flag, 0)
                    if FORM == "break" and found == 1:
                        break
            ct.store(seen, (0,), found)
        elif ct.bid(0) == ct.num_blocks(0) - 1:
            ct.atomic_xchg(flag, 0, 1)

    wait[blocks](zeros(1), seen := zeros(1), form)
    assert seen == 1


def test_a_wait_that_gives_up_can_free_another():
    @tile_kernel
    def relay(flags, out):
        tries = 0
        while look(flags, ct.bid(0)) == 0 and (ct.bid(0) == 0 or tries < 500):
            tries += 1
        ct.atomic_xchg(flags, 0, 1)
        ct.store(out, (ct.bid(0),), tries)

    relay[2](zeros(2), out := zeros(2))
    assert out[1] == 500 and out[0] > 0


@pytest.mark.parametrize("period", [2, 7, 1000])
def test_a_deadlock_of_any_period(period):
    @tile_kernel
    def in_turn(flags):
        i = 0
        while look(flags, i) == 0:
            i = (i + 1) % flags.shape[0]

    with pytest.raises(TilekitError, match="Deadlock: 3 block"):
        in_turn[3](zeros(period))


def test_blocks_that_go_in_circles_while_they_write():
    @tile_kernel
    def polite(locks):
        done = False
        while not done:
            if ct.atomic_cas(locks, 0, 0, 1) == 0:
                done = ct.atomic_cas(locks, 1, 0, 1) == 0
                ct.atomic_xchg(locks, 0, 0)

    with pytest.raises(TilekitError, match="Deadlock: 2 block"):
        polite[2](np.int32([0, 1]))


def test_a_wait_on_a_plain_load_is_explained():
    @tile_kernel
    def wait(flag, out):
        spins = 0
        while ct.load(flag, (0,), ()) == 0:
            spins += 1
        ct.store(out, (0,), spins)

    with pytest.raises(TilekitError, match="Deadlock.*memory_order"):
        wait[1](zeros(1), zeros(1))


def spinning(step):
    loop = "    n = 0\n    while ct.atomic_add(cells, 0, 0) == 0:\n        n += 1\n"
    return kernel_from(f"def kernel(cells):\n{loop}        {step}\n")


@pytest.mark.parametrize("step", ["ct.atomic_add(cells, 1, 1)", "ct.store(cells, (1,), n)"])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_deadlock_that_counts_its_tries_in_memory(step, seed):
    with tilekit.schedule(seed), pytest.raises(DeadlockError, match="3 block"):
        spinning(step)[3](np.zeros(2, np.int32))


@pytest.mark.parametrize(
    "step",
    [
        "ct.atomic_max(cells, 0, n // 1500)",
        "ct.atomic_max(cells, 0, ct.atomic_add(cells, 1, 1) // 1500)",
        "ct.scatter(cells, 0, 1, mask=n > 1500)",
    ],
)
def test_a_count_that_ends_the_wait_in_the_end_is_no_deadlock(step):
    spinning(step)[2](cells := np.zeros(2, np.int32))
    assert cells[0] == 1
