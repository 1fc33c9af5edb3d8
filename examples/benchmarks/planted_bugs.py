"""How many planted bugs `assert_matches` finds in 40 examples, and how long a function takes.

    python planted_bugs.py [SEED]

Each function is tried in float32, float16 and bfloat16. The times leave out shrinking.
"""

import sys
import time
from functools import partial

import torch
from hypothesis import Phase, given, seed, settings

from planted_functions import SUBJECTS
from tilekit.testing import assert_matches, strategies


def failure_of(subject, dtype, bug, examples=40, first_seed=0):
    """The error that a test of this function gives, or None."""

    @seed(first_seed)
    @settings(max_examples=examples, phases=[Phase.generate], database=None)
    @given(strategies.operands(*subject.shapes, dtype=dtype, **subject.sizes))
    def test(operands):
        function = partial(subject.function, bug=bug)
        assert_matches(function, subject.reference, *operands, gradients=subject.gradients)

    try:
        return test()
    except AssertionError as error:
        return error


def main(first_seed=0):
    torch.set_num_threads(1)
    planted, missed, alarms, slowest = 0, 0, 0, 0.0
    for name, subject in SUBJECTS.items():
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            started = time.perf_counter()
            alarm = failure_of(subject, dtype, "", first_seed=first_seed)
            seconds = time.perf_counter() - started
            hidden = [b for b in subject.bugs if not failure_of(subject, dtype, b, 40, first_seed)]
            print(f"{name:18} {dtype!s:15} {seconds:4.1f} s, missed {hidden}", flush=True)
            if alarm:
                print("  FALSE ALARM:", alarm, *getattr(alarm, "__notes__", [])[:1])
            planted, missed = planted + len(subject.bugs), missed + len(hidden)
            alarms, slowest = alarms + bool(alarm), max(slowest, seconds)
    print(
        f"Found {planted - missed} of {planted}. {alarms} false alarm(s). At most {slowest:.1f} s."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
