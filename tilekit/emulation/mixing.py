"""Warns where a real GPU would refuse a host tensor beside a device one.

It does not raise, since a tensor that came from outside torch's Python API may bear no mark.
"""

from contextvars import ContextVar
from typing import Any

from ..support import caller

is_allowed = ContextVar("tilekit.mixing_is_allowed", default=False)
"""The program did not choose its tensors' devices, so it is not to blame."""
_MAY_MIX = frozenset([
    "__set__", "__setitem__", "_foreach_copy_", "_has_compatible_shallow_copy_type",
    "_pack_padded_sequence", "_pad_packed_sequence", "backward", "copy_", "ctc_loss", "expand_as",
    "grad", "index_put", "index_put_", "is_same_size", "is_set_to", "module_load", "new",
    "new_tensor", "reshape_as", "resize_as_", "result_type", "split", "tensor_split", "to",
    "type_as", "view_as",
])  # fmt: skip


def warn_of_mixed_devices(
    torch: Any, name: str, args: Any, kwargs: Any, on_host: list[Any]
) -> None:
    """For a call that has a tensor on the pretended GPU, and those in `on_host`."""
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        problem = "converts a tensor on the GPU to NumPy. Call .cpu() first"
    elif name in ("__getitem__", "__setitem__") and any(args[0] is own for own in on_host):
        indices = args[1] if isinstance(args[1], tuple) else args[1:2]
        if not any(torch.is_tensor(i) and all(i is not own for own in on_host) for i in indices):
            return
        problem = "indexes a host tensor with one on the GPU. Call .cpu() on the indices"
    elif name == "__getitem__" or name in _MAY_MIX:
        return
    elif any(tensor.dim() and not tensor.is_meta for tensor in on_host):
        problem = "has tensors both on the host and on the GPU. Move them to one device"
    else:
        return
    # In a backward pass, autograd's own tensors bear no mark.
    if not is_allowed.get() and torch._C._current_graph_task_id() == -1:
        caller.warn(f"torch refuses this on a real GPU: `{name}` {problem}.")
