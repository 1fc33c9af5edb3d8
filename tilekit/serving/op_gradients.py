"""Connects a custom op's `backward` to autograd."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..ops.torch_op import refuse_second_order


@dataclass
class Gradients:
    name: str
    backward: Callable[..., Any]
    inputs: int
    """The number of the op's positional parameters."""
    save_outputs: bool
    non_differentiable: Collection[int]
    intermediates: int

    @cached_property
    def _asks_for_needs(self) -> bool:
        return "needs_input_grad" in inspect.signature(self.backward).parameters

    def save(self, ctx: Any, inputs: Any, output: Any, **keyword_only: Any) -> None:
        outputs = output if isinstance(output, tuple | list) else [output]
        returned = len(outputs) - self.intermediates
        # Tensors in lists are saved too, or autograd would not notice a change in place.
        leaves, ctx.structure = tree_flatten(
            (*inputs, *outputs[0 if self.save_outputs else returned :])
        )
        ctx.is_tensor = [isinstance(leaf, torch.Tensor) for leaf in leaves]
        ctx.save_for_backward(*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)))
        ctx.others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        ctx.keywords = keyword_only.get("keyword_only_inputs", {})
        if without := [*self.non_differentiable, *range(returned, len(outputs))]:
            marked = tree_leaves([outputs[position] for position in without])
            ctx.mark_non_differentiable(*(own for own in marked if isinstance(own, torch.Tensor)))
            # Autograd would make zeros for those too.
            ctx.set_materialize_grads(False)
            ctx.layouts = [
                None if position in without else _layout(own)
                for position, own in enumerate(outputs[:returned])
            ]

    def differentiate(self, ctx: Any, *grads: Any) -> Any:
        if self.intermediates:  # which have no gradients, so it would come out wrong
            refuse_second_order(f"Op {self.name}")
        if self.intermediates or self.non_differentiable:
            grads = tuple(map(_or_zeros, grads, ctx.layouts))
        tensors, others = iter(ctx.saved_tensors), iter(ctx.others)
        leaves = [next(tensors if is_tensor else others) for is_tensor in ctx.is_tensor]
        keywords = dict(ctx.keywords)
        if self._asks_for_needs:  # torch leaves out the last arguments that have their defaults
            keywords["needs_input_grad"] = (*ctx.needs_input_grad, *[False] * self.inputs)[
                : self.inputs
            ]
        return self.backward(*grads, *tree_unflatten(leaves, ctx.structure), **keywords)


def _layout(output: Any) -> Any:
    if isinstance(output, list):
        return list(map(_layout, output))
    return (output.shape, output.dtype, output.device) if isinstance(output, torch.Tensor) else None


def _or_zeros(gradient: Any, layout: Any) -> Any:
    if isinstance(layout, list):
        return list(map(_or_zeros, gradient, layout))
    if layout is None or gradient is not None:
        return layout and gradient
    return torch.zeros(layout[0], dtype=layout[1], device=layout[2])
