"""The loops of the matrix-vector kernels: each lane's row of weights times its row of `x`."""

from collections.abc import Callable
from dataclasses import replace

import cuda.tile as ct

from ..common.addressing import indices, joined, load_floats
from ..common.configs import ALIGNED
from ..formats import Format
from ..formats.loading import Runs, VectorRows

_MOST_UNROLLED = 12


def plain_sums(x: ct.Array, at: VectorRows) -> ct.Tile:
    """For 16-bit weights, which only wait for memory."""
    K, DEPTH, live = at.config.k, at.config.depth, at.live[:, None]

    def add_step(total: ct.Tile, k: int, is_whole: bool) -> ct.Tile:
        column = indices(k * DEPTH, DEPTH)[None, :]
        own = load_floats(x, at.x_row * K + column, None if is_whole else column < K)
        mask = live if is_whole else live & (column < K)
        return total + load_floats(at.weights, (at.in_stack() * K)[:, None] + column, mask) * own

    total = ct.zeros((at.row.shape[0], DEPTH), ct.float32)
    if _MOST_UNROLLED >= K // DEPTH:
        for k in ct.static_iter(range(K // DEPTH)):
            total = add_step(total, k, True)
    else:
        for k in range(K // DEPTH):
            total = add_step(total, k, True)
    if K % DEPTH != 0:
        total = add_step(total, K // DEPTH, False)
    return ct.sum(total, axis=1)


def sums_by_runs(x: ct.Array, at: VectorRows, format: Format, wait: Callable[[], None]) -> ct.Tile:
    """For narrower weights, which are bound by instructions. A lane stands for `parts` rows.

    In a step, a thread takes a run of 16 bytes from each of those rows, and widens its piece of `x`
    once for them all. Each part is a tile of its own, with one run for each thread, since tileiras
    would move any other shape through shared memory. Weights are loaded a step ahead, and the first
    before the `wait` for `x`.
    """
    config, LANES, PARTS = at.config, at.row.shape[0], at.config.parts
    RUNS, STEPS = config.depth // format.run, ct.cdiv(config.k, config.depth)
    STRIDE = 2 if config.activation is not None and config.activation.interleaved else 1
    parts = tuple(replace(at, row=at.row + i * STRIDE) for i in ct.static_iter(range(PARTS)))

    def load(k: int) -> tuple[Runs, ...]:
        run = indices(k * RUNS, RUNS)
        return tuple(format.load_runs(part, run) for part in ct.static_iter(parts))

    def load_x(first: ct.Tile) -> ct.Tile:
        """By 16 bytes, since tileiras would share a longer piece between threads."""
        column = first[None, :, None] + indices(0, ALIGNED)[None, None, :]
        offsets = ct.broadcast_to(at.x_row * config.k, (LANES, 1))[:, :, None] + column
        return load_floats(x, offsets, column < config.k if config.k % config.depth else None)

    runs = load(0)
    wait()
    sums = tuple(ct.zeros((LANES, RUNS, 1), ct.float32) for _ in ct.static_iter(parts))
    for k in range(STEPS):
        ahead = load(k + 1) if STEPS > 1 else runs
        first = indices(k * RUNS, RUNS) * format.run
        pieces = tuple(load_x(first + i) for i in ct.static_iter(range(0, format.run, ALIGNED)))
        terms = format.terms_of(joined(pieces))
        sums = tuple(
            sums[i] + _products(parts[i], runs[i], terms, format)
            for i in ct.static_iter(range(PARTS))
        )
        runs = ahead
    return ct.sum(joined(sums), axis=1).reshape((LANES * PARTS,))


def _products(at: VectorRows, runs: Runs, terms: tuple[ct.Tile, ...], format: Format) -> ct.Tile:
    """The sum of each run, as [lanes, runs, 1]."""
    stored, scales = runs
    values = format.values_in(at, stored)
    own = values[0] * terms[0]
    for i in ct.static_iter(range(1, len(values))):
        own += values[i] * terms[i]
    if len(scales):
        factors = tuple(format.scales_of(group)[:, :, None] for group in ct.static_iter(scales))
        own = ct.sum(own.reshape((*own.shape[:2], len(scales), -1)), axis=3) * joined(factors)
    return ct.sum(own, axis=2, keepdims=True)
