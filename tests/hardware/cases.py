"""A kernel as text with its inputs, and a compact file of such cases with the GPU's results."""

import hashlib
import json
import linecache
import lzma
from dataclasses import dataclass, field

import cuda.tile as ct
import numpy as np

import tilekit
from tilekit.arrays.dtypes import name_of, numpy_dtype

FORMAT = {"format": "tilekit hardware recording", "version": 1}


def kernel_from(source, **scope):
    file = f"<generated {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    source = f"import cuda.tile as ct\nR = ct.RoundingMode\n{source}"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return tilekit.tile_kernel(scope["kernel"])


@dataclass
class Case:
    name: str
    source: str
    grid: tuple
    arrays: list
    views: list
    """For each array, Python text that makes the kernel's argument from `a`."""
    outputs: list
    """(array number, row or None, label)."""
    scalars: list = field(default_factory=list)
    recorded: dict = field(default_factory=dict)

    def arguments(self):
        arrays = [array.copy() for array in self.arrays]
        views = [eval(view, {"a": a}) for view, a in zip(self.views, arrays, strict=True)]
        return arrays, (*views, *self.scalars)

    def run(self, backend):
        arrays, arguments = self.arguments()
        with tilekit.backend(backend):
            kernel_from(self.source)[tuple(self.grid)](*arguments)
        return {number: arrays[number] for number, _, _ in self.outputs}

    def run_under_nvidias_launcher(self):
        import torch

        def on_gpu(array):
            dtype = getattr(torch, array.dtype.name)
            return torch.from_numpy(array.reshape(-1).view(np.uint8)).cuda().view(dtype)

        arrays, arguments = self.arguments()
        memory = list(map(on_gpu, arrays))
        views = [
            tensor.as_strided(
                view.shape,
                [stride // view.itemsize for stride in view.strides],
                (view.ctypes.data - array.ctypes.data) // view.itemsize,
            )
            for tensor, array, view in zip(memory, arrays, arguments, strict=False)
        ]
        kernel = ct.kernel(kernel_from(self.source).__wrapped__)
        ct.launch(torch.cuda.current_stream(), tuple(self.grid), kernel, (*views, *self.scalars))
        return {n: tilekit.to_host(memory[n]).reshape(arrays[n].shape) for n, _, _ in self.outputs}


def save(path, gpu, cases):
    blob = bytearray()

    def stash(array):
        # Byte planes compress far better than whole elements.
        blob.extend(array.reshape(-1, 1).view(np.uint8).T.tobytes())
        return [name_of(array.dtype), array.shape]

    rows = [
        vars(case)
        | {
            "arrays": [stash(array) for array in case.arrays],
            "recorded": [[number, stash(array)] for number, array in case.recorded.items()],
        }
        for case in cases
    ]
    header = json.dumps(FORMAT | {"gpu": gpu, "cases": rows}).encode()
    path.write_bytes(lzma.compress(header + b"\n" + blob))


def load(path):
    header, _, blob = lzma.decompress(path.read_bytes()).partition(b"\n")
    document, position = json.loads(header), 0
    assert FORMAT.items() <= document.items()

    def fetch(dtype, shape):
        nonlocal position
        dtype, count = numpy_dtype(dtype), int(np.prod(shape))
        planes = np.frombuffer(blob, np.uint8, count * dtype.itemsize, position)
        position += planes.size
        return planes.reshape(dtype.itemsize, count).T.copy().view(dtype).reshape(shape)

    cases = []
    for row in document["cases"]:
        arrays = [fetch(*array) for array in row["arrays"]]
        recorded = {number: fetch(*array) for number, array in row["recorded"]}
        cases.append(Case(**row | {"arrays": arrays, "recorded": recorded}))
    return cases
