"""Launches that start before the one ahead of them has ended."""

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from small_kernels import Int


@tilekit.tile_kernel
def move(x, out, first, STEPS: ct.Constant[str] = "", TILE: Int = 16):
    if STEPS == "wait" or STEPS == "wait, release":
        ct.grid_dependency_control_wait()
    if STEPS == "release" or STEPS == "wait, release":
        ct.grid_dependency_control_launch_dependents()
    tile = ct.load(x, (first + ct.bid(0),), (TILE,))
    if STEPS == "wait late":
        ct.grid_dependency_control_wait()
    ct.store(out, (first + ct.bid(0),), tile)


def findings_of(*launches, **options):
    """Each launch is its source, its destination, its first tile and its steps."""
    arrays = {name: np.zeros(64, np.float32) for name in "abcd"}
    with tilekit.sanitize(keep_going=True, **options) as findings:
        for position, (source, destination, *rest) in enumerate(launches):
            launcher = move[2].with_options(programmatic_dependent_launch=position > 0)
            launcher(arrays[source], arrays[destination], *rest)
    assert all("grid_dependency_control_wait" in finding.message for finding in findings)
    return [(finding.kind, finding.argument, finding.index) for finding in findings]


@pytest.mark.parametrize(
    ("launches", "due"),
    [
        ([("a", "b", 0), ("b", "c", 1)], [("race", "x", (16,))]),
        ([("a", "b", 0), ("b", "c", 0, "wait late")], [("race", "x", (0,))]),
        ([("a", "b", 0), ("c", "b", 0)], [("race", "out", (0,))]),
        ([("a", "b", 0, "release"), ("c", "a", 0)], [("race", "out", (0,))]),
        ([("a", "b", 0), ("c", "d", 0), ("b", "a", 0)], [("race", "x", (0,))]),
        ([("a", "b", 0), ("b", "c", 0, "wait")], []),
        ([("a", "b", 0), ("b", "c", 2)], []),
        ([("a", "b", 0), ("a", "b", 2)], []),
        ([("a", "b", 0), ("c", "a", 0)], []),
        ([("a", "b", 0), ("c", "b", 0, "wait late")], []),
        ([("a", "b", 0), ("c", "d", 0, "wait, release"), ("b", "a", 0)], []),
    ],
)
@pytest.mark.parametrize("orders", [0, 1])
def test_an_access_before_the_wait_races_with_unfinished_launches(launches, due, orders):
    assert findings_of(*launches, orders=orders) == due


def test_an_ordinary_launch_or_another_stream_has_nothing_to_wait_for():
    a, b, c = np.zeros((3, 64), np.float32)
    with tilekit.sanitize(keep_going=True) as findings:
        move[2](a, b, 0)
        move[2](b, c, 0)
        move[(2,), 7].with_options(programmatic_dependent_launch=True)(c, a, 0)
    assert findings == []
