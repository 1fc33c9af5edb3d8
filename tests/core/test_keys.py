import cuda.tile as ct
import numpy as np
import pytest
import torch

from small_kernels import copy2d, new_add, sum_list, vectors
from tilekit import ArraySpec, TilekitError, tile_kernel
from tilekit.kernel import kernel_of
from tilekit_reference.ir.bytecode import decode


def key2d(x, out=None):
    return copy2d[1].key(x, ArraySpec((4, 4), np.float32) if out is None else out)


def test_a_key_is_readable():
    x = np.zeros((3, 32), np.float16)
    key = copy2d.replace_hints(occupancy=2)[5].key(x, x[:, 1:], COLUMNS=8)
    assert key.constants == {"ROWS": 4, "COLUMNS": 8}
    assert key.dtypes == {"x": "float16", "out": "float16"}
    assert key.strides["x"] == {
        "constant": (None, 1),
        "overlaps_itself": False,
        "overlaps": ("out",),
    }
    assert key.divisibility["x"] == {"address": 16, "shape": (1, 16), "strides": (8, 1)}
    assert key.divisibility["out"] == {"address": 1, "shape": (1, 1), "strides": (8, 1)}
    assert (key.grid, key.options) == (None, {"occupancy": 2})
    assert "x=float16[?, 16n] strides [8n, 1] @16" in repr(key)


@pytest.mark.parametrize("width", [1, 5, 64])
def test_batch_size_and_grid_are_not_in_the_key(width):
    spec = ArraySpec((4, 4), np.float32)
    keys = {
        copy2d[rows].key(make((rows, width)), spec)
        for rows in (0, 1, 2, 16, 17, 1000)
        for make in (lambda s: np.zeros(s, np.float32), torch.zeros, lambda s: ArraySpec(s, "f4"))
    }
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (ArraySpec((8, 32), np.float16), "`x`: dtype was float32, is now float16"),
        (ArraySpec((8, 32, 1), np.float32), "`x`: rank was 2, is now 3"),
        (ArraySpec((8, 36), np.float32), "`x`: length of axis 1 was a multiple of 16, is now not"),
        (ArraySpec((8, 32), np.float32, strides=(33, 1)), "stride of axis 0 was a multiple of 4"),
        (ArraySpec((8, 32), np.float32, strides=(64, 2)), "stride of axis 1 was 1"),
        (ArraySpec((8, 32), np.float32, strides=(0, 1)), "is now self-overlapping"),
        (ArraySpec((8, 32), np.float32, alignment=4), "base address was a multiple of 16 bytes"),
        (3, "`x`: kind was an array, is now a scalar"),
    ],
)
def test_diff_says_what_changed(changed, words):
    key = key2d(ArraySpec((8, 32), np.float32))
    assert words in key.diff(key2d(changed))
    assert key.diff(key) == ""


def test_overlap_between_arguments_and_list_elements():
    a, b, out = vectors()
    apart = new_add()[1].key(a, b, out)
    assert "`a`: overlap was with no other argument, is now with `out`" in apart.diff(
        new_add()[1].key(a, b, a)
    )
    assert new_add()[1].key(a[:16], a[16:], out) == apart
    assert sum_list[1].key([a, a], out).strides["arrays"]["overlaps_itself"]
    assert sum_list[1].key([a, b], b).strides["out"]["overlaps"] == ("arrays",)
    assert sum_list[1].key([a], out) == sum_list[1].key([a, b], out)


def test_constants_of_equal_value_and_other_type_differ():
    @tile_kernel
    def constant(C: ct.Constant):
        pass

    values = [1, 1.0, True, 0.0, -0.0, float("nan"), float("nan"), None, "1", (1,), ((1,),)]
    assert len({constant[1].key(value) for value in values}) == len(values) - 1


def offset_copy(x, out, start, pair):
    ct.store(out, (0,), ct.load(x.slice(0, start + pair[1], start + 64), (0,), (16,)))


def assumed_divisors(kernel, *args):
    key = kernel[1].key(*args)
    function = decode(kernel_of(kernel).family.get(key).export("13.5", None))
    assumptions = (op for op in function.body.walk() if op.name == "assume")
    return [(str(op.type.element), op.attributes["predicate"].get("divisor")) for op in assumptions]


def test_scalar_hints_reach_the_compiler():
    kernel, x = tile_kernel(offset_copy), ArraySpec(127, np.float32)
    assert kernel[1].key(x, x, 32, (1.0, 5)).divisibility["start"] == 16
    # The slice's base stays aligned only if both scalars are known to be divisible.
    assert ("ptr<f32>", 4) not in assumed_divisors(kernel, x, x, 32, (1.0, 16))
    assert ("ptr<f32>", 4) in assumed_divisors(kernel, x, x, 32, (1.0, 5))
    assert ("ptr<f32>", 4) in assumed_divisors(kernel, x, x, 33, (1.0, 16))


def test_parameters_opt_out_of_hints():
    kernel, (x, _, out) = tile_kernel(offset_copy, do_not_specialize=["x", "start"]), vectors(128)
    assert kernel[1].key(x, out, 32, (0, 0)) == kernel[1].key(x[1:], out, 33, (0, 0))
    assert kernel[1].key(x, out, 32, (0, 0)) != kernel[1].key(x, out[1:], 32, (0, 0))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"shape": (-1,)}, "shape"),
        ({"shape": (1.5,)}, "shape"),
        ({"dtype": "text"}, "dtype"),
        ({"strides": (1, 1)}, "strides"),
        ({"alignment": 0}, "alignment"),
    ],
)
def test_bad_specs(arguments, name):
    with pytest.raises(TilekitError, match=f"`{name}`"):
        ArraySpec(**{"shape": (4,), "dtype": np.float32} | arguments)
