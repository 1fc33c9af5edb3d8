import copy
import functools
import importlib
import inspect
import re
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from moe_problems import DEVICES, error
from packaging.version import Version
from transformers.activations import ACT2FN
from transformers.integrations import finegrained_fp8
from transformers.integrations.moe import grouped_mm_experts_forward, use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import tilekit
from tilekit.core import modes
from tilekit.moe import (
    Activation,
    explain_experts,
    register_transformers,
)
from tilekit.moe.common import checks
from tilekit.moe.integrations.transformers import paths
from tilekit.moe.integrations.transformers.activations import recognise

on_both = pytest.mark.parametrize("device", DEVICES)
HIDDEN, INNER, EXPERTS, TOP_K = 32, 24, 4, 2
SIZES = {
    "hidden_size": HIDDEN,
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size"], INNER),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
}
CAPS = {"mlp_gate_softcap": 4.0, "mlp_up_softcap": 6.0}
IS_NEWEST = Version(transformers.__version__) >= Version("5.27")
register_transformers()


def experts_classes():
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"@use_experts_implementation.*\nclass (\w+)", path.read_text()):
            module = importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}")
            yield getattr(module, name)


class Config(SimpleNamespace):
    """What a test leaves out comes from the defaults of the family's own configurations."""

    def __getattr__(self, name):
        classes = vars(sys.modules[self.family]).values() if name[0] != "_" else ()
        for own in classes:
            is_config = isinstance(own, type) and issubclass(own, transformers.PreTrainedConfig)
            if is_config and hasattr(config := own(), name):
                return getattr(config, name)
        raise AttributeError(name)


def make(kind, device="cpu", dtype=torch.bfloat16, **changes):
    """Every parameter is random, and preactivations are large enough to reach every limit."""
    names = {"hidden_act": "silu", "hidden_activation": "gelu_pytorch_tanh"}
    others = {"mlp_hidden_act": "relu2", "moe_latent_size": None, "moe_num_experts": EXPERTS}
    numbers = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_limits": [3.0]}
    settings = SIZES | names | others | numbers | {"moe_hidden_size": HIDDEN} | changes
    arguments = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind).parameters else {}
    module = kind(Config(family=kind.__module__, **settings), **arguments)
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_()
    return module.to(device, dtype)


def inputs(device="cpu", dtype=torch.bfloat16, tokens=13):
    torch.manual_seed(1)
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    return torch.randn(tokens, HIDDEN).to(device, dtype), ids.to(device), weights.to(device, dtype)


