"""Turns a function that launches kernels into a torch.library op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..core import modes


def custom_op(
    name: str,
    *,
    mutates_args: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
    save_outputs: bool = False,
) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a type-annotated function of tensors. `name` is "namespace::op".

    torch.compile learns the output shapes by running the function with its launches skipped,
    unless `fake` computes them. `backward(*output_grads, *inputs)` returns one gradient, or None,
    for each input; kernels that it launches must be inside ops of their own. With
    `save_outputs` it takes the outputs too, after the inputs.
    """
    import torch

    def decorate(function: Callable[..., Any]) -> Any:
        op = torch.library.custom_op(name, function, mutates_args=mutates_args)

        @functools.wraps(function)
        def without_launches(*args: Any, **kwargs: Any) -> Any:
            with modes.changed(dry=True):
                return function(*args, **kwargs)

        def save(ctx: Any, inputs: Any, output: Any, **keyword_only: Any) -> None:
            if save_outputs:
                inputs = (*inputs, *(output if isinstance(output, tuple | list) else [output]))
            ctx.is_tensor = [isinstance(value, torch.Tensor) for value in inputs]
            ctx.save_for_backward(*(v for v in inputs if isinstance(v, torch.Tensor)))
            ctx.others = [v for v in inputs if not isinstance(v, torch.Tensor)]
            ctx.keywords = keyword_only.get("keyword_only_inputs", {})

        def differentiate(ctx: Any, *grads: Any) -> Any:
            assert backward is not None
            tensors, others = iter(ctx.saved_tensors), iter(ctx.others)
            inputs = [next(tensors if is_tensor else others) for is_tensor in ctx.is_tensor]
            return backward(*grads, *inputs, **ctx.keywords)

        op.register_fake(fake or without_launches)
        if backward:
            op.register_autograd(differentiate, setup_context=save)
        return op

    return decorate
