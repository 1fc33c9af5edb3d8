"""A fused SwiGLU as a torch op: forward and backward kernels, gradcheck, torch.compile."""

import cuda.tile as ct
import torch
from torch import Tensor

import tilekit

TILE = 1024


def load(array):
    return ct.load(array, (ct.bid(0),), (TILE,))


@tilekit.tile_kernel
def forward_kernel(gate, up, out):
    g = load(gate)
    ct.store(out, (ct.bid(0),), g / (1 + ct.exp(-g)) * load(up))


@tilekit.tile_kernel
def backward_kernel(grad, gate, up, gate_grad, up_grad):
    g, outer = load(gate), load(grad)
    sigmoid = 1 / (1 + ct.exp(-g))
    ct.store(gate_grad, (ct.bid(0),), outer * load(up) * sigmoid * (1 + g * (1 - sigmoid)))
    ct.store(up_grad, (ct.bid(0),), outer * g * sigmoid)


def launch(kernel, *tensors):
    kernel[ct.cdiv(tensors[0].numel(), TILE)](*(tensor.reshape(-1) for tensor in tensors))


@tilekit.custom_op("example::swiglu_backward")
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    grads = gate.new_empty(gate.shape), up.new_empty(up.shape)
    launch(backward_kernel, grad, gate, up, *grads)
    return grads


@tilekit.custom_op("example::swiglu", backward=swiglu_backward)
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape)
    launch(forward_kernel, gate, up, out)
    return out


def main():
    inputs = [torch.randn(3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    torch.autograd.gradcheck(swiglu, inputs)
    print("cpu: gradcheck passes")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    backend = "inductor" if device == "cuda" else "aot_eager"  # on a CPU, inductor needs g++
    compiled = torch.compile(
        lambda gate, up: swiglu(gate, up).square().sum(), fullgraph=True, backend=backend
    )
    for rows in (40, 77):
        gate, up = (torch.randn(rows, 50, device=device, requires_grad=True) for _ in range(2))
        expected = (torch.nn.functional.silu(gate) * up).square().sum()
        gradients = (
            torch.autograd.grad(loss, (gate, up)) for loss in (compiled(gate, up), expected)
        )
        torch.testing.assert_close(*gradients)
    print(f"{device}: compiled, and matches PyTorch")


if __name__ == "__main__":
    main()
