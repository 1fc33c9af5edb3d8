"""Runs the edge cases and generated programs on the GPU, compares, and records the results.

cd tests && python -m hardware.record
"""

import argparse
import multiprocessing
import sys
from pathlib import Path

from hypothesis import HealthCheck, Phase, given, seed, settings

import tilekit

from . import cases, edges
from .compare import differences
from .programs import programs

RECORDING = Path(__file__).with_name("recording.xz")
PROGRAMS_PER_SEED = 50


def examples(strategy, number):
    found = []

    @seed(number)
    @settings(
        max_examples=PROGRAMS_PER_SEED * 4,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(case):
        found.append(case)

    collect()
    # Hypothesis follows an example with near copies of it.
    return found[::-4]


def generate(number):
    return list({case.source: case for case in examples(programs(), number)}.values())


def run_both(case):
    try:
        case.recorded = case.run("cuda")
        problems = differences(case, case.run("reference"), case.recorded)
        if case.name.startswith("program"):
            theirs = case.run_under_nvidias_launcher()
            problems += [f"ct.launch: {text}" for text in differences(case, case.recorded, theirs)]
        return case, problems
    except tilekit.TilekitError as error:
        return case, [str(error)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1200, help="how many to compare")
    parser.add_argument("--keep", type=int, default=200, help="how many of them to record")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=RECORDING)
    options = parser.parse_args()
    if not (gpu := tilekit.gpu_status()):
        sys.exit(gpu.reason)

    with multiprocessing.get_context("spawn").Pool() as pool:
        fixed = [case for group in pool.map(edges.cases_for, edges.DTYPES, 1) for case in group]
        seeds = range(
            options.first_seed, options.first_seed + options.programs // PROGRAMS_PER_SEED
        )
        generated = {case.source: case for group in pool.map(generate, seeds, 1) for case in group}
        for number, case in enumerate(generated.values()):
            case.name = f"program-{number}"
        results = pool.map(run_both, [*fixed, *generated.values()], 1)

    failed = [(case, problems) for case, problems in results if problems]
    for case, problems in failed:
        print(case.name, *problems, sep="\n  ")
    kept = [case for case, _ in results[: len(fixed) + options.keep] if case.recorded]
    cases.save(options.output, gpu.name, kept)
    ops = sum(len(case.outputs) for case in fixed)
    print(f"{gpu.name}: {ops} op and dtype pairs, {len(generated)} programs, {len(failed)} differ")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
