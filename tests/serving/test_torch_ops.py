"""custom_op under autograd and torch.compile."""

import itertools
import sys
import warnings

import pytest
import torch
from torch import Tensor
from torch._dynamo.variables.builder import VariableBuilder

import tilekit
import tilekit.moe
from small_kernels import new_add
from tunable import bump_body, grid, new_bump

bump, tuned_bump = tilekit.tile_kernel(bump_body), new_bump()
names = (f"tests::op{number}" for number in itertools.count())
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_backward_can_be_given_the_outputs():
    @tilekit.custom_op(
        "tests::powers",
        backward=lambda first, second, x, n, exp, squared: (first * exp * n + second * 2 * x, None),
        save_outputs=True,
    )
    def powers(x: torch.Tensor, n: float) -> tuple[torch.Tensor, torch.Tensor]:
        return (x * n).exp(), x * x

    assert torch.autograd.gradcheck(powers, (torch.rand(3).double().requires_grad_(), 2.0))


def test_a_change_in_place_of_a_tensor_in_a_list_is_noticed():
    def backward(grad, factors, powers):
        assert powers == [1, 1]
        return [grad * factors[1], grad * factors[0]], None

    @tilekit.custom_op(next(names), backward=backward)
    def product(factors: list[Tensor], powers: list[int]) -> Tensor:
        return factors[0] * factors[1]

    a, b = torch.ones(4, requires_grad=True), torch.full((4,), 6.0)
    product([a, b], [1, 1]).sum().backward()
    assert (a.grad == 6).all()
    loss = product([a, b], [1, 1]).sum()
    b.add_(27)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


WRITES = {
    "plain": lambda x: bump[1](x, 2.0, 16),
    "view": lambda x: bump[1](x.view(2, -1)[1], 2.0, TILE=16),
    "bound": lambda x: bump[1].bind(x, 2.0, 16)(),
    "callable grid": lambda x: bump[grid](x, 2.0, 16),
    "tuned": lambda x: tuned_bump[grid](x, 2.0),
}


def writing_op(write, **options):
    @tilekit.custom_op(next(names), **options)
    def op(other: Tensor, xs: list[Tensor]) -> Tensor:
        bump[1](out := other.clone(), 1.0, 16)
        write(xs[0])
        return out

    return op


@on_both
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_undeclared_write_warns_eagerly_and_is_refused_compiled(device, write):
    def model(x):
        op(x, [y := x.clone()])
        return y

    op, x = writing_op(write), torch.zeros(16, device=device)
    with pytest.raises(Exception, match=r"writes to `xs`.*mutates_args=\[.?'xs"):
        compiled(model, dynamic=True)(x)
    with torch.inference_mode(), pytest.warns(RuntimeWarning, match="writes to `xs`") as said:
        assert model(x)[-1] == model(x)[-1] == 2
    assert len(said) == 1
    op = writing_op(write, mutates_args=["xs"])
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert compiled(model)(x)[-1] == model(x)[-1] == 2


@on_both
def test_an_op_with_its_own_fake_is_checked_when_it_runs(device):
    op = writing_op(WRITES["plain"], fake=lambda other, xs: other.clone())
    WRITES["plain"](x := torch.zeros(16, device=device))  # so that the op takes the warm path
    with pytest.raises(tilekit.TilekitError, match="writes to `xs`"):
        compiled(lambda x: op(x, [x * 2]))(x)

    @tilekit.custom_op(next(names), fake=lambda x: None)
    def returns_nothing(x: Tensor) -> None:
        WRITES["plain"](x)

    with pytest.raises(Exception, match="`mutates_args` is empty"):
        compiled(lambda x: returns_nothing(x.clone()))(x)


