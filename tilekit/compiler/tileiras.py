"""Finds NVIDIA's Tile IR compiler, asks what it supports, and runs it."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from ..errors import CompilerError
from ..support.locks import fork_safe_lock
from . import frontend, installation

INSTALL = f"{installation.CURE} Or pip install tilekit's `gpu` extra, or set CUTILE_TILEIRAS_PATH."
default_timeout = ContextVar("tilekit.compile_seconds", default=600.0)
_QUESTION_SECONDS = 30.0
# These would point tileiras at another toolkit's ptxas and libnvvm.
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
_STANDARD_ROOT = Path("/usr/local")
_found: dict[tuple[Path, int], "Compiler"] = {}
_spawning = fork_safe_lock()
"""A child forked at that moment would hold the compiler's pipes open."""


def _release(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _candidates() -> Iterator[tuple[str, str | None]]:
    """Where to look, in order: a description, and the directory to search (None for PATH)."""
    if toolkit := os.environ.get("CUDA_TOOLKIT_PATH"):
        yield "CUDA_TOOLKIT_PATH", os.path.join(toolkit, "bin")
    yield "tilekit install-compiler", str(installation.own_folder() / installation.PROGRAMS)
    if nvidia := importlib.util.find_spec("nvidia"):
        for root in nvidia.submodule_search_locations or ():
            yield "pip package", os.path.join(root, "cu13", "bin")
    versioned = sorted(map(str, _STANDARD_ROOT.glob("cuda-*")), key=_release, reverse=True)
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), str(_STANDARD_ROOT / "cuda")]
    for home in filter(None, [*homes, *versioned, "/opt/cuda"]):
        yield "CUDA directory", os.path.join(home, "bin")
    yield "PATH", None


def locate() -> tuple[Path, str]:
    """The compiler's path, and where it was found."""
    if chosen := os.environ.get("CUTILE_TILEIRAS_PATH"):
        if not (os.path.isfile(chosen) and os.access(chosen, os.X_OK)):
            raise CompilerError(
                f"CUTILE_TILEIRAS_PATH is {chosen}, which is no executable file. Point it at"
                " tileiras, or unset it."
            )
        return Path(chosen).absolute(), "CUTILE_TILEIRAS_PATH"
    for origin, directory in _candidates():
        if found := shutil.which("tileiras", path=directory):
            return Path(found).absolute(), origin
    raise CompilerError(
        "The GPU compiler tileiras was not found in $CUDA_TOOLKIT_PATH/bin, the pip package, the"
        f" standard CUDA directories or PATH. {INSTALL}"
    )


def is_installed() -> bool:
    try:
        return bool(locate())
    except CompilerError:
        return False


def find() -> "Compiler":
    path, _ = locate()
    with _spawning:
        identity = path, path.stat().st_mtime_ns
        if identity not in _found:
            _found[identity] = Compiler(path)
        return _found[identity]


def _timeout() -> float:
    from_environment = os.environ.get("CUDA_TILE_COMPILER_TIMEOUT_SEC")
    return frontend.compiler_timeout() or float(from_environment or default_timeout.get())


