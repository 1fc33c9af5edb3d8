"""Runs a script or a module to its very end, as `python` would, and then has the last word."""

import atexit
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..emulation.patches import Patches

Conclude = Callable[[int, BaseException | None], int]
"""Takes the program's exit status and the error that ended it. Gives the status to exit with."""


def run(name: str, is_module: bool, arguments: Sequence[str], conclude: Conclude) -> int:
    process, threads = os.getpid(), set(threading.enumerate())
    error: BaseException | None = None
    with Patches() as patches:
        patches.attribute(sys, "argv", [name, *arguments])
        folder = Path.cwd() if is_module else Path(name).resolve().parent
        patches.attribute(sys, "path", [str(folder), *sys.path])
        _conclude_on_sudden_exits(patches, conclude)
        handlers = _hold_exit_handlers(patches)
        try:
            start = partial(runpy.run_module, alter_sys=True) if is_module else runpy.run_path
            # The program's globals live on to the end, as under python.
            _globals = start(name if is_module else os.path.abspath(name), run_name="__main__")
        except BaseException as raised:
            error = raised
        status = _status(error)
        if any(not thread.daemon for thread in set(threading.enumerate()) - threads):
            # As at Python's own exit. Joining would wait forever for an idle pool's workers.
            threading._shutdown()  # type: ignore[attr-defined]
        while handlers:
            try:
                handlers.pop()()
            except Exception:
                traceback.print_exc()
    return conclude(status, error) if os.getpid() == process else status


def _status(error: BaseException | None) -> int:
    """Prints what Python would print."""
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if error.code is None or isinstance(error.code, int):
        return (error.code or 0) % 256
    print(error.code, file=sys.stderr)
    return 1


def _hold_exit_handlers(patches: Patches) -> list[partial[Any]]:
    """The program's atexit handlers may launch kernels too."""
    handlers: list[partial[Any]] = []
    forget = atexit.unregister

    def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        handlers.append(partial(function, *args, **kwargs))
        return function

    def unregister(function: Any, /) -> None:
        handlers[:] = [handler for handler in handlers if handler.func != function]
        forget(function)

    patches.attribute(atexit, "register", register)
    patches.attribute(atexit, "unregister", unregister)
    return handlers


def _conclude_on_sudden_exits(patches: Patches, conclude: Conclude) -> None:
    process, leave = os.getpid(), os._exit

    def exit_now(status: int) -> None:
        try:
            if os.getpid() == process:
                status = conclude(status, None)
                sys.stderr.flush()
        finally:
            leave(status)

    def terminate(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            if os.getpid() == process:
                conclude(128 + number, None)
        finally:
            signal.raise_signal(number)

    patches.attribute(os, "_exit", exit_now)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        patches.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
