"""Looks inside launches on the reference backend: sanitize, trace, break, and catch NaN."""

import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilekit_reference.errors import KernelError
from tilekit_reference.interpreter.floats import widen
from tilekit_reference.interpreter.group import Group
from tilekit_reference.interpreter.observer import Observer
from tilekit_reference.interpreter.tracing import LineTracer, LineValue
from tilekit_reference.ir import Op
from tilekit_reference.ir.elements import Array
from tilekit_reference.ir.kinds import ACCESSES, ELEMENTWISE
from tilekit_reference.sanitizer import Sanitizer
from tilekit_reference.sanitizer import SanitizerError as SanitizerError

from .core import modes
from .errors import ArgumentError

__all__ = ["LineValue", "Trace", "break_at", "stop_on_nonfinite", "trace"]

Block = int | tuple[int, ...]


@contextmanager
def sanitize(*, unwritten: bool | Collection[str] = False) -> Iterator[None]:
    """Checks this thread's reference launches, and raises SanitizerError at the first finding.

    `unwritten` also reports output elements that no block wrote: in the arguments that it names,
    or with True in every array that the kernel stores to.
    """
    names = (unwritten,) if isinstance(unwritten, str) else unwritten
    seen: set[str] = set()
    with modes.changed(sanitizer=functools.partial(Sanitizer, names, seen=seen)):
        yield
    if seen and not isinstance(names, bool) and (unknown := set(names) - seen):
        raise ArgumentError(
            f"`unwritten` names {sorted(unknown)}, which no launch had. Choose from {sorted(seen)}."
        )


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


def stop_on_nonfinite() -> AbstractContextManager[None]:
    """Raises at the first op that makes a NaN or an infinity that its operands did not hold."""
    return modes.observing(_NonfiniteWatcher)


class _NonfiniteWatcher(Observer):
    def after(
        self, op: Op, group: Group, operands: Sequence[Array], results: Sequence[Array]
    ) -> None:
        # -inf as a constant or as padding is how kernels mask.
        if not results or op.name in (*ACCESSES, "constant") or not op.type.element.format:
            return
        result = widen(results[0], op.type.element)
        if np.isfinite(result).all():
            return
        typed = zip(operands, (value.type.element for value in op.operands), strict=True)
        inputs = [widen(tile, element) for tile, element in typed if element.format]
        tests: list[tuple[str, Callable[..., Any], Callable[..., Any]]] = [
            ("NaN", np.isnan, np.isnan),
            ("an infinity", np.isinf, lambda tile: ~np.isfinite(tile)),
        ]
        for what, is_bad, explains in tests:
            made = is_bad(result)
            for tile in map(explains, inputs):
                made = made & ~_as_seen_by(op, tile, result.ndim)
            if made.any():
                lane, *element = map(int, np.argwhere(made)[0])
                message = f"`{op.name}` made {what} at element {tuple(element)} of its tile"
                raise KernelError(group.describe(op, lane, message))


def _as_seen_by(op: Op, mask: Array, rank: int) -> Array:
    """Which results an operand's marked elements could have reached."""
    if op.name in ELEMENTWISE:
        return mask
    return mask.reshape(len(mask), -1).any(axis=1).reshape(-1, *[1] * (rank - 1))
