"""A Hugging Face-style sparse MoE block, with its experts replaced by tilekit's layer.

On a GPU it has the sizes of Qwen3-30B-A3B. On a CPU it is smaller. The weights are random.
"""

import torch
from torch import nn

from tilekit.moe import MoeRouting, expert_layer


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


class TilekitExperts(nn.Module):
    """For inference. It shares the original's parameters."""

    def __init__(self, original):
        super().__init__()
        self.gate_up_proj, self.down_proj = original.gate_up_proj, original.down_proj

    def forward(self, x, ids, weights):
        routing = MoeRouting(ids, len(self.down_proj))
        return expert_layer(x, self.gate_up_proj, self.down_proj, routing, weights)


class SparseMoeBlock(nn.Module):
    def __init__(self, experts, top_k, hidden, inner):
        super().__init__()
        self.top_k, self.gate = top_k, nn.Linear(hidden, experts, bias=False)
        self.experts = Experts(experts, hidden, inner)

    def forward(self, hidden_states):
        x = hidden_states.flatten(0, 1)
        weights, ids = self.gate(x).softmax(-1, dtype=torch.float32).topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True)
        return self.experts(x, ids, weights).view_as(hidden_states)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    experts, top_k, hidden, inner = (128, 8, 2048, 768) if device == "cuda" else (16, 4, 256, 96)
    with torch.device(device):
        block = SparseMoeBlock(experts, top_k, hidden, inner).bfloat16()
        x = torch.randn(2, 50, hidden).bfloat16()
    expected = block(x).float()
    block.experts = TilekitExperts(block.experts)
    error = (block(x) - expected).norm() / expected.norm()
    assert error < 1e-2, error
    print(f"{device}: matches PyTorch, relative error {error:.4f}")


if __name__ == "__main__":
    main()
