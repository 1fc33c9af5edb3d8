"""`frozen`, which is the one mode that covers every thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

from .. import symbolic

blocks: dict[object, tuple[int, bool]] = {}
"""For each open `frozen` block, oldest first: its thread, and whether it only warns."""


@contextmanager
def frozen(*, warn: bool = False) -> Iterator[None]:
    """In every thread, a launch that would compile raises RecompileError, or warns."""
    blocks[token := object()] = get_ident(), warn
    try:
        yield
    finally:
        del blocks[token]


def only_warns() -> bool:
    """A thread's innermost block speaks for it, and the strictest thread decides."""
    return all(dict(blocks.copy().values()).values())


def is_frozen() -> bool:
    return symbolic.assume(bool(blocks), "{}", blocks)
