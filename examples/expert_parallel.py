"""Expert parallelism over torch.distributed: two gloo ranks, each with half of the experts.

Every rank sees every token and shifts the ids by its first expert. Routes to other ranks' experts
then fall outside the local range and add zeros, so one all-reduce finishes the layer.
"""

import tempfile

import torch
import torch.distributed as dist

from moe_block import Experts
from tilekit.moe import MoeRouting, expert_layer

EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 64, 32


def parallel_layer(x, gate_up, down, ids, weights):
    """`gate_up` and `down` hold this rank's experts alone."""
    local = len(down)
    routing = MoeRouting(ids - dist.get_rank() * local, local)
    out = expert_layer(x, gate_up, down, routing, weights).float()
    dist.all_reduce(out)
    return out.to(x.dtype)


@torch.no_grad()
def run(rank, ranks, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    experts, x = Experts(EXPERTS, HIDDEN, INNER).bfloat16(), torch.randn(40, HIDDEN).bfloat16()
    weights, ids = torch.rand(40, EXPERTS).topk(TOP_K)
    own = (tensor.chunk(ranks)[rank] for tensor in (experts.gate_up_proj, experts.down_proj))
    out, expected = parallel_layer(x, *own, ids, weights), experts(x, ids, weights).float()
    assert (out - expected).norm() / expected.norm() < 1e-2
    print(f"rank {rank}: matches PyTorch")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run, (2, f"{directory}/rendezvous"), nprocs=2)