def solve(module, implementation, x, ids, weights, call=None):
    module.config._experts_implementation = implementation
    leaves = [x.detach().requires_grad_(), weights.detach().requires_grad_(), *module.parameters()]
    out = (module if call is None else call)(leaves[0], ids, leaves[1])
    upstream = torch.arange(out.numel(), device=out.device).sin().bfloat16().view_as(out)
    return [out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def check(module, x, ids, weights, peer="eager"):
    """As near to float32 as eager is, which rounds at the same points and at more."""
    exact = solve(copy.deepcopy(module).float(), peer, x.float(), ids, weights.float())
    eager, ours = (solve(module, name, x, ids, weights) for name in (peer, "tilekit"))
    for mine, theirs, due in zip(ours, eager, exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert error(mine, due) < 1.5 * error(theirs, due) + 2**-8 or error(mine, theirs) < 2**-7


@on_both
@pytest.mark.filterwarnings("error:tilekit")
@pytest.mark.exhaustive
def test_every_family_is_fused_and_matches_eager(device):
    classes = list(experts_classes())
    assert len({kind.__module__ for kind in classes}) >= (73 if IS_NEWEST else 54)
    for kind in classes:
        module = make(kind, device, **CAPS)
        if kind.__name__.startswith("OpenAIPrivacy"):  # its eager experts compute in float32
            module.limit = 1000.0
        check(module, *inputs(device))
        assert [layer.path for layer in explain_experts(module)] == ["fused"], kind


@pytest.mark.parametrize("name", sorted(ACT2FN))
def test_only_the_kernels_own_functions_are_recognised(name):
    gelus = ["gelu_accurate", "gelu_fast", "gelu_new", "gelu_python_tanh", "gelu_pytorch_tanh"]
    known = {"silu": "silu", "swish": "silu", "relu2": "relu2"} | dict.fromkeys(gelus, "gelu_tanh")
    due = Activation(known[name]) if name in known else None
    assert recognise(make(MixtralExperts, hidden_act=name)) == due


def halved(function):
    return functools.wraps(function)(lambda *args: function(*args) / 2)


CHANGES = {
    "exact GELU": lambda module, patch: setattr(module, "act_fn", ACT2FN["gelu"]),
    "parameters": lambda module, patch: setattr(module, "act_fn", torch.nn.PReLU()),
    "hook": lambda module, patch: module.act_fn.register_forward_hook(lambda *a: a[-1] / 2),
    "own gate": lambda module, patch: setattr(module, "_apply_gate", halved(module._apply_gate)),
    "patched gate": lambda module, patch: patch.setattr(
        type(module), "_apply_gate", halved(type(module)._apply_gate)
    ),
    "patched function": lambda module, patch: patch.setattr(
        type(module.act_fn), "forward", halved(type(module.act_fn).forward)
    ),
}


@on_both
@pytest.mark.parametrize("change", CHANGES)
def test_anything_else_runs_through_the_modules_own_function(device, change, monkeypatch):
    module = make(MixtralExperts)
    assert recognise(module)
    CHANGES[change](module, monkeypatch)
    assert recognise(module) is None
    # Mixtral's eager code has the gate written into it.
    peer = "batched_mm" if change.endswith("gate") else "eager"
    with pytest.warns(RuntimeWarning, match="between two routed matmuls") as said:
        check(module.to(device, torch.bfloat16), *inputs(device), peer)
    assert len(said) == 1 and explain_experts(module)[0].path == "unfused"


def test_a_known_name_with_another_formula_is_not_trusted(monkeypatch):
    def changed(self, rows):
        return rows[:, ::2].clamp(max=self.limit) * rows[:, 1::2]

    code = changed.__code__.replace(co_qualname="GptOssExperts._apply_gate")
    function = type(changed)(code, GptOssExperts._apply_gate.__globals__)
    monkeypatch.setattr(GptOssExperts, "_apply_gate", function)
    assert recognise(make(GptOssExperts)) is None


@on_both
def test_sentinel_ids_are_inactive_and_the_weights_are_not_copied(device):
    module, (x, ids, weights), seen = make(GptOssExperts, device), inputs(device), set()
    is_remote = ids == 1

    def watched(launch, submit):
        seen.update(view.address for view in launch.arguments.views if view.name == "weights")
        submit()

    with modes.hooked(watched):
        ours = solve(module, "tilekit", x, ids.masked_fill(is_remote, EXPERTS), weights)
    assert seen == {module.gate_up_proj.data_ptr(), module.down_proj.data_ptr()}
    assert not ours[2][is_remote].any()
    due = solve(module, "tilekit", x, ids, weights.masked_fill(is_remote, 0))
    due[2][is_remote] = 0
    assert all(map(torch.equal, ours, due))


@on_both
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_autocast(device, stored):
    module = make(MixtralExperts, device).to(stored)
    arguments = [a.float() if a.is_floating_point() else a for a in inputs(device)]
    with torch.autocast(device, torch.bfloat16):
        check(module, *arguments)


def test_float32_experts_run_in_transformers_with_a_warning():
    module, arguments = make(MixtralExperts, dtype=torch.float32), inputs(dtype=torch.float32)
    with pytest.warns(RuntimeWarning, match="dtype=torch.bfloat16"):
        ours = solve(module, "tilekit", *arguments)
    assert all(map(torch.equal, ours, solve(module, "grouped_mm", *arguments)))


def test_calls_past_the_limits_are_split(monkeypatch):
    monkeypatch.setattr(checks, "MOST_EXPERTS", 2)
    monkeypatch.setattr(checks, "I32_MAX", 2 * INNER * HIDDEN)
    check(make(MixtralExperts), *inputs(tokens=50))


@on_both
@pytest.mark.parametrize("kind", [GptOssExperts, MixtralExperts])
def test_a_compiled_module_follows_changes_of_its_activation(device, kind):
    torch._dynamo.reset()
    module, arguments = make(kind, device), inputs(device)
    call = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for _ in range(2):
        ours = solve(module, "tilekit", *arguments, call=call)
        assert all(map(torch.equal, ours, solve(module, "tilekit", *arguments)))
        module.limit, module.act_fn = 2.0, ACT2FN["gelu"]


def fp8_and_dequantised(device, block_size, **changes):
    """transformers' FP8 experts, and Mixtral's with the same weights and the same gate."""
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
    changes = (
        sizes | {"swiglu_alpha": None, "swiglu_limit": None, "hidden_activation": "silu"} | changes
    )
    plain = make(MixtralExperts, device, **changes)
    interface = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    kind = use_experts_implementation(finegrained_fp8.FP8Experts, experts_interface=interface)
    module = kind(copy.copy(plain.config), block_size).to(device).eval()
    module.config._experts_implementation, plain.config._experts_implementation = (
        "tilekit",
        "batched_mm",
    )
    plain._apply_gate = module._apply_gate
    for name, weights in plain.named_parameters():
        scales = getattr(module, f"{name}_scale_inv").data.uniform_(0.02, 0.1)
        values = getattr(module, name).data.copy_(weights.data)
        for axis in (1, 2):
            scales = scales.repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
        weights.data.copy_(values.float() * scales)
    return module, plain


@on_both
@pytest.mark.parametrize(
    ("block_size", "changes", "is_fused"),
    [
        ((128, 128), {}, True),
        (None, {"swiglu_limit": 0.5}, True),
        ((128, 128), {"swiglu_limit": 0.5, "swiglu_alpha": 1.702}, True),
        ((128, 128), {"swiglu_limit": 0.5, "limit_after_act": True}, True),
        ((128, 128), CAPS, True),
        ((128, 128), {"hidden_activation": "gelu"}, False),
    ],
)
def test_fp8_experts(device, block_size, changes, is_fused):
    module, plain = fp8_and_dequantised(device, block_size, **changes)
    (_, ids, weights), x = inputs(device), torch.randn(13, 256).to(device, torch.bfloat16)
    assert bool(recognise(module)) == is_fused
    out = module(x, ids, weights)
    assert 0 < error(out, plain(x, ids, weights)) < 2 * 2**-5
    torch._dynamo.reset()
    with torch.no_grad():
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, ids, weights), out)
    with pytest.raises(tilekit.TilekitError, match="requires a gradient"):
        module.train()(x, ids, weights)


