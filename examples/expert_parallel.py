"""Expert parallelism on two gloo ranks. Each has its own tokens, and half of the experts."""

import tempfile

import torch
import torch.distributed as dist

from moe_block import Experts
from tilekit.moe import expert_parallel_layer

EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 64, 32


def run(rank, ranks, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    experts, x = Experts(EXPERTS, HIDDEN, INNER).bfloat16(), torch.randn(40, HIDDEN).bfloat16()
    weights, ids = torch.rand(40, EXPERTS).topk(TOP_K)
    expected = experts(x, ids, weights)
    expected.backward(x)

    def share(tensor):
        return tensor.detach().chunk(ranks)[rank]

    gate_up, down = (share(parameter).requires_grad_() for parameter in experts.parameters())
    out = expert_parallel_layer(share(x), gate_up, down, share(ids), share(weights))
    out.backward(share(x))  # the experts' gradients take in the tokens of every rank
    for ours, due in ((out, expected), (gate_up.grad, experts.gate_up_proj.grad)):
        assert (ours - share(due)).norm() / share(due).norm() < 1e-2
    print(f"rank {rank}: matches PyTorch")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run, (2, f"{directory}/rendezvous"), nprocs=2)
