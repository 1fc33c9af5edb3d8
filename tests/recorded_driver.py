"""Decodes what each launch hands to the driver, so that tests can compare the two paths.

Without a GPU the driver is a stand-in, and torch's host tensors count as being on device 0. That
tests the warm path's logic and no GPU code. The tests marked `gpu` record the real driver.
"""

import ctypes
import struct
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tilekit import driver
from tilekit.arrays import HOST, View, dlpack, torch_tensors
from tilekit.arrays.numpy_arrays import NUMPY
from tilekit.backends import reference
from tilekit.backends.cuda import cubins, packing, tables
from tilekit.backends.cuda.backend import CudaBackend
from tilekit.core.arguments import Scalar
from tilekit.core.keys import ArrayKey, CacheKey, ScalarKey, details
from tilekit.core.specialization import Family
from tilekit.driver.devices import Device
from tilekit.moe.plans import gating, grouped, passes, routing
from tilekit.ops.running import Runner

_FORMATS = {"bool_": "?", "int32": "i", "int64": "q", "float32": "f"}


class Submitted(NamedTuple):
    key: CacheKey
    """That of the code that was launched."""
    grid: tuple
    stream: int
    starts_early: bool
    parameters: tuple
    """The bytes of each. For a list, the words of its table."""


@dataclass
class Recorder:
    launches: list = field(default_factory=list)
    general_launches: int = 0
    orderings: list = field(default_factory=list)
    current_stream: int = 0
    interprets: bool = False
    """Without a GPU: whether the reference backend runs the decoded launches."""

    def take(self):
        launches, self.launches = self.launches, []
        return launches


def formats_of(key):
    for _, leaf in details(key).leaves:
        if isinstance(leaf, ScalarKey):
            yield _FORMATS[leaf.dtype]
        elif isinstance(leaf, ArrayKey) and leaf.is_list:
            yield from ("table", "i")
        elif isinstance(leaf, ArrayKey):
            yield from ("Q", *_FORMATS[leaf.index_dtype] * 2 * len(leaf.shape))


def interpret(specialization, launch):
    pairs = zip(formats_of(launch.key), launch.parameters, strict=True)
    numbers, values = (struct.unpack(format, data)[0] for format, data in pairs), []
    for name, leaf in details(launch.key).leaves:
        if isinstance(leaf, ScalarKey):
            values.append(Scalar(leaf.dtype, next(numbers)))
        elif isinstance(leaf, ArrayKey):
            address = next(numbers)
            layout = [tuple(next(numbers) for _ in leaf.shape) for _ in range(2)]
            values.append(View(name, NUMPY, None, None, address, *layout, leaf.dtype, HOST))
    backend = reference.ReferenceBackend("sm_90")
    program = specialization.build(backend.target, backend.compile)
    run = reference.Run(program.name, launch.grid)
    reference.interpret(program, run, SimpleNamespace(values=values), [])


def install(patch: pytest.MonkeyPatch, has_gpu: bool) -> Recorder:
    recorder, loaded, uploaded, sources = Recorder(), {}, {}, {}
    if not has_gpu:
        _stand_in_for_the_driver(patch, recorder, sources)
    # The MoE calls outlive a test, so each gets a new warm path and new code for its length.
    for runner in (
        gating._forward,
        gating._backward,
        grouped.forward,
        grouped.backward,
        routing.run,
        passes.forward,
        passes.backward,
        passes.forward_with_routing,
    ):
        patch.setattr(runner, "_path", Runner(runner._check)._path)
    for family in Family.living.values():
        if not has_gpu and str(family.function.__module__).startswith("tilekit."):
            for name in ("ready", "_known", "_substitutes"):
                patch.setattr(family, name, {})
    load, upload, general, real = (
        cubins.Cubin.load,
        tables.upload,
        CudaBackend.launch,
        packing._untyped,
    )

    def loading(cubin, device):
        loaded[handle := load(cubin, device)] = cubin.key
        return handle

    def uploading(device, stream, words):
        uploaded[address := upload(device, stream, words)] = tuple(words)
        return address

    def counting(backend, launch):
        recorder.general_launches += 1
        return general(backend, launch)

    def submit(config, handle, pointers, extra):
        def address(argument):
            return ctypes.cast(argument, ctypes.c_void_p).value

        def read(format, at):
            data = ctypes.string_at(at, 8 if format == "table" else struct.calcsize(format))
            return uploaded[int.from_bytes(data, "little")] if format == "table" else data

        if has_gpu and (status := real("cuLaunchKernelEx")(config, handle, pointers, extra)):
            return status
        key = loaded[address(handle)]
        *grid, stream, _, early = struct.unpack("<3I20xQQQ", ctypes.string_at(address(config), 56))
        parameters = tuple(map(read, formats_of(key), pointers._obj))
        recorder.launches.append(Submitted(key, tuple(grid), stream, bool(early), parameters))
        if recorder.interprets and not has_gpu:
            interpret(sources[key], recorder.launches[-1])
        return 0

    patch.setattr(cubins.Cubin, "load", loading)
    patch.setattr(tables, "upload", uploading)
    patch.setattr(CudaBackend, "launch", counting)
    patch.setattr(packing, "_untyped", lambda name: submit if "Launch" in name else real(name))
    return recorder


def _stand_in_for_the_driver(patch, recorder, sources):
    def compile(backend, specialization):
        sources[specialization.key] = specialization
        written = cubins.written_by(specialization.export(architecture="sm_90"))
        return cubins.Cubin(specialization.key, b"", written, "13.5")

    for name, function in {
        "has_device": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device_of": lambda address: 0,
        "device": lambda number: Device("no GPU", "sm_90", 132),
        "on_device": nullcontext,
        "outside_capture": nullcontext,
        "is_capturing": lambda stream: False,
        "order": lambda *streams: recorder.orderings.append(streams),
        "keep_alive": lambda *_: None,
    }.items():
        patch.setattr(driver, name, function)
    patch.setattr(CudaBackend, "compile", compile)
    patch.setattr(cubins.Cubin, "load", lambda cubin, device: id(cubin))
    patch.setattr(tables, "upload", lambda device, stream, words: abs(hash(tuple(words))))
    patch.setattr(tables, "free", lambda *_: None)
    patch.setattr(torch_tensors, "HOST", 0)
    patch.setattr(dlpack, "HOST", 0)
    patch.setattr(dlpack.DLPack, "before_use", lambda *_: None)
    patch.setattr(torch_tensors.Torch, "current_stream", lambda _: current_stream)

    def current_stream(device):
        return recorder.current_stream
