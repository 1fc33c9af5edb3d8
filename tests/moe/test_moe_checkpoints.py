"""Tiny 4-bit checkpoints, written here, against the models that transformers expands them to."""

import json
import re
from unittest import mock

import pytest
import torch
import transformers
from moe_problems import dequantised, error
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import tilekit
from tilekit import TilekitError
from tilekit.moe import Int4Weights, Mxfp4Weights, explain_experts, register_transformers

register_transformers()
SIZES = {
    "vocab_size": 32, "hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 96,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
    "num_experts_per_tok": 4, "pad_token_id": 0, "initializer_range": 0.1,
}  # fmt: skip
"""Every token takes all four experts, so rounding cannot change a route."""


def write(path, kind, quantise, quantization_config, **sizes):
    """`quantise` gives the tensors that are stored for a weight, or None to leave it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)
    stored = {}
    for name, weight in load_file(path / "model.safetensors").items():
        weight = torch.randn_like(weight) / 8 if name.endswith("proj_bias") else weight.clone()
        stored |= quantise(name, weight) or {name: weight}
    save_file(stored, path / "model.safetensors", {"format": "pt"})
    described = json.loads((path / "config.json").read_text())
    described["quantization_config"] = quantization_config
    (path / "config.json").write_text(json.dumps(described))
    return path


def load(path, device="cpu", **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        path, output_loading_info=True, **{"dtype": torch.bfloat16} | options
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.to(device)


def experts_bytes(model):
    own = (p for n, p in model.named_parameters() if ".experts." in n and "bias" not in n)
    return sum(parameter.nbytes for parameter in own)


def compare(ours, theirs, format, share=0.29):
    assert all(own.path == "fused" for own in explain_experts(ours))
    assert format in explain_experts(ours)[-1].reason
    assert experts_bytes(ours) < share * experts_bytes(theirs)
    tokens, results = torch.arange(1, 10, device=ours.device)[None], []
    for model in (ours, theirs):
        embedded = model.get_input_embeddings()(tokens).detach().requires_grad_()
        with mock.patch.object(model.get_input_embeddings(), "forward", return_value=embedded):
            logits = model(tokens).logits
        results.append((logits, torch.autograd.grad(logits[0, :, 0].sum(), embedded)[0]))
    assert all(error(*pair) < 2**-5 for pair in zip(*results, strict=True))
    assert ours.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 11)


@pytest.fixture
def gpt_oss(tmp_path):
    def quantise(name, weight):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stack = Mxfp4Weights.quantize(weight.mT)
            return {f"{name}_blocks": stack.blocks, f"{name}_scales": stack.scales}

    return write(
        tmp_path / "in", "gpt_oss", quantise, {"quant_method": "mxfp4"}, num_local_experts=4
    )


@pytest.mark.filterwarnings("error:tilekit")
def test_gpt_oss(gpt_oss, device, tmp_path):
    ours = load(gpt_oss, device, experts_implementation="tilekit")
    expanded = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    compare(ours, load(gpt_oss, device, experts_implementation="eager", **expanded), "MXFP4")
    ours.save_pretrained(tmp_path / "out")
    first, again = (load_file(path / "model.safetensors") for path in (gpt_oss, tmp_path / "out"))
    assert first.keys() == again.keys() and all(torch.equal(first[n], again[n]) for n in first)
    assert (
        AutoConfig.from_pretrained(tmp_path / "out").quantization_config["quant_method"] == "mxfp4"
    )
    asked = load(gpt_oss, experts_implementation="tilekit", **expanded)
    assert "bfloat16 weights" in explain_experts(asked)[0].reason


@pytest.mark.exhaustive
def test_packed_experts_compile_and_say_what_they_cannot_do(gpt_oss):
    model = load(gpt_oss, experts_implementation="tilekit", dtype=torch.float32)
    experts, ids = model.model.layers[0].mlp.experts, torch.tensor([[0, 3]])
    args = torch.ones(1, 64), ids, torch.ones(1, 2)
    with pytest.warns(RuntimeWarning, match="rounded to bfloat16"):
        out = experts(*args)
        assert torch.equal(torch.compile(experts, backend="aot_eager", fullgraph=True)(*args), out)
    model.set_experts_implementation("eager")
    with pytest.raises(TilekitError, match="in four bits"):
        experts(*args)


def int4_checkpoint(path, kind, pattern, group=32, **weights):
    def quantise(name, weight):
        if re.search(pattern, name) and name.endswith(".weight"):
            stack = Int4Weights.quantize(weight[None].half(), group)
            parts = stack.packed[0], stack.scales[0], torch.tensor(weight.shape)
            return dict(
                zip((f"{name}_{n}" for n in ("packed", "scale", "shape")), parts, strict=True)
            )

    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    scheme = {"num_bits": 4, "type": "int", "symmetric": True} | strategy | weights
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": [f"re:.*({pattern})"], "weights": scheme}},
    }
    return write(path, kind, quantise, config, num_experts=4, num_local_experts=4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "pattern", "group"),
    [("qwen3_moe", "experts|q_proj", 32), ("mixtral", "experts", None)],
)
def test_compressed_tensors(tmp_path, kind, pattern, group):
    path = int4_checkpoint(tmp_path, kind, pattern, group)
    ours = load(path, experts_implementation="tilekit")
    assert ours.model.layers[0].mlp.experts.down_proj_scales.dtype == torch.float16
    pytest.importorskip("compressed_tensors")
    expanded = transformers.CompressedTensorsConfig(dequantize=True)
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        theirs = AutoModelForCausalLM.from_pretrained(
            path, dtype=torch.bfloat16, quantization_config=expanded, experts_implementation="eager"
        )
    compare(ours, torch.nn.Module.bfloat16(theirs), "INT4")  # its experts have the scales' dtype


def test_int4_layers_beside_plain_ones(tmp_path, device):
    path = int4_checkpoint(tmp_path / "packed", "qwen3_moe", r"layers\.1\.mlp\.experts")

    def expand(name, weight):
        if "layers.1.mlp.experts" in name:
            return {name: dequantised(Int4Weights.quantize(weight[None].half()))[0].bfloat16()}

    plain = write(tmp_path / "plain", "qwen3_moe", expand, None, num_experts=4, num_local_experts=4)
    ours = load(path, device, experts_implementation="tilekit")
    compare(ours, load(plain, device, experts_implementation="eager"), "INT4", share=0.65)


def test_another_scheme_is_left_to_transformers(tmp_path):
    path = int4_checkpoint(tmp_path, "qwen3_moe", "experts")
    config = AutoConfig.from_pretrained(path)
    config.quantization_config["config_groups"]["group_0"]["weights"]["symmetric"] = False
    with pytest.warns(RuntimeWarning, match="other than symmetric int4"):
        tilekit.moe.integrations.transformers.quantizer.adopt(config)
    assert config.quantization_config["quant_method"] == "compressed-tensors"


@pytest.mark.exhaustive
def test_deepseek_v4(tmp_path, device, monkeypatch):
    def quantise(name, weight):
        if re.search(r"\.experts\.\d", name):
            stack, scales = Mxfp4Weights.quantize(weight[None]), name.replace(".weight", ".scale")
            values = stack.blocks[0].flatten(1).view(torch.int8)
            return {name: values, scales: stack.scales[0].view(torch.float8_e8m0fnu)}

    config = {
        "quant_method": "fp8", "scale_fmt": "ue8m0", "expert_dtype": "fp4",
        "weight_block_size": [128, 128], "modules_to_not_convert": [".*(?<!\\.experts)$"],
    }  # fmt: skip
    sizes = {"n_routed_experts": 4, "expert_dtype": "fp4", "q_lora_rank": 32, "o_lora_rank": 32}
    sizes |= {
        "o_groups": 1,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "mlp_layer_types": ["moe"] * 2,
    }
    path = write(tmp_path, "deepseek_v4", quantise, config, **sizes)
    expanded = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    theirs = load(path, device, experts_implementation="eager", **expanded)
    if device == "cpu":  # where transformers would expand any FP8 checkpoint
        quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
        monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    ours = load(path, device, experts_implementation="tilekit")
    for name, module in (*ours.named_modules(), *theirs.named_modules()):
        if name.endswith("norm"):  # in float32, they break this model in transformers 5.17
            module.bfloat16()
    compare(ours, theirs, "MXFP4")
