"""Turns a function that launches kernels into a torch.library op."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..core import modes
from ..core.parameters import names_in
from ..errors import ArgumentError
from ..support import caller


def custom_op(
    name: str,
    *,
    mutates_args: Sequence[str] = (),
    backward: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
    save_outputs: bool = False,
    non_differentiable: Collection[int] = (),
    intermediates: int = 0,
    autocast: Any = False,
) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a type-annotated function of tensors. `name` is "namespace::op".

    `mutates_args` names the inputs that its kernels write. torch.compile learns the output shapes
    by running the function with its launches skipped, unless `fake` computes them.
    `backward(*output_grads, *inputs)` returns one gradient, or None, for each input; kernels that
    it launches must be inside ops of their own. With `save_outputs` it takes the outputs too, after
    the inputs. If it has a parameter `needs_input_grad`, that receives a flag for each input.

    `non_differentiable` has the positions of the outputs that get no gradient. The last
    `intermediates` outputs are not returned to the caller, and end the arguments of `backward`.
    Under autocast, float inputs are cast to the dtype in `autocast`, or with True to autocast's.
    """
    import torch

    from .mutations import Mutations
    from .op_gradients import Gradients
    from .op_shapes import is_being_compiled

    declared = "unknown" if mutates_args == "unknown" else names_in("mutates_args", mutates_args)
    is_dtype = isinstance(autocast, torch.dtype) and autocast.is_floating_point
    if not (is_dtype or isinstance(autocast, bool)):
        raise ArgumentError(f"`autocast` is {autocast!r}. Pass True, False or a float dtype.")

    def decorate(function: Callable[..., Any]) -> Any:
        schema = torch._C.parse_schema(
            name + torch.library.infer_schema(function, mutates_args=declared)
        )
        positions = _checked_outputs(len(schema.returns), non_differentiable, intermediates)
        if (positions or intermediates) and not backward:
            raise ArgumentError(
                "`non_differentiable` and `intermediates` serve a backward pass. Pass `backward`."
            )
        op = torch.library.custom_op(name, function, mutates_args=declared)
        mutations = Mutations(name, function, declared)

        def given_shapes(*args: Any, **kwargs: Any) -> Any:
            assert fake is not None
            mutations.refuse_if_traced()
            result = fake(*args, **kwargs)
            if result is None and not declared and is_being_compiled():
                raise ArgumentError(
                    f"Op {name} returns nothing and its `mutates_args` is empty, so torch.compile"
                    " would drop it. Name the inputs that it writes in `mutates_args`."
                )
            if (dry := modes.current.get().dry) and not (
                dry.only_finds_shapes or is_being_compiled()
            ):
                _collect_launches(name, function, args, kwargs)
            return result

        op.register_kernel(None, mutations.run)
        op.register_fake(given_shapes if fake else mutations.shapes)
        if backward:
            inputs = sum(not argument.kwarg_only for argument in schema.arguments)
            own = Gradients(name, backward, inputs, save_outputs, positions, intermediates)
            op.register_autograd(own.differentiate, setup_context=own.save)
        if autocast:
            _register_autocast(op, schema, autocast)
        return _hiding(op, function, len(schema.returns) - intermediates) if intermediates else op

    return decorate


def _checked_outputs(outputs: int, non_differentiable: Any, intermediates: Any) -> tuple[int, ...]:
    if type(intermediates) is not int or not 0 <= intermediates < max(outputs, 1):
        raise ArgumentError(
            f"`intermediates` is {intermediates!r}, and the op has {outputs} output(s). Pass the"
            " number of the last ones that the caller is not to get, which leaves at least one."
        )
    returned = range(outputs - intermediates)
    given = (
        non_differentiable if isinstance(non_differentiable, Collection) else [non_differentiable]
    )
    if not all(type(position) is int and position in returned for position in given):
        raise ArgumentError(
            f"`non_differentiable` is {non_differentiable!r}. Pass positions among the"
            f" {len(returned)} output(s) that the op returns, counting from 0."
        )
    return tuple(given)


def _collect_launches(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Inside `warming`, torch runs only the `fake` of an op whose tensors have no data."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        caller.warn(
            f"Op {name} does not run to its end without data, so its later launches are not warmed."
            f" Warm it with real tensors. It failed with: {error}"
        )


def _hiding(op: Any, function: Callable[..., Any], returned: int) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = op(*args, **kwargs)
        return outputs[0] if returned == 1 else outputs[:returned]

    functools.update_wrapper(call, function, updated=())
    vars(call).update(op=op, __signature__=inspect.signature(function))
    return call


def _register_autocast(op: Any, schema: Any, dtype: Any) -> None:
    """torch's own `register_autocast` has one fixed dtype, and casts an input that is written."""
    import torch
    from torch.utils._pytree import tree_map_only

    keys = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
    is_written = [bool(own.alias_info and own.alias_info.is_write) for own in schema.arguments]

    def cast(device: str, tensor: Any) -> Any:
        # As in autocast, doubles are left alone. So is FP8, which comes with scales.
        is_plain = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        wanted = torch.get_autocast_dtype(device) if dtype is True else dtype
        return tensor.to(wanted) if is_plain and tensor.device.type == device else tensor

    def run(device: str, *args: Any, **kwargs: Any) -> Any:
        convert = functools.partial(tree_map_only, torch.Tensor, functools.partial(cast, device))
        own = [arg if kept else convert(arg) for arg, kept in zip(args, is_written, strict=False)]
        key = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, keys[device]))
        with torch._C._ExcludeDispatchKeyGuard(key):
            return op._opoverload(*own, **kwargs)

    for device, key in keys.items():
        op._lib.impl(op._name, functools.partial(run, device), key)
