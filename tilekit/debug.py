"""Looks inside launches on the reference backend: sanitize, trace, break, and catch NaN."""

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilekit_reference.interpreter.group import PADDINGS
from tilekit_reference.interpreter.observer import Observer
from tilekit_reference.interpreter.tracing import LineTracer, LineValue
from tilekit_reference.sanitizer import Finding
from tilekit_reference.sanitizer import SanitizerError as SanitizerError
from tilekit_reference.sanitizer.nonfinite import NonfiniteWatcher, StoredNonfiniteWatcher

from .core import modes
from .core.parameters import names_in
from .errors import ArgumentError
from .sanitizing import Log, Waivers

__all__ = ["LineValue", "Trace", "break_at", "padding", "stop_on_nonfinite", "trace"]

Block = int | tuple[int, ...]


@contextmanager
def sanitize(
    *, unwritten: bool | Collection[str] = False, keep_going: bool = False, orders: int = 0
) -> Iterator[list[Finding]]:
    """Checks this thread's reference launches, and raises SanitizerError at the first finding.

    With `keep_going` no finding raises. The list receives the distinct ones, also from threads
    that have no such block of their own.

    `unwritten` also reports output elements that no block wrote: in the arguments that it names,
    or with True in every array that the kernel stores to. `orders` repeats each launch, on copies,
    in that many other orders of its blocks.
    """
    if type(orders) is not int or orders < 0:
        raise ArgumentError(f"`orders` is {orders!r}. Pass a non-negative int, such as 4.")
    names = unwritten if isinstance(unwritten, bool) else names_in("unwritten", unwritten)
    log, seen = Log(Waivers(), keep_going), set[str]()
    checks = {"sanitizer": log.sanitizer(names, seen), "orders": orders}
    with modes.changed(**checks), modes.shared(**checks) if keep_going else nullcontext():
        yield log.findings
    if seen and not isinstance(names, bool) and (unknown := set(names) - seen):
        raise ArgumentError(
            f"`unwritten` names {sorted(unknown)}, which no launch had. Choose from {sorted(seen)}."
        )


def padding(value: str) -> AbstractContextManager[None]:
    """Has undetermined padding read as "zero", "huge" or "nan" in this thread's launches."""
    if value not in PADDINGS:
        raise ArgumentError(f"The padding `value` is {value!r}. Choose 'zero', 'huge' or 'nan'.")
    return modes.changed(padding=value)


def _blocks(blocks: Collection[Block]) -> list[tuple[int, ...]]:
    chosen = [(block,) if isinstance(block, int) else tuple(block) for block in blocks]
    if not all(1 <= len(b) <= 3 and all(isinstance(i, int) and i >= 0 for i in b) for b in chosen):
        raise ArgumentError(f"`blocks` is {blocks!r}. Pass block ids such as 3 or (1, 0).")
    return [(*block, 0, 0)[:3] for block in chosen]


@dataclass
class Trace:
    """The value of each source line, in the order in which the lines ran."""

    steps: list[LineValue]

    def values(self, line: int | str, block: Block | None = None) -> list[np.ndarray]:
        """Each value of a line, given by its number or by part of its text."""
        wanted = None if block is None else _blocks([block])[0]
        return [s.value for s in self.steps if _matches(s, line) and wanted in (None, s.block)]

    def __str__(self) -> str:
        return "\n".join(map(str, self.steps))


def _matches(step: LineValue, line: int | str) -> bool:
    return line == step.line if isinstance(line, int) else line in step.text


@contextmanager
def trace(*blocks: Block) -> Iterator[Trace]:
    """Records the given blocks (by default, block 0) of each reference launch."""
    result, chosen = Trace([]), _blocks(blocks or [0])
    with modes.observing(lambda: LineTracer(chosen, result.steps.append)):
        yield result


def break_at(
    line: int | str, *blocks: Block, file: str | os.PathLike[str] | None = None
) -> AbstractContextManager[None]:
    """Calls `breakpoint()` each time one of the blocks (by default, block 0) has run a line.

    At the prompt, the kernel's variables hold the latest values that lines assigned to them.
    """
    chosen = _blocks(blocks or [0])

    def observer() -> Observer:
        history: dict[tuple[int, ...], Trace] = {}

        def on_value(step: LineValue) -> None:
            own = history.setdefault(step.block, Trace([]))
            own.steps.append(step)
            if _matches(step, line) and step.file.endswith(os.fspath(file or "")):
                _prompt(step, own)

        return LineTracer(chosen, on_value)

    return modes.observing(observer)


def _prompt(step: LineValue, history: Trace) -> None:
    """Stops in a frame that claims to be the kernel's line, so that pdb lists the right source."""
    own = (s for s in history.steps if s.function == step.function)
    scope: dict[str, Any] = {s.target: s.value for s in own if s.target}
    scope |= {"np": np, "value": step.value, "block": step.block, "trace": history}
    print(f"Block {step.block} ran line {step.line}. See `value` and `trace`.", file=sys.stderr)
    code = compile("\n" * (step.line - 1) + "breakpoint()", step.file, "exec")
    exec(code.replace(co_name=step.function), scope)


def stop_on_nonfinite(*, stored_only: bool = False) -> AbstractContextManager[None]:
    """Raises at the first op that makes a NaN or an infinity that its operands did not hold.

    With `stored_only` it passes over those that never reach a store.
    """
    return modes.observing(StoredNonfiniteWatcher if stored_only else NonfiniteWatcher)
