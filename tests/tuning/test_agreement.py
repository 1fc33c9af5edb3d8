"""What counts as the same result: on the CPU, in a search, and between orders of blocks."""

import warnings
from dataclasses import dataclass, field

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from tilekit import Config, autotune, tile_kernel
from tilekit.testing import assert_configs_agree
from tilekit.tuning.kernels import tuner_of
from tilekit.tuning.tolerance import Tolerance
from tunable import bump_body


@tile_kernel
def pick(results, out, work, WHICH: ct.Constant[int]):
    """Writes the result that the test has prepared for this configuration."""
    lanes = ct.arange(128, dtype=ct.int32)
    rows, columns = lanes // out.shape[1], lanes % out.shape[1]
    ct.scatter(out, (rows, columns), ct.load(results, (WHICH, 0), (1, 128)).reshape((128,)))
    ct.scatter(work, (rows, columns), WHICH * 50)


@pytest.fixture(params=["cpu", pytest.param("search", marks=pytest.mark.gpu)])
def agree(request):
    def agree(first, second, out=None, work=None, dtype=np.float32, **options):
        kernel = autotune(Config.product(WHICH=[0, 1]), ignore=["work"], **options)(pick)
        out = np.zeros((1, 128), dtype) if out is None else out
        args = np.array([first, second], dtype), out, np.zeros_like(out) if work is None else work
        if request.param == "search":
            with tilekit.backend("cuda"), warnings.catch_warnings(action="ignore"):
                return {trial.outcome for trial in kernel[1].tune(*args).trials} == {"timed"}
        try:
            assert_configs_agree(kernel, 1, *args)
        except AssertionError:
            return False
        return True

    return agree


SCORES, LANES = np.linspace(1, 2, 128), np.arange(128)
MASKS = {
    "one": lambda x: np.where(LANES < 127, x, -1e9),
    "a few": lambda x: np.where(LANES < 120, x, -1e9),
    "all but one": lambda x: np.where(LANES < 1, x, np.finfo("f4").min),
    "two kinds": lambda x: np.where(LANES < 8, x, np.where(LANES < 70, -1e9, -1e30)),
    "added": lambda x: x - 1e4 * (LANES >= 8),
    "outliers": lambda x: np.where(LANES % 3, x, 1e6 * LANES),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_hides_no_error_beside_it(agree, mask):
    assert agree(mask(SCORES), mask(SCORES * 1.000001))
    assert not agree(mask(SCORES), mask(SCORES * 1.1))
    assert not agree(mask(SCORES * 0), mask(SCORES))
    right, wrong = (mask(SCORES * factor).astype("f4") for factor in (1, 1.1))
    assert Tolerance().excess(right, wrong).any()


@pytest.mark.parametrize("cancelled", [1, 64, 100])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_that_cancel_agree(agree, cancelled, dtype):
    rng = np.random.default_rng(0)
    exact = rng.standard_normal(128) * (cancelled <= LANES)
    noisy = exact + rng.standard_normal((2, 128)) * 4 * np.finfo(dtype).eps
    assert agree(*noisy, dtype=dtype)


@pytest.mark.parametrize("view", [np.s_[:, ::2], np.s_[:, :16], np.s_[:, 1::2]])
def test_the_gaps_of_a_view_are_not_part_of_it(agree, view):
    table = np.full((8, 32), 1e9, np.float32)
    assert not agree(SCORES, SCORES * 1.1, table[view])
    assert not agree(SCORES, SCORES + (LANES == 127), table[view].T)
    assert agree(SCORES, SCORES, table[:, ::2], work=table[:, 1::2])


@pytest.mark.parametrize(
    ("first", "gap", "dtype", "due"),
    [
        (5, 1, np.int8, True),
        (5, 2, np.int8, False),
        (-128, 255, np.int8, False),
        (2**40, 1000, np.int64, False),
        (2**62, 1, np.int64, True),
        (2**62, 2, np.int64, False),
        (2**64 - 3, 2, np.uint64, False),
    ],
)
def test_integers_are_compared_exactly(agree, first, gap, dtype, due):
    a, b = np.full(128, first, dtype), np.full(128, first + gap, dtype)
    assert agree(a, b, dtype=dtype, atol=1) == due
    assert (not Tolerance(atol=1).excess(a, b).any()) == due


def test_configurations_that_print_alike_are_kept_apart():
    @dataclass(frozen=True)
    class Step:
        size: int = field(repr=False)

    @tile_kernel
    def add(x, STEP: ct.Constant[Step]):
        bump_body(x, STEP.size, 16)

    kernel = autotune(Config.product(STEP=[Step(1), Step(1), Step(2)]))(add)
    assert len({variant.label for variant in tuner_of(kernel).space.variants}) == 2
    with pytest.raises(AssertionError, match="16 element"):
        assert_configs_agree(kernel, 1, np.zeros(16))


def test_the_comparison_is_no_launch_of_the_programs(python):
    script = """
        import cuda.tile as ct, numpy as np, tilekit
        @tilekit.autotune(tilekit.Config.product(TILE=[16, 32]))
        @tilekit.tile_kernel
        def double(x, TILE: ct.Constant[int]):
            ct.store(x, (0,), ct.load(x, (0,), (TILE,)) * 2)
        tilekit.testing.assert_configs_agree(double, 1, np.ones(16, np.float32))
    """
    said = python("-m", "tilekit", "run", "--coverage", "script.py", script=script).stderr
    assert "2 launch(es) of 1 kernel(s)" in said and "count_differences" not in said