@on_both
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu, torch.bfloat16])
def test_fp8_scales_in_any_of_a_checkpoints_dtypes(device, dtype):
    module, _ = fp8_and_dequantised(device, (128, 128))
    (_, ids, weights), x = inputs(device), torch.randn(13, 256).to(device, torch.bfloat16)
    results = []
    for own in (torch.float32, dtype):
        for name in ("gate_up_proj_scale_inv", "down_proj_scale_inv"):
            powers = (
                torch.arange(getattr(module, name).numel()).view_as(getattr(module, name)) % 3 - 5
            )
            scales = (powers + 127 if own == torch.uint8 else 2.0**powers).to(own).to(device)
            setattr(module, name, torch.nn.Parameter(scales, False))
        results.append(module(x, ids, weights))
    assert torch.equal(*results)


def as_int32(module, name):
    setattr(module, name, torch.nn.Parameter(getattr(module, name).data.float().int(), False))


@pytest.mark.parametrize(
    ("change", "path", "named"),
    [
        (lambda m: setattr(m, "block_size", (64, 64)), "grouped_mm", r"blocks of \(64, 64\)"),
        (lambda m: as_int32(m, "down_proj_scale_inv"), "grouped_mm", "scales of torch.int32"),
        (lambda m: as_int32(m, "gate_up_proj"), "grouped_mm", "`gate_up_proj` is torch.int32"),
        (lambda m: setattr(m, "activation_scheme", "static"), "fused", "is static"),
        (
            lambda m: setattr(m, "activation_scheme", "learnt"),
            "eager",
            "`activation_scheme`, learnt",
        ),
    ],
)
def test_an_fp8_format_that_is_not_known_is_named(change, path, named):
    module, _ = fp8_and_dequantised("cpu", (128, 128))
    change(module)
    (layer,) = explain_experts(module, input_dtype=torch.bfloat16)
    assert layer.path == path and re.search(named, layer.reason)


