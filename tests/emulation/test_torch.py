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
        assert torch.equal(product.cpu(), expected.cpu().to(dtype))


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


@pytest.mark.parametrize(
    "product",
    [
        torch.matmul,
        torch.nn.functional.linear,
        lambda a, b: torch.einsum("ij,jk->ik", [a, b]),
        lambda a, b: torch.nn.functional.linear(a, a, b[0]),
        lambda a, b: torch.addmm(b, a, a),
        lambda a, b: torch.mm(a, b, out_dtype=torch.float32),
        lambda a, b: torch.nn.functional.scaled_dot_product_attention(a[None], b[None], b[None]),
    ],
)
def test_a_product_of_mixed_dtypes_is_refused(product):
    with pytest.raises(RuntimeError):
        product(ones(4, 4, dtype=torch.bfloat16), ones(4, 4))


def test_products_that_may_mix_dtypes():
    half, full = ones(1, 257, dtype=torch.bfloat16), ones(257, 1)
    with torch.autocast("cuda", torch.bfloat16):
        assert (half @ full).dtype == torch.bfloat16
    assert torch.mm(half, half.T, out_dtype=torch.float32).item() == 257
    assert torch.baddbmm(ones(1), half[None], half.T[None], torch.float32, beta=2).item() == 259
    attend = torch.nn.functional.scaled_dot_product_attention
    assert attend(half[None], half[None], half[None], ones(1, 1)).dtype == torch.bfloat16


@pytest.mark.parametrize(
    "mistake",
    [
        lambda gpu, host: gpu + host,
        lambda gpu, host: torch.cat([host, gpu]),
        lambda gpu, host: torch.where(host > 0, gpu, 0),
        lambda gpu, host: torch.nn.Linear(4, 4)(gpu),
        lambda gpu, host: host[gpu.long()],
        lambda gpu, host: gpu.numpy(),
        lambda gpu, host: np.asarray(gpu),
    ],
)
def test_a_forgotten_move_warns(mistake):
    with pytest.warns(RuntimeWarning, match="refuses this on a real GPU"):
        mistake(ones(), torch.ones(4))


@pytest.mark.filterwarnings("error")
def test_what_a_gpu_allows_across_devices_is_silent():
    gpu, host, layer = ones(), torch.ones(4), torch.nn.Linear(4, 4).cuda()
    gpu[torch.tensor([0, 1])] = gpu[host.long()][:2] * torch.tensor(2.0)
    host[:] = gpu.copy_(host).view_as(host)
    layer.load_state_dict(torch.nn.Linear(4, 4).state_dict())
    layer.weight.register_hook(lambda gradient: gradient * gpu)
    layer(gpu).sum().backward()
    torch.optim.AdamW(layer.parameters()).step()
    assert gpu.cpu().numpy().tolist() == gpu.numpy(force=True).tolist() == gpu.tolist() == [1] * 4
    assert "1." in repr(gpu)


def test_the_memory_counters_follow_the_tensors(capsys):
    before, kept = torch.cuda.memory_allocated(), ones(1000)
    torch.cuda.reset_peak_memory_stats()
    view, _ = (kept * 2)[:5], torch.ones(1 << 20)
    assert torch.cuda.memory.memory_allocated() - before == 2 * 4096
    del view
    assert torch.cuda.memory_allocated() - before == 4096
    assert torch.cuda.max_memory_allocated() - before == 2 * 4096
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] - before == 2 * 4096
    assert capsys.readouterr().err.count("peak memory counts") == 1


def test_everyday_calls_answer_as_on_a_gpu():
    assert ones().type() == "torch.cuda.FloatTensor" and torch.ones(1).type() == "torch.FloatTensor"
    moved = torch.ones(1).type("torch.cuda.HalfTensor")
    assert moved.is_cuda and moved.dtype == torch.float16 and ones().type(torch.int8).is_cuda
    assert ones().record_stream(torch.cuda.Stream()) is None and torch.cuda.is_initialized()
    assert torch.cuda.Stream.priority_range() == (0, -3)
    assert torch.equal(torch.cuda.random.get_rng_state(), torch.get_rng_state())


def test_a_program_may_be_the_first_to_need_dynamo(python):
    """An optimizer imports it."""
    script = """
        import torch
        weight = torch.ones(2, device="cuda", requires_grad=True)
        weight.sum().backward()
        torch.optim.SGD([weight], 0.25).step()
        print(weight.tolist())
    """
    assert python("-m", "tilekit", "run", "script.py", script=script).stdout == "[0.75, 0.75]\n"
