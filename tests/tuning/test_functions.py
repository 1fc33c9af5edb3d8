"""autotune on a function of several launches."""

import copy
import pickle

import cuda.tile as ct
import numpy as np
import pytest
import torch

import tilekit
from tilekit import ArraySpec, Config, TilekitError, autotune, tile_kernel
from tilekit.testing import assert_configs_agree, assert_matches
from tilekit.tuning import choices
from tilekit.tuning.functions import tuner_of
from tunable import bump_body, new_total

gpu = pytest.mark.gpu
bump = tile_kernel(bump_body)


def twice(x, step, *, TILE, WRONG=0):
    for _ in range(2):
        bump[ct.cdiv(len(x), TILE)](x, step, TILE, WRONG)


def new_twice(*configs, **options):
    configs = [Config(TILE=c) if isinstance(c, int) else c for c in configs or (16, 64, 1024)]
    return autotune(configs, **options)(twice)


def key_of(function, *args):
    call = tuner_of(function).call(tuner_of(function).space.binder(args, {}))
    return call.tuning_key(call.suitable())


def store(function, label, *args):
    status = tilekit.gpu_status()
    choice = choices.Choice(status.name or "no GPU", status.architecture or "sm_90", label)
    choices.remember(key_of(function, *args), choice)


def test_values_arrive_as_keywords_wherever_the_parameters_are():
    seen = []

    def function(x, TILE, factor=2, *, flag=False, **more):
        seen.append((TILE, factor, flag, more))
        return x

    tuned, x = autotune([Config(TILE=4, OTHER=1), Config(TILE=8, OTHER=2)])(function), np.ones(3)
    assert tuned(x) is tuned(x, 5) is tuned(factor=7, x=x, flag=True, extra=0) is x
    assert seen == [
        (4, 2, False, {"OTHER": 1}),
        (4, 5, False, {"OTHER": 1}),
        (4, 7, True, {"extra": 0, "OTHER": 1}),
    ]
    tuned.with_config(Config(TILE=9))(x)
    assert seen[-1] == (9, 2, False, {})


@pytest.mark.parametrize("library", [np, torch])
def test_a_configuration_that_cutile_refuses_is_undone(library):
    @autotune(Config.product(TILE=[3, 16]))
    def function(x, *, TILE):
        x *= 2
        bump[1](x, 1.0, 16)
        bump[1](counter, 1.0, 16)
        bump[1](x, 1.0, TILE)

    x, counter = library.ones(16), np.zeros(16)
    assert function.config(x).TILE == 16 and (x == 1).all()
    function(x), function(x)
    assert (x == 10).all() and (counter == 2).all()


def test_stored_choices_keys_and_filters_hold_on_the_warm_path():
    @autotune(Config.product(TILE=[1, 2, 4]), filter=lambda a: len(a["x"]) % a["TILE"] == 0)
    def tile_of(x, extras, *, TILE):
        return TILE

    def tiles(*lengths):
        return [tile_of(torch.empty(n), {"lengths": [np.ones(3)]}) for n in lengths]

    assert tiles(100, 104, 100) == [1, 1, 1]
    store(tile_of, "TILE=4", torch.empty(100), {"lengths": [np.ones(3)]})
    assert tiles(100, 104, 128, 102, 132, 68, 101) == [4, 4, 4, 1, 1, 4, 1]