@use_experts_implementation
class RescaledExperts(torch.nn.Module):
    """A family of the future, whose forward pass reads more than tilekit knows of."""

    def __init__(self, config):
        super().__init__()
        vars(self).update(vars(make(MixtralExperts)))
        self.output_gain = torch.nn.Parameter(torch.empty(HIDDEN))

    def rescaled(self, rows):
        return rows * self.output_gain

    def forward(self, *arguments):
        return self.rescaled(inspect.unwrap(MixtralExperts.forward)(self, *arguments))


def test_an_attribute_that_only_the_module_reads_leaves_it_to_the_module():
    module = make(RescaledExperts)
    with pytest.warns(RuntimeWarning, match="`output_gain`, so their own forward") as said:
        ours, _ = (solve(module, "tilekit", *inputs()) for _ in range(2))
    assert len(said) == 1 and all(map(torch.equal, ours, solve(module, "eager", *inputs())))


def test_a_flag_that_transformers_reads_leaves_it_to_transformers(monkeypatch):
    def newer(self, *arguments):
        return grouped_mm_experts_forward(self, *arguments) * (2 if self.has_doubling else 1)

    monkeypatch.setattr(paths, "grouped_mm_experts_forward", newer)
    (module := make(MixtralExperts)).has_doubling = True
    with pytest.warns(RuntimeWarning, match="`has_doubling`, so transformers' grouped_mm"):
        ours = solve(module, "tilekit", *inputs())[0]
    assert torch.equal(ours, 2 * solve(module, "grouped_mm", *inputs())[0])


def test_an_attribute_that_nothing_reads_is_named_and_changes_nothing():
    module = make(MixtralExperts)
    module._private_note = 1
    torch.nn.utils.parametrize.register_parametrization(module, "down_proj", torch.nn.Tanh())
    with warnings.catch_warnings(action="error"):
        due = solve(module, "tilekit", *inputs())
    module.register_buffer("temperature", torch.ones(1))
    with pytest.warns(RuntimeWarning, match="`temperature`, which no forward pass reads"):
        assert all(map(torch.equal, due, solve(module, "tilekit", *inputs())))


@pytest.mark.skipif(not IS_NEWEST, reason="no family of this transformers has such a norm")
@on_both
def test_a_norm_after_each_expert_passes_over_inactive_routes(device):
    from transformers.models.ergo.modeling_ergo import ErgoExperts

    module, (x, ids, weights) = make(ErgoExperts, device), inputs(device)
    due = solve(module, "tilekit", x, ids, weights.masked_fill(ids == 1, 0))[0]
    arguments = x, ids.masked_fill(ids == 1, EXPERTS), weights
    torch._dynamo.reset()
    for call in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        assert torch.equal(solve(module, "tilekit", *arguments, call=call)[0], due)


