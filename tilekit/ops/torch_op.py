"""What an operation needs to be a torch op, or a node of autograd: streams and modes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ..arrays import parse_stream
from ..arrays.torch_tensors import torch_stream
from ..core import modes
from ..errors import TilekitError
from ..support.imports import after_import

_AS_IT_IS = nullcontext()


def define(name: str, schema: str) -> Callable[[Callable[..., Any]], Any]:
    return torch.library.custom_op(f"tilekit::{name}", mutates_args=(), schema=schema)


def call(op: str, stream: Any, before: tuple[Any, ...], after: tuple[Any, ...] = ()) -> Any:
    """Calls an op with the stream's handle between its other arguments."""
    # Dynamo hides a torch stream's handle, and guards the stream only once it is compared.
    if isinstance(stream, torch.Stream) and stream == stream:
        return _call_on_torch_stream(op, stream, before, after)
    return _call(op, stream, before, after)


def _call(op: str, stream: Any, before: tuple[Any, ...], after: tuple[Any, ...]) -> Any:
    parsed = parse_stream(stream)
    return getattr(torch.ops.tilekit, op)(*before, parsed and parsed.handle, *after)


def _call_on_torch_stream(op: str, stream: Any, before: Any, after: Any) -> Any:
    return _call(op, stream, before, after)


# Importing dynamo takes as long as importing torch, and most programs never need it.
after_import("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(_call_on_torch_stream))


def is_checked_now() -> bool:
    """A compiled op checks its arguments when it runs. On meta and fake tensors it never does."""
    return not torch.compiler.is_compiling()


def extent(tensor: Tensor | None, axis: int) -> int:
    """For shape functions, which accept anything."""
    return 1 if tensor is None or tensor.dim() <= axis else tensor.shape[axis]


def _stream_for(tensor: Tensor, stream: Any) -> torch.cuda.Stream | None:
    """None if no stream is named, or the tensor is on the host."""
    if (stream := parse_stream(stream)) is None or (device := tensor.get_device()) < 0:
        return None
    return torch_stream(stream, device)


@contextmanager
def joined(handle: int | None, tensor: Tensor) -> Iterator[None]:
    """A graph's other work and its memory are on the current stream, so the two are ordered."""
    if (own := _stream_for(tensor, handle)) is None:
        yield
        return
    current = torch.cuda.current_stream(own.device)
    own.wait_stream(current)
    yield
    current.wait_stream(own)


def made_current(stream: Any, tensor: Tensor) -> AbstractContextManager[Any]:
    """Autograd runs a backward pass on the stream that was current in the forward pass."""
    own = None if stream is None else _stream_for(tensor, stream)
    return _AS_IT_IS if own is None else torch.cuda.stream(own)


def as_in_forward(then: modes.Modes) -> AbstractContextManager[Any]:
    """A backward pass may run after the `with tilekit.backend` block, or in another thread."""
    if then is modes.DEFAULT:
        return _AS_IT_IS
    names = "backend", "target", "exact_mma"
    changes = {name: value for name in names if (value := getattr(then, name))}
    return modes.changed(**changes) if changes else _AS_IT_IS  # any change leaves the warm path


def refuse_second_order(library: str) -> None:
    """Autograd is on during a backward pass only if the gradients are to be differentiated."""
    if torch.is_grad_enabled():
        raise TilekitError(
            f"{library} has no second derivatives, and this backward pass has create_graph=True."
            " Leave that off, or compute this step with plain torch."
        )