def test_what_decides_the_choice():
    def count(function, *calls):
        return len({key_of(function, *call) for call in calls})

    x, function = torch.empty(100), new_twice()
    assert count(function, (x, 1.0), (x[:70], 2.0), (ArraySpec(99, "float32"), 1.0)) == 1
    assert count(function, (torch.empty(100, device="meta"), 5), (np.empty(90, "f4"), 7)) == 1
    others = x[:60], x.double(), x[1:], torch.empty(200)[::2], [x], None
    assert count(function, (x, 1.0), *((other, 1.0) for other in others)) == 7
    assert count(function, *((x, own) for own in (4, 5, True, "a", torch.half, torch.float))) == 6
    assert count(new_twice(key="step"), (x, 4), (x[:9], 4), (x, 9)) == 2
    assert count(function, (x.cfloat(), object()), (x.to_sparse(), object())) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: autotune([Config(TILE=4)])(bump_body), "Put @tile_kernel below"),
        (lambda: autotune([Config(TILE=4)])(ct.kernel(bump_body)), "Put @tile_kernel below"),
        (lambda: autotune([Config(TILE=4)])(new_twice()), "once"),
        (lambda: new_twice()[4], "Put @tile_kernel below"),
        (lambda: new_twice(Config(SIZE=4)), "SIZE.*does not take"),
        (lambda: new_twice(key="y"), "`key`"),
        (lambda: new_twice(ignore="y"), "`ignore`"),
        (lambda: autotune([Config(A=1)])(lambda A, *rest: 0), "keyword-only"),
        (lambda: new_twice()(np.zeros(4), 1, TILE=4), "`TILE` is set by autotune"),
        (lambda: new_twice(3, 5)(np.zeros(4), 1), "(?s)No configuration.*power of two"),
        (lambda: new_twice(filter=lambda args: False)(np.zeros(4), 1), "rejects every"),
        (lambda: new_twice().tune(np.zeros(4), 1), "needs the GPU"),
        (lambda: tilekit.benchmark(new_twice(), np.zeros(4), 1), "reference backend"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(TilekitError, match=message):
        mistake()


class Model:
    @autotune(Config.product(TILE=[8, 16]))
    def forward(self, x, *, TILE):
        twice(x, 1.0, TILE=TILE)
        return self


def test_methods_copies_and_pickles():
    model, x = Model(), np.zeros(20)
    assert model.forward(x) is model and (x == 2).all() and model.forward.config(x).TILE == 8
    assert_configs_agree(model.forward, x)
    assert model.forward.with_config(Config(TILE=4))(x) is model and (x == 4).all()
    assert (
        pickle.loads(pickle.dumps(Model.forward)) is Model.forward is copy.deepcopy(Model.forward)
    )
    assert pickle.loads(pickle.dumps(new_twice(32, 8))).config(x, 1).TILE == 32


@pytest.mark.parametrize("library", [np, torch])
def test_every_configuration_is_compared(library):
    x = library.arange(64.0)
    assert_configs_agree(new_twice(16, 3, 64), x, 1)
    assert (x == library.arange(64)).all()
    wrong = new_twice(16, Config(TILE=32, WRONG=1))
    with pytest.raises(AssertionError, match=r"WRONG=1\) differs.* 64 element\(s\) of `x`"):
        assert_configs_agree(wrong, x, 1)
    assert_configs_agree(wrong, x, 1, atol=2.5)
    assert_configs_agree(new_twice(16, Config(TILE=32, WRONG=1), ignore="x"), x, 1)


def test_what_is_returned_is_compared():
    def agree(result, **options):
        function = autotune(Config.product(N=[1, 2]), **options)(lambda x, *, N: result(x, N))
        assert_configs_agree(function, torch.ones(4, 2))

    agree(lambda x, n: {"a": (x if n == 1 else x.T.contiguous().T, 1.0 + n * 1e-6, None)})
    agree(lambda x, n: (x, x * n), ignore=["result[1]"])
    for result, message in (
        (lambda x, n: (x, x * n), r"8 element\(s\) of `result\[1\]`"),
        (lambda x, n: x[:n], r"float32\[2, 2\] on the host for"),
        (lambda x, n: n, "`result`"),
        (lambda x, n: x.add_(n).sum() * 0, "`x`"),
    ):
        with pytest.raises(AssertionError, match=message):
            agree(result)


@tile_kernel
def copy_tiles(x, out, TILE: ct.Constant[int]):
    ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (TILE,)))


