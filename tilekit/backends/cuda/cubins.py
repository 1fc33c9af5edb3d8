"""A specialization compiled for one architecture, and loaded on its devices."""

import contextlib
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import cuda.tile as ct

from tilekit_reference import VERSION
from tilekit_reference.errors import InvalidKernelError

from ... import driver
from ...compiler import cache, frontend, installation, remarks, tileiras
from ...core.keys import CacheKey, details
from ...core.signature import symbol
from ...core.specialization import Specialization
from ...errors import CompilerError

if TYPE_CHECKING:
    from tilekit_reference.ir import Function
    from tilekit_reference.ir.effects import Effects


class Cubin:
    def __init__(
        self,
        key: CacheKey,
        image: bytes,
        written: frozenset[int],
        bytecode_version: str,
        from_cache: bool = False,
    ) -> None:
        self.key, self.image, self.written = key, image, written
        self.bytecode_version, self.from_cache = bytecode_version, from_cache
        self.remarks: list[Any] | None = None
        """The fields of each Remark. A bundle has none, nor has an older cache entry."""
        self.bytecode: Callable[[], bytes] | None = None
        self._handles: dict[int, int] = {}

    def unloaded(self) -> "Cubin":
        """The same code with handles of its own, so that unloading it touches no other user."""
        return Cubin(self.key, self.image, self.written, self.bytecode_version)

    def unload(self) -> None:
        """No launch of it may be pending, or in a graph."""
        while self._handles:
            driver.unload_kernel(self._handles.popitem()[1])

    def load(self, device: int) -> int:
        """The driver's handle."""
        if device not in self._handles:
            with driver.on_device(device):
                self._handles.setdefault(device, driver.load_kernel(self.image, symbol(self.key)))
        return self._handles[device]


@lru_cache(64)
def analyse(bytecode: bytes) -> tuple["Function", "Effects"]:
    with frontend.exclusive:  # imported late, since the cache and bundles say what is written
        from tilekit_reference.ir.bytecode import decode
        from tilekit_reference.ir.effects import Effects
    return (function := decode(bytecode)), Effects.of(function)


def written_by(bytecode: bytes) -> frozenset[int]:
    return analyse(bytecode)[1].written


def compile(
    specialization: Specialization,
    architecture: str,
    with_lines: bool = True,
    with_remarks: bool = False,
    bytecode: bytes | None = None,
) -> Cubin:
    """Without lines, the cubin holds no path of this machine. `bytecode` spares an export."""
    compiler, key = tileiras.find(), specialization.key
    compiler.require(architecture)
    version = compiler.bytecode_version
    if bytecode is None or version != VERSION:
        bytecode = _export_for(compiler, specialization, architecture, with_lines)
    level = frontend.opt_level(details(key).options, architecture)
    facts = {
        "kernel": key.kernel,
        "architecture": architecture,
        "opt_level": level,
        "compiler": compiler.version_text,
    }

    def decodable() -> bytes:
        return bytecode if compiler.bytecode_version == VERSION else specialization.export()

    def run_compiler() -> tuple[cache.Notes, bytes]:
        written = sorted(written_by(decodable()))
        image, said = compiler.compile(bytecode, architecture, level, with_lines)
        return {"written": written, "remarks": remarks.parse(said)}, image

    try:
        notes, image, compiled = cache.fetch(bytecode, facts, run_compiler)
        if with_remarks and "remarks" not in notes:
            notes, image = run_compiler()
    except CompilerError as error:
        raise CompilerError(
            f"Compiling kernel {key.kernel} for {architecture} failed.\nkey: {key}\n"
            f"compiler: {compiler.path} (version {compiler.version})\n{error}\n"
            + _blame(compiler, architecture, decodable())
        ) from None
    written = frozenset(notes["written"]) if "written" in notes else written_by(decodable())
    cubin = Cubin(key, image, written, compiler.bytecode_version, from_cache=not compiled)
    cubin.remarks, cubin.bytecode = notes.get("remarks"), decodable
    return cubin


def _blame(compiler: tileiras.Compiler, architecture: str, bytecode: bytes) -> str:
    from tilekit_reference.ir.verify import verify

    try:
        verify(analyse(bytecode)[0])
    except InvalidKernelError as error:
        return f"The kernel is at fault. {error}"
    try:
        compiler.check(architecture)
    except CompilerError as error:
        return f"The installation is at fault. {error}"
    newer = f" It may need tileiras {VERSION}. {installation.CURE}" * (
        compiler.bytecode_version != VERSION
    )
    return (
        "The installation compiles a small matmul, so this kernel is at fault, or meets a bug of"
        f" the compiler. Try smaller tiles or other options.{newer}"
    )


class _NeedsNewerCompiler(CompilerError, ct.TileUnsupportedFeatureError):
    """It is cuTile's error too, for the programs that catch that."""


def _export_for(
    compiler: tileiras.Compiler, specialization: Specialization, architecture: str, with_lines: bool
) -> bytes:
    versions = frontend.BYTECODE_VERSIONS
    try:
        return specialization.export(compiler.bytecode_version, architecture, with_lines)
    except ct.TileError as error:
        for newer in versions[versions.index(compiler.bytecode_version) + 1 :]:
            with contextlib.suppress(ct.TileError):
                specialization.export(newer, architecture)
                break
        else:
            raise
        raise _NeedsNewerCompiler(
            f"Kernel {specialization.key.kernel} needs tileiras {newer} or newer for"
            f" {architecture}, and {compiler.path} is {compiler.version}. {installation.CURE}\n"
            + error.message,
            error.loc,
        ) from None
