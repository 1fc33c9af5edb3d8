"""A call's `stream=` as a torch stream."""

from typing import Any

import torch

from .. import driver
from ..arrays import parse_stream


def on_device_of(tensor: torch.Tensor, stream: Any) -> torch.cuda.Stream | None:
    """None if no stream is named, or the tensor is on the host."""
    if (stream := parse_stream(stream)) is None or (device := tensor.get_device()) < 0:
        return None
    if stream.handle <= driver.LEGACY_STREAM:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(stream.handle, device)