class Compiler:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.version_text, usage = self._ask("--version"), self._ask("--help")
        version = re.search(r".*(?:V|release )(\d+\.\d+[.\d]*)", self.version_text)
        self.version = version[1] if version else "unknown"
        self.architectures = list(dict.fromkeys(re.findall(r"\bsm_\d+\b", usage)))
        self.has_remarks = "--remarks-output-file" in usage
        known = frontend.BYTECODE_VERSIONS
        # A release accepts bytecode up to its own version.
        accepted = [v for v in known if not version or _release(v) <= _release(self.version)]
        self.bytecode_version = (accepted or known[:1])[-1]

    def _ask(self, flag: str) -> str:
        """No answer is not an error yet: a compile will show what is wrong."""
        try:
            return self._run([flag], min(_timeout(), _QUESTION_SECONDS))
        except CompilerError:
            return ""

    def require(self, architecture: str) -> None:
        name = f"tileiras {self.version} at {self.path}"
        oldest = "13.3" if architecture == "sm_90" else "13.2"
        if self.version != "unknown" and _release(self.version) < _release(oldest):
            raise CompilerError(f"{name} is too old: {architecture} needs {oldest}. {INSTALL}")
        if self.architectures and architecture not in self.architectures:
            raise CompilerError(
                f"{name} cannot compile for {architecture}. It supports"
                f" {', '.join(self.architectures)}. {INSTALL}"
            )

    def compile(
        self, bytecode: bytes, architecture: str, opt_level: int, with_lines: bool = True
    ) -> tuple[bytes, str]:
        """The cubin, and the compiler's remarks as YAML."""
        with tempfile.TemporaryDirectory(prefix="tilekit-") as directory:
            source, cubin, remarks = (
                Path(directory, f"kernel.{s}") for s in ("bc", "cubin", "yaml")
            )
            source.write_bytes(bytecode)
            flags = ["--gpu-name", architecture, f"-O{opt_level}", *["--lineinfo"] * with_lines]
            if with_lines and self.has_remarks:
                flags += [
                    "--remarks=all",
                    "--remark-format=yaml",
                    f"--remarks-output-file={remarks}",
                ]
            self._run([str(source), "-o", str(cubin), *flags], _timeout())
            code = cubin.read_bytes() if cubin.exists() else b""
            said = remarks.read_text(errors="replace") if remarks.exists() else ""
        if not code.startswith(b"\x7fELF"):
            raise CompilerError("tileiras reported success and wrote no cubin.")
        return code, said

    def disassemble(self, tool: str, code: bytes, *flags: str) -> str | None:
        """None if the tool is neither beside tileiras nor where tileiras is looked for."""
        places = (self.path.parent, *(directory for _, directory in _candidates()))
        if not (found := next(filter(None, (shutil.which(tool, path=p) for p in places)), None)):
            return None
        with tempfile.TemporaryDirectory(prefix="tilekit-") as directory:
            (file := Path(directory, "kernel")).write_bytes(code)
            return self._run([*flags, str(file)], _timeout(), found)

    def check(self, architecture: str) -> None:
        """Raises unless this installation compiles a small matmul."""
        bytecode = frontend.small_matmul(self.bytecode_version, architecture)
        try:
            self.compile(bytecode, architecture, 3)
        except CompilerError as error:
            mismatch = installation.mismatch(self.path)
            cause = f"{mismatch} {installation.CURE}" if mismatch else f"{INSTALL}\n{error}"
            raise CompilerError(f"{self.path} cannot compile a small matmul. {cause}") from None

    def _run(self, arguments: list[str], timeout: float, tool: str | None = None) -> str:
        environment = {k: v for k, v in os.environ.items() if k not in _TOOLKIT_VARIABLES}
        try:
            with _spawning:
                process = subprocess.Popen(
                    [tool or self.path, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env=environment,
                    errors="replace",
                    start_new_session=True,
                )
        except OSError as error:
            raise CompilerError(f"tileiras could not start: {error}") from None
        try:
            output, errors = process.communicate(timeout=timeout)
        except BaseException as interruption:
            _kill_with_children(process)
            errors = process.communicate()[1]
            if not isinstance(interruption, subprocess.TimeoutExpired):
                raise
            raise CompilerError(
                f"tileiras timed out after {timeout:g} s. Use smaller tiles, or raise the limit"
                f" with ct.compiler_timeout.\nstderr: {errors}"
            ) from None
        if (status := process.returncode) < 0:
            name = signal.Signals(-status).name
            raise CompilerError(
                f"tileiras was killed by signal {-status} ({name}).\nstderr: {errors}"
            )
        if status:
            raise CompilerError(f"tileiras exited with status {status}.\nstderr: {errors}")
        return output


def _kill_with_children(process: "subprocess.Popen[str]") -> None:
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except (AttributeError, OSError):  # Windows, or it has just ended
        process.kill()
