"""Gives the MoE operations of version 2 files today's fields.

Version 2 spread each stack of weights over three fields, and the activation over six.
"""

from typing import Any

_MATMUL_STACKS = {"expert_weights": ""}
_LAYER_STACKS = {"gate_up_weights": "gate_up_", "down_weights": "down_"}
_ACTIVATION = ("function", "gated", "interleaved", "limit", "alpha", "offset")


def arguments(entry: dict[str, Any]) -> dict[str, Any]:
    fields = {**entry["arguments"]}
    if entry["operation"] == "moe.quantize":
        del fields["top_k"], fields["experts"]
    for name, prefix in (_MATMUL_STACKS | _LAYER_STACKS).items():
        if name in fields:
            scales = fields.pop(f"{prefix}scales", None)
            fields[name] = {
                "name": name,
                "format_name": "fp8" if scales else "dense",
                "values": fields[name],
                "transposed": fields.pop(f"{prefix}transposed", False),
                "scales": [scales] if scales else [],
            }
    if "down_weights" in fields:
        fields["activation"] = {name: fields.pop(name) for name in _ACTIVATION if name in fields}
    return fields
