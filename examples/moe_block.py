"""A sparse MoE block in plain PyTorch and on tilekit's kernels, with the same gradients.

On a GPU it has the sizes of Qwen3-30B-A3B. On a CPU it is smaller. The weights are random.
"""

import torch
from torch import nn

from tilekit.moe import MoeRouting, expert_layer, topk_gating


class Experts(nn.Module):
    def __init__(self, experts, hidden, inner):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(experts, 2 * inner, hidden) * hidden**-0.5)
        self.down_proj = nn.Parameter(torch.randn(experts, hidden, inner) * inner**-0.5)

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for expert in ids.unique():
            token, choice = torch.where(ids == expert)
            gate, up = (x[token] @ self.gate_up_proj[expert].T).chunk(2, dim=-1)
            rows = (nn.functional.silu(gate) * up) @ self.down_proj[expert].T
            out.index_add_(0, token, (rows * weights[token, choice, None]).to(x.dtype))
        return out


class SparseMoeBlock(nn.Module):
    def __init__(self, experts, top_k, hidden, inner):
        super().__init__()
        self.top_k, self.gate = top_k, nn.Linear(hidden, experts, bias=False)
        self.experts = Experts(experts, hidden, inner)

    def forward(self, hidden_states):
        x = hidden_states.flatten(0, 1)
        # bf16 logits often tie, and torch.topk does not say which of them wins.
        logits, ids = self.gate(x).sort(descending=True, stable=True)
        weights = logits[:, : self.top_k].softmax(-1, dtype=torch.float32)
        return self.experts(x, ids[:, : self.top_k], weights).view_as(hidden_states)


class TilekitBlock(SparseMoeBlock):
    def forward(self, hidden_states):
        x, gate_up, down = hidden_states.flatten(0, 1), *self.experts.parameters()
        ids, weights = topk_gating(self.gate(x), self.top_k, renormalize=True)
        out = expert_layer(x, gate_up, down, MoeRouting(ids, len(down)), weights)
        return out.view_as(hidden_states)


def output_and_gradients(kind, device):
    torch.manual_seed(0)
    experts, top_k, hidden, inner = (128, 8, 2048, 768) if device == "cuda" else (16, 4, 256, 96)
    with torch.device(device):
        block = kind(experts, top_k, hidden, inner).bfloat16()
        x, upstream = torch.randn(2, 2, 50, hidden).bfloat16()
    out = block(x)
    return out.detach(), *torch.autograd.grad(out, list(block.parameters()), upstream)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain, ours = (output_and_gradients(kind, device) for kind in (SparseMoeBlock, TilekitBlock))
    pairs = zip(ours, plain, strict=True)
    error = max((a - b).float().norm() / b.float().norm() for a, b in pairs)
    assert error < 2e-2, error
    print(f"{device}: matches PyTorch, relative error {error:.4f}")


if __name__ == "__main__":
    main()
