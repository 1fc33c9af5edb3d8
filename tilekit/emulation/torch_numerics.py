"""Makes torch on the CPU round as it does on a GPU, since programs check kernels against it."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ATTENTION = "scaled_dot_product_attention"
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "linear"}
_CONTRACTIONS = {
    *_PRODUCTS, _ATTENTION, "__rmatmul__", "addbmm", "addmm", "baddbmm", "conv1d", "conv2d",
    "conv3d", "einsum", "multi_head_attention_forward", "mv",
}  # fmt: skip
# On a GPU these accumulate 16-bit floats in float32. On a CPU they are less exact, or very slow.
_ACCUMULATING = {*_CONTRACTIONS, "layer_norm", "group_norm", "rms_norm"}
_WIDENING = {"mm": 2, "bmm": 2, "addmm": 3, "baddbmm": 3}
"""These take an `out_dtype` on a GPU, after so many tensors."""
_SLAB = 1 << 18
_AUTOCAST_TO_FLOAT32 = {
    "__pow__", "binary_cross_entropy_with_logits", "cosine_similarity", "cross_entropy", "cumprod",
    "cumsum", "exp", "expm1", "group_norm", "kl_div", "l1_loss", "layer_norm", "log", "log10",
    "log1p", "log2", "log_softmax", "logsumexp", "mse_loss", "nll_loss", "norm", "normalize", "pow",
    "prod", "reciprocal", "rsqrt", "smooth_l1_loss", "softmax", "softplus", "sum",
}  # fmt: skip


def call(torch: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a function of tensors that are on the pretended GPU."""
    name, halves = getattr(function, "__name__", ""), (torch.float16, torch.bfloat16)
    if kwargs.get("out") is not None:
        return function(*args, **kwargs)
    if name in _CONTRACTIONS and torch.is_autocast_enabled("cuda"):
        narrow = torch.get_autocast_dtype("cuda")
        args, kwargs = _cast((args, kwargs), (torch.float32, *halves), narrow)
    elif name in _AUTOCAST_TO_FLOAT32 and torch.is_autocast_enabled("cuda"):
        args, kwargs = _cast((args, kwargs), halves, torch.float32)
    if name in _WIDENING and (wide := _widened_product(torch, function, args, kwargs)) is not None:
        return wide
    if name in _CONTRACTIONS and _mixes_dtypes(torch, name, args, kwargs):
        return function(*args, **kwargs)  # which refuses them, as on a GPU
    if name != _ATTENTION:
        return (
            _accumulate(torch, function, args, kwargs)
            if name in _ACCUMULATING
            else function(*args, **kwargs)
        )
    from torch.nn.attention import SDPBackend, sdpa_kernel

    # The program may have allowed only backends that a CPU lacks.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return _accumulate(torch, function, args, kwargs)


def _widened_product(torch: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """None if the call has no `out_dtype`."""
    count, options = _WIDENING[function.__name__], dict(kwargs)
    dtype = options.pop("out_dtype", args[count] if len(args) > count else None)
    if not isinstance(dtype, torch.dtype):
        return None
    left, right = (tensor.dtype for tensor in args[count - 2 : count])
    if left != right or dtype not in (left, torch.float32) or left == torch.float64 != dtype:
        raise RuntimeError(f"{function.__name__} cannot give {dtype} from {left} and {right}.")
    tensors = _cast(args[:count], (torch.float16, torch.bfloat16), torch.float32)
    return function(*tensors, **options).to(dtype)


def _mixes_dtypes(torch: Any, name: str, args: Any, kwargs: Any) -> bool:
    if name == "multi_head_attention_forward":
        args, kwargs = args[:3], {}
    elif name == _ATTENTION:  # a mask may be float32
        args, kwargs = args[:3], {key: kwargs.get(key) for key in ("query", "key", "value")}
    given = (*args, *kwargs.values())
    flat = (item for own in given for item in (own if type(own) in (tuple, list) else [own]))
    return len({value.dtype for value in flat if torch.is_tensor(value)}) > 1


def _cast(value: Any, dtypes: tuple[Any, ...], to: Any) -> Any:
    if isinstance(value, dict):
        return {key: _cast(item, dtypes, to) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_cast(item, dtypes, to) for item in value)
    return value.to(to) if getattr(value, "dtype", None) in dtypes else value


def _allows_tf32(torch: Any) -> bool:
    matmul = torch.backends.cuda.matmul
    return (
        matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    )


def _as_tf32(torch: Any, tensor: Any) -> Any:
    bits = tensor.detach().view(torch.int32)
    rounded = (bits >> 13).bitwise_and_(1).add_(bits).add_(0xFFF).bitwise_and_(~0x1FFF)
    # The step keeps a NaN as it is, and lets gradients through.
    return tensor + rounded.view(torch.float32).sub_(tensor.detach()).nan_to_num_(0)


def _accumulate(torch: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    dtype = next((v.dtype for v in (*args, *kwargs.values()) if torch.is_tensor(v)), None)
    is_product = function.__name__ in _PRODUCTS
    is_tf32 = dtype is torch.float32 and is_product and _allows_tf32(torch)
    if not is_tf32 and dtype not in (torch.float16, torch.bfloat16):
        return function(*args, **kwargs)
    if is_product and not kwargs and _has_large_weights(torch, function, *args[:2]):
        x, weights = args[:2]
        bias = args[2] if len(args) > 2 else None
        prepare = partial(_as_tf32, torch) if is_tf32 else torch.Tensor.float
        weights = weights.T if function.__name__ == "linear" else weights
        result = _in_slabs(torch, prepare(x), weights, prepare)
        return (result if bias is None else result + bias).to(dtype)
    if is_tf32:
        return function(*(_as_tf32(torch, tensor) for tensor in args[:2]), *args[2:], **kwargs)
    args, kwargs = _cast((args, kwargs), (dtype,), torch.float32)
    return _cast(function(*args, **kwargs), (torch.float32,), dtype)


def _has_large_weights(torch: Any, function: Any, x: Any, weights: Any) -> bool:
    ranks = {"mm": (2, 2), "bmm": (3, 3), "linear": (x.ndim, 2)}.get(function.__name__)
    is_plain = weights.dtype == x.dtype and weights.layout == x.layout == torch.strided
    fits = weights.ndim >= 2 and ranks in (None, (x.ndim, weights.ndim))
    return is_plain and fits and weights.numel() > 4 * max(x.numel(), _SLAB)


def _in_slabs(torch: Any, x: Any, weights: Any, prepare: Callable[[Any], Any]) -> Any:
    """Converting all of the weights at once would take several times as long as the product."""
    if weights.numel() <= _SLAB:
        return x @ prepare(weights)
    if x.ndim == weights.ndim > 2 and len(x) == len(weights):
        pairs = zip(x, weights, strict=True)
        return torch.stack([_in_slabs(torch, *pair, prepare) for pair in pairs])
    width = max(64, _SLAB * weights.shape[-1] // weights.numel())
    return torch.cat([x @ prepare(slab) for slab in weights.split(width, -1)], -1)