def test_a_model_whose_experts_cannot_be_served_says_so():
    sizes = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.Llama4TextConfig(**SIZES, **sizes, intermediate_size_mlp=8)
    with pytest.warns(RuntimeWarning, match="does nothing for Llama4TextExperts"):
        transformers.AutoModelForCausalLM.from_config(
            copy.copy(config), experts_implementation="tilekit"
        )
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        model = transformers.AutoModelForCausalLM.from_config(config)
    with pytest.warns(RuntimeWarning, match="does nothing for Llama4TextExperts"):
        model.set_experts_implementation("tilekit")
    (layer,) = explain_experts(model)
    assert layer[:2] == ("model.layers.0.feed_forward.experts", "unserved")


def test_a_model_is_explained_and_runs_without_weights():
    with torch.device("meta"):
        model = tiny_model("qwen3_moe", "meta")
        experts = model.model.layers[0].mlp.experts
        assert experts(*inputs("meta", torch.float16)).shape == (13, HIDDEN)
    assert str(explain_experts(model)[0]).startswith("model.layers.0.mlp.experts: fused.")
    assert explain_experts(model.float())[0].path == "grouped_mm"
    model.set_experts_implementation("eager")
    assert explain_experts(model)[0][1:] == ("unserved", "Its experts_implementation is 'eager'.")


MODELS = {
    "qwen3_moe": {},
    "gpt_oss": {"layer_types": ["full_attention"]},
    "gemma4_text": {
        "enable_moe_block": True,
        "top_k_experts": TOP_K,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 16,
    },
    "nemotron_h": {"layers_block_type": ["attention", "moe"], "num_hidden_layers": 2},
    "deepseek_v4": {"swiglu_limit": 0.5, "q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2},
}


def tiny_model(family, device):
    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "num_experts_per_tok": TOP_K}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    options = SIZES | sizes | heads | {"initializer_range": 0.2} | MODELS[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    options = {"dtype": torch.float16, "experts_implementation": "tilekit"}
    return transformers.AutoModelForCausalLM.from_config(config, **options).to(device).eval()


@on_both
@pytest.mark.parametrize("family", MODELS)
def test_a_tiny_model_trains_and_generates_as_with_eager_experts(device, family):
    model, results = tiny_model(family, device), []
    tokens = torch.arange(3, 15, device=device).view(2, 6)
    for implementation in ("tilekit", "eager"):
        model.set_experts_implementation(implementation)
        model.zero_grad()
        before = tilekit.counters()
        out = model(tokens, labels=tokens)
        out.loss.backward()
        assert (tilekit.counters() != before) == (implementation == "tilekit")
        gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
        text = model.generate(tokens, max_new_tokens=3, do_sample=False)
        results.append((out.logits, torch.cat(gradients), text))
    ours, eager = results
    assert error(ours[0], eager[0]) < 3e-3 and error(ours[1], eager[1]) < 1e-2
    assert torch.equal(ours[2], eager[2])


@pytest.mark.gpu
def test_generate_compiles_its_decoding_step_into_a_cuda_graph():
    model, tokens = tiny_model("qwen3_moe", "cuda"), torch.arange(3, 9, device="cuda")[None]
    options = {"max_new_tokens": 8, "do_sample": False}
    compiling = transformers.CompileConfig(fullgraph=True)
    torch._dynamo.reset()
    text = model.generate(
        tokens, cache_implementation="static", compile_config=compiling, **options
    )
    assert torch.equal(text, model.generate(tokens, **options))


def test_transformers_is_imported_only_on_request(python):
    script = """
        import sys, tilekit.moe
        assert not {"torch", "transformers"} & set(sys.modules)
        sys.modules["transformers"] = None
        tilekit.moe.register_transformers()
    """
    assert "pip install 'transformers>=5.17'" in python(script=script, check=False).stderr
