"""Turns a call of ordinary Python into a function that repeats it, fast, for similar arguments.

The call runs again on Symbols. Each decision that it makes on one becomes a guard, and each
computation a line of source. So the generated function accepts only what the code itself accepts.
Outside a trace, the functions here do the plain thing.
"""

from .traces import UntraceableError, is_recording
from .values import (
    assume,
    call,
    concrete,
    effect,
    example_of,
    folded,
    identity,
    is_between,
    mark_sizes,
    opaque,
    run,
    varies,
    watch,
)
from .warm_paths import WarmPath
