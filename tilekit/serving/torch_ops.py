"""Turns a function that launches kernels into a torch.library op."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.parameters import names_in
from ..errors import ArgumentError


def custom_op(
    name: str,
    *,
    mutates_args: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
    save_outputs: bool = False,
) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a type-annotated function of tensors. `name` is "namespace::op".

    `mutates_args` names the inputs that its kernels write. torch.compile learns the output shapes
    by running the function with its launches skipped, unless `fake` computes them.
    `backward(*output_grads, *inputs)` returns one gradient, or None, for each input; kernels that
    it launches must be inside ops of their own. With `save_outputs` it takes the outputs too, after
    the inputs.
    """
    import torch
    from torch.utils._pytree import tree_flatten, tree_unflatten

    from .mutations import Mutations

    declared = "unknown" if mutates_args == "unknown" else names_in("mutates_args", mutates_args)

    def save(ctx: Any, inputs: Any, output: Any, **keyword_only: Any) -> None:
        if save_outputs:
            inputs = (*inputs, *(output if isinstance(output, tuple | list) else [output]))
        # Tensors in lists are saved too, or autograd would not notice a change in place.
        leaves, ctx.structure = tree_flatten(inputs)
        ctx.is_tensor = [isinstance(leaf, torch.Tensor) for leaf in leaves]
        ctx.save_for_backward(*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)))
        ctx.others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
        ctx.keywords = keyword_only.get("keyword_only_inputs", {})

    def differentiate(ctx: Any, *grads: Any) -> Any:
        assert backward is not None
        tensors, others = iter(ctx.saved_tensors), iter(ctx.others)
        leaves = [next(tensors if is_tensor else others) for is_tensor in ctx.is_tensor]
        return backward(*grads, *tree_unflatten(leaves, ctx.structure), **ctx.keywords)

    def decorate(function: Callable[..., Any]) -> Any:
        op = torch.library.custom_op(name, function, mutates_args=declared)
        mutations = Mutations(name, function, declared)

        def given_shapes(*args: Any, **kwargs: Any) -> Any:
            assert fake is not None
            mutations.refuse_if_traced()
            result = fake(*args, **kwargs)
            if result is None and not declared and torch._guards.TracingContext.try_get():
                raise ArgumentError(
                    f"Op {name} returns nothing and its `mutates_args` is empty, so torch.compile"
                    " would drop it. Name the inputs that it writes in `mutates_args`."
                )
            return result

        op.register_kernel(None, mutations.run)
        op.register_fake(given_shapes if fake else mutations.shapes)
        if backward:
            op.register_autograd(differentiate, setup_context=save)
        return op

    return decorate
