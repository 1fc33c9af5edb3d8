"""The limits of each architecture, and the peak rates of some GPUs, from NVIDIA's data sheets."""

import re
from typing import TYPE_CHECKING, NamedTuple

from .. import driver
from ..compiler.resources import Resources
from ..errors import ArgumentError

if TYPE_CHECKING:
    from tilekit_reference.interpreter.cost import Unit

_REGISTERS, _REGISTER_GRAIN, _WARP, _SCHEDULERS = 65536, 8, 32, 4
_GEFORCE = "^RTX|GeForce"
"""Their tensor cores add in float32 at half the rate of the same chip on a professional card."""


class Multiprocessor(NamedTuple):
    shared_kib: int
    threads: int
    blocks: int
    tensor_flops: int
    """For each clock, with 16-bit inputs."""
    float32_flops: int = 256
    reserved_bytes: int = 0
    """Shared memory that CUDA takes for each block. From sm_90 on, a cubin counts it itself."""

    @property
    def has_tensor_memory(self) -> bool:
        return self.tensor_flops >= _BLACKWELL.tensor_flops

    def blocks_that_fit(self, kernel: Resources) -> int:
        warps = -(-kernel.threads // _WARP)
        per_warp = -(-max(kernel.registers, 1) // _REGISTER_GRAIN) * _REGISTER_GRAIN * _WARP
        by_registers = _REGISTERS // _SCHEDULERS // per_warp * _SCHEDULERS // warps
        by_memory = self.shared_kib * 1024 // max(kernel.shared_bytes + self.reserved_bytes, 1024)
        return min(self.blocks, self.threads // kernel.threads, by_registers, by_memory)


_SMALL, _BLACKWELL = Multiprocessor(100, 1536, 16, 1024), Multiprocessor(228, 2048, 32, 8192)
MULTIPROCESSORS = {
    "sm_80": Multiprocessor(164, 2048, 32, 2048, 128, reserved_bytes=1024),
    "sm_87": Multiprocessor(164, 1536, 16, 2048, reserved_bytes=1024),
    "sm_90": Multiprocessor(228, 2048, 32, 4096),
    "sm_110": Multiprocessor(228, 1536, 24, 8192),
    **dict.fromkeys(["sm_86", "sm_88"], _SMALL._replace(reserved_bytes=1024)),
    "sm_89": _SMALL._replace(blocks=24, reserved_bytes=1024),
    **dict.fromkeys(["sm_120", "sm_121"], _SMALL._replace(blocks=24)),
    **dict.fromkeys(["sm_100", "sm_103", "sm_107"], _BLACKWELL),
}


class Gpu(NamedTuple):
    name: str
    architecture: str
    multiprocessors: int
    hertz: float
    bytes_per_second: float

    def flops_per_second(self, unit: "Unit") -> float:
        rates = MULTIPROCESSORS[self.architecture]
        if unit.is_tensor:
            per_clock = rates.tensor_flops * 16 / unit.input_bits
            if unit.sums_in_float32 and re.search(_GEFORCE, self.name):
                per_clock /= 2
        else:
            per_clock = rates.float32_flops * (2 if unit.input_bits == 16 else 1)
        return per_clock * self.multiprocessors * self.hertz


NAMED = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", "sm_80", 108, 1.41e9, 2.039e12),
        Gpu("A10", "sm_86", 72, 1.695e9, 0.6e12),
        Gpu("L40S", "sm_89", 142, 2.52e9, 0.864e12),
        Gpu("L4", "sm_89", 58, 2.04e9, 0.3e12),
        Gpu("RTX 4090", "sm_89", 128, 2.52e9, 1.008e12),
        Gpu("H200", "sm_90", 132, 1.98e9, 4.8e12),
        Gpu("H100", "sm_90", 132, 1.98e9, 3.35e12),
        Gpu("B200", "sm_100", 148, 1.965e9, 8e12),
        Gpu("RTX 5090", "sm_120", 170, 2.41e9, 1.792e12),
    )
}


def named(name: str) -> Gpu:
    if name not in NAMED:
        raise ArgumentError(f"`gpu` is {name!r}. Choose one of {', '.join(NAMED)}.")
    return NAMED[name]


def typical(architecture: str) -> Gpu | None:
    return next((gpu for gpu in NAMED.values() if gpu.architecture == architecture), None)


def at_hand(device: int) -> Gpu:
    hertz, bytes_per_second, _ = driver.rates(device)
    return Gpu(*driver.device(device), hertz, bytes_per_second)