def test_checking_the_writes_fixes_no_size():
    @tilekit.custom_op(next(names))
    def doubled(x: Tensor) -> Tensor:
        add[-(-x.shape[0] // 16)](x, x, out := torch.empty_like(x))
        return out

    add, call = new_add(), compiled(doubled, dynamic=True)
    call(torch.ones(20))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert (call(torch.ones(48)) == 2).all()


@on_both
def test_bound_launches_are_skipped_while_shapes_are_found(device):
    calls = torch.zeros(16, device=device)
    count = bump[1].bind(calls, 1.0, 16)

    @tilekit.custom_op(next(names))
    def add_three(x: Tensor) -> Tensor:
        bump[1].warmup(out := x.clone(), 1.0, 16)
        for launch in (bump[1].bind(out, 1.0, 16), tuned_bump[grid].bind(out, 2.0), count):
            launch()
        return out

    assert (compiled(add_three)(torch.zeros(16, device=device)) == 3).all() and calls[0] == 1


def test_an_op_that_needs_data_for_its_shapes_is_told_to_pass_fake():
    @tilekit.custom_op(next(names))
    def first(x: Tensor) -> Tensor:
        return x.new_empty(int(tilekit.to_host(x)[0]))

    with pytest.raises(Exception, match="Pass `fake` to custom_op"):
        compiled(first)(torch.ones(1))


def test_tracing_never_walks_the_imported_modules(monkeypatch):
    def traced(x):
        routing = tilekit.moe.MoeRouting(tilekit.moe.topk_gating(x, 1)[0], 16)
        bump[1](y := x[0] + routing.tokens, 1.0, 16)
        return y

    def watch(builder, value):
        seen.append(value is sys.modules)
        return wrap(builder, value)

    seen, wrap = [], VariableBuilder.__call__
    monkeypatch.setattr(VariableBuilder, "__call__", watch)
    torch.compiler.reset()
    assert (torch.compile(traced, backend="eager")(torch.zeros(2, 16)) == 3).all()
    assert seen and not any(seen)


@pytest.mark.parametrize("run", [lambda op: op, compiled], ids=["eager", "compiled"])
def test_backward_learns_what_is_needed_and_gets_the_intermediates(run):
    def backward(gradient, of_count, x, weight, scale, exp, *, needs_input_grad):
        asked.append((of_count, needs_input_grad))
        of_x, of_weight, _ = needs_input_grad
        return (
            gradient * weight * exp if of_x else None,
            gradient * exp if of_weight else None,
            None,
        )

    @tilekit.custom_op(next(names), backward=backward, non_differentiable=[1], intermediates=1)
    def op(x: Tensor, weight: Tensor, scale: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        return x.exp() * weight, x.sum(), x.exp()

    asked, x, weight = [], torch.zeros(3, requires_grad=True), torch.full((3,), 2.0)
    out, count = run(op)(x, weight)
    out.sum().backward()
    assert (x.grad == 2).all() and not count.requires_grad
    assert asked == [(None, (True, False, False))]
    with pytest.raises(tilekit.TilekitError, match="no second derivatives"):
        torch.autograd.grad(op(x, weight)[0].sum(), x, create_graph=True)


def test_an_unused_output_still_gets_zeros():
    @tilekit.custom_op(next(names), backward=lambda a, b, c, x: a + b, non_differentiable=[2])
    def op(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x.clone(), x.clone(), x.clone()

    op(x := torch.ones(2, requires_grad=True))[1].sum().backward()
    assert (x.grad == 1).all()


@on_both
@pytest.mark.parametrize(("autocast", "due"), [(True, torch.float16), (torch.float32,) * 2])
def test_autocast_casts_the_float_inputs_that_are_only_read(device, autocast, due):
    @tilekit.custom_op(next(names), autocast=autocast, backward=lambda g, xs, n: ([g, g], None))
    def add(xs: list[Tensor], n: Tensor) -> Tensor:
        assert not is_cast or (xs[0].dtype, xs[1].dtype, n.dtype) == (due, due, torch.int32)
        return xs[0] + xs[1]

    @tilekit.custom_op(next(names), autocast=autocast, mutates_args=["out"])
    def copy(x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    a, n = torch.ones(2, device=device, requires_grad=True), torch.ones(1, device=device).int()
    args, is_cast = ([a, a.bfloat16()], n), False
    assert add(*args).dtype == torch.float32
    with torch.autocast(device, torch.float16):
        is_cast = True
        (out := add(*args)).sum().backward()
        assert out.dtype == compiled(add)(*args).dtype == due and (a.grad == 2).all()
        copy(a.detach(), written := torch.zeros_like(a, dtype=torch.bfloat16))
    assert (written == 1).all()


def test_a_new_batch_does_not_recompile_whatever_python_makes_of_it():
    @tilekit.custom_op(next(names))
    def row_sums(x: Tensor) -> Tensor:
        out = torch.zeros(len(x), dtype=x.dtype)
        bump[max(min(-(-len(x) // 16), 4), 1)](out, 1.0, 16)
        return out

    call = compiled(lambda x: row_sums(x) + x[:, 0], dynamic=True)
    call(torch.ones(20, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert call(torch.ones(5, 3)).tolist() == [2] * 5
        assert call(torch.ones(100, 3)).tolist() == [2] * 64 + [1] * 36


@pytest.mark.parametrize(
    "trace",
    [
        "torch.compile(Model(), backend='aot_eager', dynamic=True)(x)",
        "torch.export.export(Model(), (x,), strict=False)",
    ],
    ids=["compile", "export"],
)
def test_kernels_keep_pythons_builtins_while_an_op_is_traced(python, trace):
    """In a new process, since cuTile learns the builtins when it reads its first kernel."""
    script = f"""
        import cuda.tile as ct, pytest, tilekit, torch

        @tilekit.tile_kernel
        def clamp(x):
            ct.store(x, 0, min(max(ct.load(x, 0, 16), 2), len((1, 2, 3))))

        @tilekit.custom_op("tests::clamped")
        def clamped(x: torch.Tensor) -> torch.Tensor:
            clamp[1](x)
            return x.clone()

        class Model(torch.nn.Module):
            def forward(self, x):
                return clamped(x + 0)

        x = torch.arange(16.0)
        with pytest.raises(Exception, match="writes to `x`"):
            {trace}
        clamp[1](x)
        assert x.tolist() == [2] * 3 + [3] * 13
    """
    python(script=script)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intermediates": 2, "backward": print}, "`intermediates` is 2"),
        ({"non_differentiable": [2], "backward": print}, "`non_differentiable`"),
        ({"intermediates": 1}, "Pass `backward`"),
        ({"autocast": torch.int8}, "`autocast`"),
    ],
)
def test_mistaken_options_are_named(options, message):
    def op(x: Tensor) -> tuple[Tensor, Tensor]: ...

    with pytest.raises(tilekit.TilekitError, match=message):
        tilekit.custom_op(next(names), **options)(op)