def forgetful(x, out=None, *, TILE):
    copy_tiles[len(x) // TILE](x, result := torch.empty_like(x) if out is None else out, TILE)
    return result if out is None else None


def test_an_element_that_is_left_out_shows_though_it_held_the_answer():
    function, x = autotune(Config.product(TILE=[4, 8]))(forgetful), torch.ones(12)
    for out, name in ((None, "result"), (x.clone(), "out")):
        with pytest.raises(AssertionError, match=rf"4 element\(s\) of `{name}`"):
            assert_configs_agree(function, x, out)


def test_assert_matches_tries_every_configuration():
    x = torch.randn(64, generator=torch.Generator().manual_seed(0))
    assert_matches(new_twice(16, 3, 32), lambda x, step: x.add_(2 * step).sum() and None, x, 1.0)
    with pytest.raises(AssertionError, match="WRONG=1"):
        assert_matches(
            new_twice(16, Config(TILE=32, WRONG=1)),
            lambda x, step: x.add_(2).sum() and None,
            x,
            1.0,
        )


def test_inspect_reports_on_each_launch():
    total, x = new_total(Config(SPLITS=4, TILE=64)), torch.ones(1024)
    with tilekit.backend("cuda", target="sm_90"):
        real, meta = total.inspect(x), total.inspect(x.to("meta"))
    assert [report.key for report in real] == [report.key for report in meta]
    assert [report.cost.bytes_read for report in real] == [4096, 16] and meta[0].cost is None
    assert "sum_parts for sm_90" in str(real) and not total.kernels[0].specializations


def test_it_can_be_a_custom_op():
    @tilekit.custom_op("tests::tuned_function")
    @autotune(Config.product(TILE=[16, 32]), filter=lambda a: a["TILE"] <= max(16, len(a["x"])))
    def plus_two(x: torch.Tensor, *, TILE: int) -> torch.Tensor:
        twice(out := x.clone(), 1.0, TILE=TILE)
        return out

    torch.compiler.reset()
    compiled = torch.compile(plus_two, backend="aot_eager", fullgraph=True, dynamic=True)
    assert (compiled(torch.zeros(20)) == 2).all()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert (compiled(torch.zeros(70)) == 2).all()


@gpu
def test_the_fastest_wins_and_in_place_work_happens_once():
    @autotune([*Config.product(TILE=[1, 3, 1024, 2], WRONG=[0]), Config(TILE=2048, WRONG=1)])
    def function(x, *, TILE, WRONG):
        x.mul_(2)
        steps.add_(1)
        twice(x, 1.0, TILE=TILE, WRONG=WRONG)
        bump[1](launches, 1.0, 16)
        return x[:8] * 1

    x, steps, launches = (torch.ones(n, device="cuda") for n in (1 << 21, 1, 16))
    with pytest.warns(RuntimeWarning, match=r"WRONG=1\) differs from .* `result`"):
        report = function.tune(x)
    outcomes = {trial.config.TILE: trial.outcome for trial in report.trials}
    assert outcomes == {1: "timed", 2: "timed", 3: "failed", 1024: "timed", 2048: "disagrees"}
    assert report.best.TILE == 1024 and (x == 1).all() and steps == 1 == launches[0]
    assert (function(x) == 4).all() and (x == 4).all() and steps == 2 == launches[0]
    assert (function(x[:-16]) == 10).all() and function.config(x).TILE == 1024


@gpu
def test_the_first_call_tunes_and_only_the_winner_is_warm():
    total, x = new_total(), torch.ones(1 << 22, device="cuda")
    assert total(x).item() == 1 << 22 and total.config(x).SPLITS > 1
    assert [len(kernel.specializations) for kernel in total.kernels] == [1, 1]
    assert total(x[:0]).item() == 0 and len(choices.rows()) <= 2
    timing = tilekit.benchmark(total, x)
    assert timing.cost.bytes_read >= x.nbytes and 0 < timing.roofline < 1


@gpu
def test_the_whole_call_is_timed():
    """The slowest is timed only once, so the gaps must outlast other processes' time slices."""

    @autotune(Config.product(IDLE=[1, 0, 2]))
    def function(x, *, IDLE):
        with torch.cuda.stream(side):
            side.wait_stream(torch.cuda.default_stream())
            torch.cuda._sleep(IDLE * 50_000_000)
            bump[1](x, 1.0, 16)
        torch.cuda.default_stream().wait_stream(side)

    side, x = torch.cuda.Stream(), torch.zeros(16, device="cuda")
    assert [trial.config.IDLE for trial in function.tune(x).trials] == [0, 1, 2]
    assert not x.any()


@gpu
@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_other_libraries_own_writes_are_undone_and_compared(library):
    @autotune([*Config.product(TILE=[1, 1024], EXTRA=[0]), Config(TILE=2048, EXTRA=1)])
    def function(x, out, *, TILE, EXTRA):
        twice(x, 1.0, TILE=TILE)
        out += x + EXTRA

    x, out = pytest.importorskip(library).zeros((2, 1 << 18), "float32")
    with tilekit.backend("cuda"), pytest.warns(RuntimeWarning, match="EXTRA=1.*`out`"):
        function(x, out)
        assert function.config(x, out).TILE == 1024
    assert (x == 2).all() and (out == 2).all()


@gpu
def test_a_tuned_kernel_inside_and_no_array_among_the_arguments():
    inner = autotune(Config.product(TILE=[1, 1024]))(tile_kernel(bump_body))

    @autotune(Config.product(PARTS=[64, 1]))
    def function(*, PARTS):
        for part in x.chunk(PARTS):
            inner[lambda args: len(args["x"]) // args["TILE"]](part, 1.0)

    x = torch.zeros(1 << 18, device="cuda")
    function()
    assert (x == 1).all() and function.config().PARTS == 1


@gpu
def test_nothing_is_tuned_while_frozen_or_capturing():
    total, x = new_total(), torch.ones(4096, device="cuda")
    total.with_config(total.configs[-1]).warmup(x)
    with tilekit.frozen():
        assert total(x).item() == total(x).item() == 4096
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = total(x.mul_(2))
    graph.replay()
    assert out.item() == 8192 and not choices.rows()
    total.warmup(x)
    assert len(choices.rows()) == 1 and (x == 2).all()
