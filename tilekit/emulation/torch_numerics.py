"""Makes torch on the CPU round as it does on a GPU, since programs check kernels against it."""

from collections.abc import Callable
from typing import Any

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "linear"}
# On a GPU these accumulate 16-bit floats in float32. On a CPU they are less exact, or very slow.
_ACCUMULATING = {*_PRODUCTS, "layer_norm", "group_norm", "rms_norm", "scaled_dot_product_attention"}


def call(torch: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if function is not torch.nn.functional.scaled_dot_product_attention:
        return _call_widened(torch, function, args, kwargs)
    from torch.nn.attention import SDPBackend, sdpa_kernel

    # The program may have allowed only backends that a CPU lacks.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return _call_widened(torch, function, args, kwargs)


def _allows_tf32(torch: Any) -> bool:
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )


def _as_tf32(torch: Any, tensor: Any) -> Any:
    bits = tensor.detach().view(torch.int32)
    rounded = ((bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF).view(torch.float32)
    return tensor + (rounded - tensor.detach()).nan_to_num(0)  # gradients pass through


def _call_widened(torch: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    accumulates = getattr(function, "__name__", "") in _ACCUMULATING and "out" not in kwargs
    dtype = getattr(args[0], "dtype", None) if accumulates and args else None
    if dtype is torch.float32 and function.__name__ in _PRODUCTS and _allows_tf32(torch):
        args = (*(_as_tf32(torch, tensor) for tensor in args[:2]), *args[2:])
    if dtype not in (torch.float16, torch.bfloat16):
        return function(*args, **kwargs)

    def widen(value: Any) -> Any:
        return value.double() if getattr(value, "dtype", None) == dtype else value

    return function(*map(widen, args), **{k: widen(v) for k, v in kwargs.items()}).to(dtype)
