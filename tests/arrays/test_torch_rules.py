"""torch's rules hold on either device, for a first launch and for a warm one."""

import gc
import weakref

import cuda.tile as ct
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from small_kernels import new_add
from tilekit import TilekitError, tile_kernel


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ones(request):
    return lambda length=16: torch.ones(length, device=request.param)


@pytest.fixture
def add(ones):
    """Already on its warm path."""
    kernel = new_add()
    kernel[1](ones(), ones(), ones())
    return kernel


@pytest.mark.parametrize("how", ["cold", "warm", "bound"])
def test_a_store_is_an_in_place_change_to_autograd(add, ones, how):
    weight, read, written = ones().requires_grad_(), ones(), ones()
    launcher = (new_add() if how == "cold" else add)[1]
    bound = launcher.bind(read, read * 2, written) if how == "bound" else None
    intact, spoiled = (weight * read).sum(), (weight * written).sum()
    bound() if bound else launcher(read, ones(), written)
    intact.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.backward()


def test_inference_tensors_have_no_version(add, ones):
    with torch.inference_mode():
        add[1](ones(), ones(), out := ones())
    assert (out == 2).all()


def test_a_lazy_negation_is_refused(add, ones):
    z, out = torch.complex(ones(), ones()), ones()
    add[1](z.imag, ones(), out)
    with pytest.raises(TilekitError, match=r"`a` has a lazy negation.*resolve_neg"):
        add[1](z.conj().imag, ones(), out)


@pytest.mark.parametrize("offset", [0, 16])
def test_a_freed_storage_is_refused(add, ones, offset):
    out = ones(32)[offset : offset + 16]
    out.untyped_storage().resize_(0)
    with pytest.raises(TilekitError, match="`out` is a Tensor with no memory"):
        add[1](ones(), ones(), out)


def test_tensors_without_memory_are_refused(add, ones):
    def launch(out):
        add[1](a, b, out)
        return out

    a, b = ones(), ones()
    attempts = [
        lambda: launch(TwoTensor(ones(), ones())),
        lambda: launch(FakeTensorMode().from_tensor(ones())),
        lambda: torch.vmap(launch)(ones(32).view(2, 16)),
        lambda: torch.func.functionalize(launch)(ones()),
    ]
    for attempt in attempts:
        with pytest.raises(TilekitError, match=r"`out` is a \w+ with no memory"):
            attempt()


def test_bind_holds_the_storage_and_notices_when_it_is_freed(add, ones):
    a, out = ones(), ones()
    bound, storage = add[1].bind(a, ones(), out), weakref.ref(out.untyped_storage())
    out.data = ones()
    gc.collect()
    bound()
    assert (out == 1).all() and (a.new_empty(0).set_(storage()) == 2).all()
    a.untyped_storage().resize_(0)
    with pytest.raises(TilekitError, match="`a` was freed or resized"):
        bound()


def test_a_bare_launch_under_torch_compile(add, ones):
    def model(x):
        out = x * 2
        for _ in range(2):
            add[ct.cdiv(len(x), 16)](out, b=x, out=out)
        return out + 1

    compiled = torch.compile(model, backend="aot_eager")
    for length in (16, 20, 40):
        assert (compiled(ones(length)) == 5).all()
    torch.compiler.reset()
    with pytest.raises(Exception, match="custom_op"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(ones())


@pytest.mark.filterwarnings("error:Dynamo detected")
def test_a_bound_launch_under_torch_compile(add, ones):
    def model(x):
        a.copy_(x * 2)
        bound()
        return out + 1

    a, out = ones(), ones()
    bound = add[1].bind(a, ones(), out)
    assert (torch.compile(model, backend="aot_eager")(ones()) == 4).all()


def test_no_parameter_name_collides_with_generated_code(ones):
    @tile_kernel
    def named(a0, handle_, handle, grid_, grid=4, *, type=5, args=6):
        ct.store(a0, (0,), (handle_ + handle + grid_ + grid + type + args).astype(a0.dtype))

    for _ in range(3):
        named[1](out := ones(), 1, 2, grid_=3, args=7)
        assert out[0] == 22
