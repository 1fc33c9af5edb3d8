"""Compiles for, loads on and launches on the GPU."""

from functools import cached_property

from ... import driver
from ...arrays import HOST
from ...core import convention, modes
from ...core.backend import Backend, Launch
from ...core.specialization import Specialization, Target
from ...errors import ArgumentError, RecompileError
from ...support import caller
from . import cubins, staging, streams, tables
from .cubins import Cubin
from .packing import packed

_UNWATCHED = (
    "The sanitizer and tracer do not see launches on the GPU. To check GPU data, launch under"
    ' tilekit.backend("reference").'
)


class CudaBackend(Backend):
    """With an architecture named, compiling and warming need no GPU."""

    def __init__(self, device: int | None, architecture: str | None) -> None:
        self.named_device = device
        self.architecture = architecture or driver.device(self.device).architecture
        self.target = Target("cuda", self.architecture)

    @cached_property
    def device(self) -> int:
        return driver.current_device() if self.named_device is None else self.named_device

    def multiprocessors(self) -> int | None:
        return driver.device(self.device).multiprocessors if self._is_at_hand() else None

    def gpu_name(self) -> str | None:
        return driver.device(self.device).name if self._is_at_hand() else None

    def compile(self, specialization: Specialization) -> Cubin:
        return cubins.compile(specialization, self.architecture)

    def warm(self, specialization: Specialization) -> None:
        cubin = specialization.build(self.target, self.compile)
        if self._is_at_hand():
            cubin.load(self.device)

    def launch(self, launch: Launch) -> Cubin:
        mode = modes.current.get()
        if (mode.sanitizer or mode.observers) and not (mode.is_unwatched or modes.forced_backend()):
            caller.warn(_UNWATCHED)
        arguments, device = launch.arguments, self.device
        stream = streams.choose(launch.stream, arguments.views, device)

        def submit(placed: Launch) -> None:
            with tables.uploader(device, stream) as table_of:
                packed(cubin, device, placed, stream, table_of)()

        # Another thread's capture would otherwise forbid this one to allocate or to wait.
        with driver.on_device(device), driver.outside_capture():
            cubin = self.cubin(launch, stream)
            outputs = convention.outputs(arguments, cubin.written)
            if arguments.device == HOST:
                with staging.copied_to_device(arguments.views, outputs, device, stream) as copies:
                    submit(launch.moved(copies, device))
            else:
                others = streams.pending(arguments.views, launch.stream, stream)
                streams.acquire(arguments.views, stream, others)
                submit(launch)
                streams.release(arguments.views, stream, others)
        return cubin

    def prepare(self, launch: Launch) -> Cubin:
        stream = streams.choose(launch.stream, launch.arguments.views, self.device)
        with driver.on_device(self.device):
            return self.cubin(launch, stream)

    def _is_at_hand(self) -> bool:
        return driver.has_device() and driver.device(self.device).architecture == self.architecture

    def cubin(self, launch: Launch, stream: int) -> Cubin:
        key, actual = launch.arguments.key, driver.device(self.device).architecture
        if actual != self.architecture:
            raise ArgumentError(
                f"`target` is {self.architecture} and cuda:{self.device} is {actual}. Launch"
                " without a target, or only warm up under it."
            )

        def compile_unless_capturing(specialization: Specialization) -> Cubin:
            if driver.is_capturing(stream):
                raise RecompileError(
                    f"Kernel {key.kernel} would compile while its stream is being captured into a"
                    f" CUDA graph. Call warmup before the capture, for {key}"
                )
            return self.compile(specialization)

        cubin = launch.family.code_for(key, self.target, compile_unless_capturing)
        cubin.load(self.device)
        return cubin
