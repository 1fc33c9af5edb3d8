"""Runs generated matrix products on a Hopper GPU, compares exact_mma's bits, and records them.

cd tests && python -m hardware.record_products
"""

import argparse
import json
import lzma
import multiprocessing
import sys
from itertools import cycle, islice
from pathlib import Path

import tilekit

from . import products
from .record import examples

RECORDING = Path(__file__).with_name("products.xz")
FORMAT = {"format": "tilekit product recording", "version": 1}
KINDS_OF_VALUES = 3
"""For each kernel."""


def generate(count):
    """Kernels, each with the kinds of values and the seeds of its inputs."""
    kernels, seed = {}, 0
    while len(kernels) < count:
        kernels |= dict.fromkeys(examples(products.kernels(), seed := seed + 1))
    inputs = ((values, seed) for seed, values in enumerate(cycle(products.VALUES)))
    return [(kernel, list(islice(inputs, KINDS_OF_VALUES))) for kernel in list(kernels)[:count]]


def run_both(kernel, inputs):
    """For each input: the row to record, and the outcome."""
    built, rows = kernel.build(), []
    for values, seed in inputs:
        arguments = products.inputs(kernel, values, seed)
        theirs = products.digest(products.run(built, arguments, "cuda")[0])
        ours, is_modelled = products.run(built, arguments, "reference")
        outcome = "same" if products.digest(ours) == theirs else "differs"
        rows.append(([kernel, values, seed, theirs], outcome if is_modelled else None))
    return rows


def save(path, gpu, rows):
    path.write_bytes(lzma.compress(json.dumps(FORMAT | {"gpu": gpu, "products": rows}).encode()))


def load(path):
    """Each kernel's inputs, with digests of the GPU's results."""
    document, recorded = json.loads(lzma.decompress(path.read_bytes())), {}
    assert FORMAT.items() <= document.items()
    for kernel, *rest in document["products"]:
        recorded.setdefault(products.Kernel(*kernel), []).append(rest)
    return recorded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", type=int, default=700)
    parser.add_argument("--output", type=Path, default=RECORDING)
    options = parser.parse_args()
    if not (gpu := tilekit.gpu_status()) or gpu.architecture != "sm_90":
        sys.exit(gpu.reason or f"This needs sm_90, and {gpu.name} is {gpu.architecture}.")
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = [r for rows in pool.starmap(run_both, generate(options.kernels), 1) for r in rows]
    save(options.output, gpu.name, modelled := [row for row, outcome in results if outcome])
    print(*(failed := [row for row, outcome in results if outcome == "differs"]), sep="\n")
    print(f"{gpu.name}: {len(results)} products, {len(modelled)} modelled, {len(failed)} differ")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
