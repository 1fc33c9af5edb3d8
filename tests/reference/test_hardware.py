"""The reference backend against the GPU: recorded everywhere, and live where there is one."""

import pytest
from hypothesis import given, settings

import tilekit
from hardware import cases
from hardware.compare import differences
from hardware.programs import programs
from hardware.record import RECORDING

RECORDED = cases.load(RECORDING)


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case.name)
def test_the_recorded_results(case):
    assert not differences(case, case.run("reference"), case.recorded)


def test_the_recording_is_compact():
    assert RECORDING.stat().st_size < 2_000_000 and len(RECORDED) > 200


@settings(max_examples=60)
@given(programs())
@pytest.mark.exhaustive
def test_generated_programs_are_clean_in_any_order(case):
    usual = case.run("reference")
    with tilekit.sanitize(keep_going=True) as findings, tilekit.schedule(0):
        assert not differences(case, case.run("reference"), usual)
    # These programs do branch on integers that have wrapped, and have no other fault.
    assert all(f.kind == "overflow" and "a branch" in f.message for f in findings), findings


@pytest.mark.gpu
@given(programs())
def test_generated_programs_live(case):
    theirs = case.run_under_nvidias_launcher()
    for backend in ("reference", "cuda"):
        assert not differences(case, case.run(backend), theirs)
