"""Loads 4-bit experts as they are stored, where transformers' own quantizers would expand them."""

import re
from typing import Any

import torch
from safetensors import safe_open
from torch.nn import Parameter
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ....errors import ArgumentError
from ....support import caller
from ...formats import FORMATS, int4, mxfp4
from . import paths

_STORED_PARTS = ("weight_packed", "weight_scale", "weight_shape")
_PLAIN_INT4 = {"num_bits": 4, "type": "int", "symmetric": True}
_PACKED_LAYER = re.compile(r"(\d+)\.\D*experts\.\d+\.\w+\.weight_packed$")


class FourBitConfig(QuantizationConfigMixin):
    """It stands for the checkpoint's own, which is what a saved model gets."""

    def __init__(self, stored: dict[str, Any], **_: Any) -> None:
        self.quant_method, self.stored = paths.NAME, stored

    def to_dict(self) -> dict[str, Any]:
        return self.stored


def adopt(config: Any) -> None:
    """Has a checkpoint load through FourBitQuantizer, if its layout is one that this knows."""
    owner = config if getattr(config, "quantization_config", None) else config.get_text_config()
    if not isinstance(stored := getattr(owner, "quantization_config", None), dict):
        return
    method = None if stored.get("dequantize") else stored.get("quant_method")
    is_int4 = method == "compressed-tensors" and stored.get("format") == "pack-quantized"
    if is_int4 and (obstacle := _int4_obstacle(stored)):
        caller.warn(f"This checkpoint {obstacle}, so transformers expands its experts as it loads.")
    elif is_int4 or (method == "mxfp4" and config.model_type == "gpt_oss"):
        config.quantization_config = {"quant_method": paths.NAME, "stored": stored}


def _int4_obstacle(stored: dict[str, Any]) -> str | None:
    schemes = stored["config_groups"].values()
    for name in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        if stored.get(name):
            return f"has a `{name}`"
    for scheme in schemes:
        weights = {"symmetric": True} | (scheme.get("weights") or {})
        if scheme.get("input_activations") or scheme.get("output_activations"):
            return "quantises activations"
        if not _PLAIN_INT4.items() <= weights.items():
            return "has weights other than symmetric int4"
        if weights.get("actorder") not in (None, False, "weight", "static"):
            return f"reorders its groups (`actorder` is {weights['actorder']})"
    if len(groups := {_group(scheme) for scheme in schemes}) > 1 or groups - {0, *int4.GROUPS}:
        return "does not have groups of one size among 32, 64, 128 and a whole row"
    return None


def _group(scheme: dict[str, Any]) -> int | None:
    """0 for a whole row."""
    weights = scheme["weights"]
    return {"channel": 0, "group": weights.get("group_size")}.get(weights.get("strategy"))


class FourBitQuantizer(HfQuantizer):
    """The experts' modules stay, so their activations do, and their stacks give way to parts."""

    requires_calibration, is_trainable, is_compileable = True, True, True

    @property
    def _is_int4(self) -> bool:
        return self.quantization_config.stored["quant_method"] == "compressed-tensors"

    @property
    def _group(self) -> int:
        if not self._is_int4:
            return mxfp4.GROUP
        return _group(next(iter(self.quantization_config.stored["config_groups"].values()))) or 0

    def is_serializable(self) -> bool:
        return not self._is_int4  # whose other layers have been expanded

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        layers = _packed_layers(options)
        format: Any = FORMATS["int4" if self._is_int4 else "mxfp4"]
        for name, module in model.named_modules():
            is_packed = not self._is_int4 or layers is None or layers & {*name.split(".")}
            if paths.uses_the_interface(module) and is_packed:
                for projection in paths.projections(module):
                    _replace(module, projection, format, self._group)
                module._is_hf_initialized = True  # which would look for the stacks
                module.register_forward_pre_hook(_require_tilekit)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        if not self._is_int4:
            return conversions  # the parts have the checkpoint's names
        own = [part for one in conversions for part in (_for_parts(one) or [one])]
        return [
            *own,
            WeightConverter(
                [f"{part}$" for part in _STORED_PARTS], "weight", [_Expand(self._group)]
            ),
        ]

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        is_scale = any("weight_scale" in source for source in converter.source_patterns)
        return None if is_scale else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for module in filter(paths.uses_the_interface, model.modules()):
            for name in paths.projections(module) if paths.packed_format(module) else ():
                for part in paths.parts_of(module, name):
                    part.requires_grad_(False)


def _packed_layers(options: dict[str, Any]) -> set[str] | None:
    """The numbers of the layers whose experts are packed. None if the files do not say."""
    files, found = options.get("checkpoint_files") or [], set[str]()
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return None
    for file in files:
        with safe_open(file, "pt") as tensors:
            found |= {match[1] for match in map(_PACKED_LAYER.search, tensors.keys()) if match}
    return found


def _replace(module: Any, projection: str, format: Any, group: int) -> None:
    stack = getattr(module, projection)
    shape = (stack.mT if module.is_transposed else stack).shape
    specs = format.stored_as(shape, str(stack.dtype).removeprefix("torch."), group)
    delattr(module, projection)
    for part, spec in zip(format.parts, specs, strict=True):
        empty = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
        module.register_parameter(f"{projection}_{part}", Parameter(empty, requires_grad=False))


def _require_tilekit(module: Any, args: Any) -> None:
    if (chosen := module.config._experts_implementation) != paths.NAME:
        raise ArgumentError(
            f"`experts_implementation` is {chosen!r}, and these experts are in four bits, which"
            f' only "{paths.NAME}" reads. Switch back, or load the checkpoint again without it.'
        )


def _for_parts(conversion: Any) -> list[Any]:
    """What stacks the experts' packed values and their scales, as `conversion` stacks weights."""
    sources = conversion._original_source_patterns
    is_stacking = all("experts" in source and source.endswith(".weight") for source in sources)
    if not (isinstance(conversion, WeightConverter) and is_stacking):
        return []
    (target,), found = conversion._original_target_patterns, []
    # The last is for layers that are not packed.
    for suffixes, part in (
        (("_packed", "_shape"), "_packed"),
        (("_scale",), "_scales"),
        (("",), ""),
    ):
        patterns = [f"{source}{suffix}$" for suffix in suffixes for source in sources]
        own = WeightConverter(patterns, target + part, [_DropShapes(), *conversion.operations])
        for name in ("scope_prefix", "base_model_prefix"):
            setattr(own, name, getattr(conversion, name))
        found.append(own)
    return found


class _DropShapes(ConversionOps):
    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {name: value for name, value in input_dict.items() if "weight_shape" not in name}


class _Expand(ConversionOps):
    """For an int4 Linear, which transformers would expand at its first call."""

    def __init__(self, group: int) -> None:
        self._group = group

    def convert(self, input_dict: Any, *, model: Any, full_layer_name: str, **_: Any) -> Any:
        packed, scales = (input_dict[f"{part}$"][0] for part in _STORED_PARTS[:2])
        weight = model.get_parameter(full_layer_name)
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
        values = ((packed[..., None] >> shifts & 15) - 8).flatten(1)[:, : weight.shape[1]]
        scales = scales.repeat_interleave(self._group or 1, 1)[:, : weight.shape[1]]
        return {full_layer_name: (values * scales).to(weight.dtype)}
