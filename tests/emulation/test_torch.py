"""Everyday torch on the pretended GPU, and torch on the CPU beside it."""

import copy

import numpy as np
import pytest
import torch

from tilekit import TilekitError
from tilekit.emulation import plain_cutile_on_cpu


@pytest.fixture(autouse=True)
def emulated():
    with plain_cutile_on_cpu():
        yield


def ones(*shape, **options):
    return torch.ones(shape or 4, device="cuda", **options)


def test_parameters_views_and_copies_stay_on_their_device():
    layer, host = torch.nn.Linear(2, 2, device="cuda"), np.zeros(4)
    on_gpu = layer.weight, torch.nn.Parameter(ones()), copy.deepcopy(layer).bias, ones().data[1:]
    assert all(tensor.is_cuda for tensor in on_gpu) and torch.ones(1).type_as(ones()).is_cuda
    assert not layer.cpu().weight.is_cuda and not torch.ones(4).view_as(ones()).is_cuda
    torch.as_tensor(host, device="cuda").add_(1)
    assert not host.any()


def test_a_checkpoint_loads_onto_either_device(tmp_path):
    torch.save(ones(), path := tmp_path / "x.pt")
    assert [torch.load(path, where).is_cuda for where in ("cuda", "cpu")] == [True, False]


def test_the_default_device(request):
    request.addfinalizer(lambda: torch.set_default_device(None))
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
    assert not torch.ones(1).is_cuda
    torch.set_default_device("cuda")
    assert torch.nn.Linear(1, 1).weight.is_cuda


def test_autocast_touches_only_the_gpus_tensors():
    with torch.autocast("cuda", dtype=torch.bfloat16):
        product, on_host = ones(2, 2) @ ones(2, 2), torch.ones(2, 2) @ torch.ones(2, 2)
        dtypes = product.dtype, product.softmax(0).dtype, on_host.dtype
    assert dtypes == (torch.bfloat16, torch.float32, torch.float32)


def test_a_training_step():
    layer = torch.nn.Linear(4, 1, bias=False).cuda()
    before, optimizer = layer.weight.detach().clone(), torch.optim.SGD(layer.parameters(), 0.5)
    layer(ones()).sum().backward()
    optimizer.step()
    assert layer.weight.grad.is_cuda and torch.allclose(layer.weight, before - 0.5)


def test_custom_ops_run_the_kernel_of_their_device():
    @torch.library.custom_op("emulated::which", mutates_args=(), device_types="cuda")
    def which(x: torch.Tensor) -> torch.Tensor:
        return ones() * x.is_cuda

    assert which(ones()).is_cuda and which(ones()).tolist() == [1] * 4
    with pytest.raises(NotImplementedError, match="only a CUDA kernel"):
        which(torch.ones(4))
    which.register_kernel("cpu")(lambda x: x * 7)
    assert (which(torch.ones(4))[0], which(ones())[0]) == (7, 1)


def test_an_ops_kernels_may_come_from_several_libraries():
    torch.library.define("emulated::split", "(Tensor x) -> Tensor")
    torch.library.impl("emulated::split", "cuda", lambda x: x * 2)
    torch.library.impl("emulated::split", "cpu", lambda x: x * 3)
    assert [torch.ops.emulated.split(x)[0] for x in (ones(), torch.ones(1))] == [2, 3]


def test_random_state():
    torch.cuda.manual_seed(3)
    state, first = torch.cuda.get_rng_state(), torch.rand(2, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(2, device="cuda"), first)
    assert isinstance(torch.Generator("cuda"), torch.Generator)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.was_on_gpu = x.is_cuda
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_cuda == ctx.was_on_gpu
        return grad * 2


def test_gradients_are_where_their_forward_pass_was():
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(Twice.apply, (x,))
    Twice.apply(y := ones(requires_grad=True)).cpu().sum().backward()
    assert y.grad.tolist() == [2] * 4


def test_compile_is_real_on_the_cpu_and_eager_on_the_gpu():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda t: t + 1, backend=backend, fullgraph=True)
    assert compiled(ones()).is_cuda and not graphs
    assert compiled(torch.ones(2)).tolist() == [2, 2] and len(graphs) == 1
    assert torch.cuda.is_available()
    assert torch.compile(torch.nn.Linear(4, 1).cuda(), backend=backend)(ones()).is_cuda


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_narrow_products_accumulate_in_float32(dtype, monkeypatch):
    monkeypatch.setattr("tilekit.emulation.torch_numerics._allows_tf32", lambda torch: True)
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-4, 5, (n, 1024), generator=generator).double() for n in (2, 1100))
    narrow_x, narrow_w, exact = x.to("cuda", dtype), w.to("cuda", dtype), x @ w.T
    for product, expected in [
        (narrow_x @ narrow_w.T, exact),
        (narrow_x[0] @ narrow_w.T[None], exact[:1]),
        (torch.bmm(narrow_x[:, None], narrow_w.T.expand(2, -1, -1)), exact[:, None]),
        (torch.einsum("ik,jk->ij", narrow_x, narrow_w), exact),
        (torch.nn.functional.linear(narrow_x, narrow_w, narrow_w[:, 0]), exact + w[:, 0]),
    ]:
        assert torch.equal(product, expected.to(dtype))


def test_the_cpus_own_products_are_left_alone(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    x = torch.full((1, 1), 1 + 2**-12)
    assert (x @ x).item() > 1 == (x.cuda() @ x.cuda()).item()


def test_what_is_not_served_says_so():
    need_a_context = [] if torch.version.cuda else [torch.cuda.current_blas_handle]
    for call in (torch.cuda.CUDAGraph, *need_a_context):
        with pytest.raises(TilekitError, match="not served on the CPU.*--compare"):
            call()
