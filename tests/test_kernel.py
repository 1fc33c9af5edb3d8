"""The decorator and its arguments, on both backends."""

import copy
import io
import linecache
import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tilekit
from small_kernels import (
    Affine,
    Int,
    OnlyDLPack,
    Sign,
    add_body,
    copy2d,
    everything,
    new_add,
    sum_list,
    vectors,
)
from tilekit import ArraySpec, TilekitError, tile_kernel
from tilekit.core.signature import signature

both = pytest.mark.usefixtures("tilekit_backend")


@both
@pytest.mark.parametrize("grid", [2, (2,), [2, 1], (2, 1, 1), np.int64(2), ((2,), None), (2, None)])
def test_grid_forms(grid):
    a, b, out = vectors()
    new_add()[grid](a, b, out)
    assert_array_equal(out, a + b)


@pytest.mark.parametrize("grid", [-1, (1, 2, 3, 4), (), 1.5, "2", 2**24, (1, None, 2)])
def test_bad_grids(grid):
    with pytest.raises(TilekitError, match="`grid`"):
        new_add()[grid]


@both
@pytest.mark.parametrize("grid", [0, (3, 0)])
def test_an_empty_grid_does_nothing(grid):
    add, (a, b, out) = new_add(), vectors()
    add[grid](a, b, out)
    add[grid].bind(a, b, out)()
    assert not out.any() and not add.specializations


@both
def test_keywords_defaults_and_bind():
    add, (a, b, out) = new_add(), vectors()
    add[1](a, out=out, b=b)
    assert_array_equal(out, np.where(a < 16, a + b, 0))
    bound = add[1].bind(a, b, out, TILE=32)
    a += 1
    bound()
    assert_array_equal(out, a + b)
    assert [key.constants for key in add.specializations] == [{"TILE": 16}, {"TILE": 32}]


def test_calls_that_do_not_bind():
    add, (a, b, out) = new_add(), vectors()
    for call, message in [
        (lambda: add[1](a, b), "missing.*'out'"),
        (lambda: add[1](a, b, out, 16, 1), "5 were given"),
        (lambda: add[1](a, b, out, a=a), "multiple values"),
        (lambda: add[1](a, b, out, SIZE=1), "SIZE"),
        (lambda: add(a, b, out), r"add_body\[grid\]"),
        (lambda: tile_kernel(add_body, warps=4), "warps"),
        (lambda: tile_kernel(add_body, do_not_specialize=["c"]), "do_not_specialize"),
        (lambda: tile_kernel(4), "Python function"),
        (lambda: tilekit.backend("gpu"), "'reference' or 'cuda'"),
        (lambda: tilekit.backend("cuda", target="90"), "sm_90"),
    ]:
        with pytest.raises(TilekitError, match=message):
            call()


@both
def test_wraps_a_ct_kernel_with_its_options():
    plain = ct.kernel(add_body, occupancy=ct.ByTarget(sm_90=2, default=1), num_ctas=2)
    add, (a, b, out) = tile_kernel(plain, opt_level=2), vectors()
    add[2](a, b, out)
    assert_array_equal(out, a + b)
    options = {"num_ctas": 2, "occupancy": {"default": 1, "sm_90": 2}, "opt_level": 2}
    assert add.specializations[0].options == options


@both
@pytest.mark.parametrize("dtype", [ct.float32, np.float32, torch.float32])
def test_every_kind_of_parameter(dtype):
    a, b, _ = vectors(8)
    expected = -(a * 0.5 + 3 + b * 32 + 5 + 4)
    # `a` is both a dataclass field and the output.
    everything[1](
        Affine(a, 0.5, 3),
        (b, (32,)),
        a,
        5 << 32,
        True,
        np.ones((2, 4), np.float32),
        (8,),
        Sign.MINUS,
        dtype,
    )
    assert_array_equal(a, expected)


@both
def test_lists_of_ragged_strided_and_repeated_arrays():
    a, b, out = vectors(40)
    sum_list[3]([a, b[::2], a[:7], a], out)
    assert_array_equal(out, 2 * a + np.pad(b[::2], (0, 20)) + np.pad(a[:7], (0, 33)))


@both
def test_blocks_write_different_arrays_of_a_list():
    @tile_kernel
    def fill(arrays):
        ct.store(arrays[ct.bid(0)], (0,), ct.full((8,), ct.bid(0) + 1, ct.int32))

    arrays = [np.zeros(size, np.int32) for size in (3, 8, 5)]
    fill[3](arrays)
    assert [array.tolist() for array in arrays] == [[1] * 3, [2] * 8, [3] * 5]


@both
def test_a_constant_grid_is_a_constant():
    @tile_kernel
    def gather_all(x, GRID: tilekit.ConstantGrid, out):
        ct.store(out, (ct.bid(0),), ct.sum(ct.load(x, (0,), (GRID[0],))))

    x, _, out = vectors(8)
    gather_all[4](x, out)
    assert out[:5].tolist() == [6, 6, 6, 6, 0]
    assert gather_all[4].key(x, out).grid == (4, 1, 1)
    assert gather_all[4].key(x, out) != gather_all[8].key(x, out)


@both
@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[:, 2:4], lambda x: x[::2, 1::3], lambda x: x[:0], lambda x: x[3:4]],
)
def test_views_are_read_and_written_in_place(view):
    source, target = np.arange(63.0).reshape(7, 9), np.full((7, 9), -1.0)
    expected = target.copy()
    view(expected)[...] = view(source)
    copy2d[3, 3](view(source), view(target))
    assert_array_equal(target, expected)


@both
def test_broadcast_read_only_and_repeated_arguments():
    row, out = np.arange(6, dtype=np.int16), np.zeros((5, 6), np.int16)
    copy2d[2, 2](np.broadcast_to(row, (5, 6)), out)
    assert (out == row).all()
    a, _, _ = vectors()
    new_add()[2](a, a, a)
    assert_array_equal(a, np.arange(32) * 2)


@both
def test_overlapping_arguments_share_storage():
    @tile_kernel
    def relay(first, second, out):
        ct.store(first, (1,), 7)
        ct.store(out, (), ct.load(second, (0,), ()))

    memory, out = np.zeros(4, np.int32), np.zeros((), np.int32)
    relay[1](memory, memory[1:], out)
    assert out == 7


@both
def test_a_store_to_a_read_only_array_is_refused_before_any_write():
    @tile_kernel
    def two(first, second):
        ct.store(first, (0,), 1.0)
        ct.store(second, (0,), 1.0)

    a, b, _ = vectors()
    b.flags.writeable = False
    with pytest.raises(TilekitError, match="`second` is read-only"):
        two[1](a, b)
    assert a[0] == 0


@both
def test_numpy_scalars():
    @tile_kernel
    def scale(x, factor, shift, negate, TILE: Int):
        value = ct.load(x, (0,), (TILE,)) * factor + shift
        ct.store(x, (0,), -value if negate else value)

    x = np.ones(4)
    scale[1](x, np.float32(2.5), np.int64(16), np.bool_(True), np.int8(4))
    assert x.tolist() == [-18.5] * 4
    with pytest.warns(RuntimeWarning, match="`factor` is 1e.39, which is infinite"):
        scale[1](x, 1e39, 0, False, 4)
    assert x.tolist() == [-np.inf] * 4


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64])
def test_cpu_tensors_are_written_in_place(dtype):
    x, out = torch.arange(30).reshape(5, 6).to(dtype), torch.zeros(6, 5).to(dtype)
    copy2d[2, 2](x, out.T)
    assert torch.equal(out.T.float(), x.float())


@pytest.mark.parametrize("library", [np.asarray, lambda x: torch.from_numpy(x).bfloat16()])
def test_dlpack_on_the_host(library):
    x, out = library(np.arange(16.0).reshape(4, 4)), library(np.zeros((4, 4)))
    copy2d[1](OnlyDLPack(x.T), OnlyDLPack(out))
    assert out.tolist() == x.T.tolist()


@pytest.mark.parametrize(
    ("bad", "cure"),
    [
        (np.zeros(32, np.float32)[::-1], "ascontiguousarray"),
        (np.zeros(32, ">f4"), "newbyteorder"),
        (np.zeros(32, object), "astype"),
        (np.zeros(32, np.complex64), "astype"),
        (np.zeros(32, ml_dtypes.float4_e2m1fn), "packed as uint8"),
        (np.zeros(129, np.uint8)[1:].view(np.float32), "aligned"),
        (np.zeros(32, "f4,u1")["f0"], "copy"),
        ([1.0, 2.0], "np.asarray"),
        ([], "one or more"),
        ([np.zeros(2), np.zeros(2, np.int8)], "share their dtype"),
        ({}, "Pass an array"),
        (2**31, "ct.ScalarInt64"),
        (ArraySpec(32, np.float32), "no storage"),
        (ArraySpec((2, 2), np.int8, strides=(2**31, 1)), "ct.IndexedWithInt64"),
        (torch.zeros(32, device="meta"), "dense CPU or CUDA"),
    ],
)
def test_bad_arguments_are_named(bad, cure):
    a, _, out = vectors()
    with pytest.raises(TilekitError, match=f"`b.*{cure}"):
        new_add()[2](a, bad, out)
    assert not out.any()


@both
@pytest.mark.parametrize("length", [5, 16])
def test_compile_errors_pass_through(length):
    @tile_kernel
    def odd(x, n):
        ct.store(x, (n,), ct.load(x, (0,), (3,)))

    with pytest.raises(ct.TileTypeError, match="power of two") as error:
        odd[1](np.zeros(4), length)
    assert "tilekit_body" not in str(error.value)


CELL = "import cuda.tile as ct\ndef mark(out):\n    ct.store(out, (0,), {})\n"


@both
def test_notebook_cells_and_redefinition():
    out = np.zeros(1, np.int32)
    for value in (1, 2):
        scope, source = {}, CELL.format(value)
        linecache.cache["<cell>"] = len(source), None, source.splitlines(True), "<cell>"
        exec(compile(source, "<cell>", "exec"), scope)
        tile_kernel(scope["mark"])[1](out)
        assert out[0] == value


def test_a_kernel_without_source_says_so():
    scope = {}
    exec(compile(CELL.format(1), "<nowhere>", "exec"), scope)
    with pytest.raises(TilekitError, match="no source code for kernel mark"):
        tile_kernel(scope["mark"])[1](np.zeros(1, np.int32))


@pytest.mark.parametrize("backend", ["reference", "cuda"])
def test_one_key_compiles_once_under_threads(backend):
    add, before = new_add(), tilekit.counters().compiles

    def warm(_):
        with tilekit.backend(backend, target="sm_90"):
            return add[2].warmup(*vectors())

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(warm, range(4)))) == 1
    assert tilekit.counters().compiles == before + 1


def test_the_backend_variable(monkeypatch):
    monkeypatch.setenv("TILEKIT_BACKEND", "tpu")
    with pytest.raises(TilekitError, match="TILEKIT_BACKEND"):
        new_add()[2](*vectors())
    with tilekit.backend("reference"):
        new_add()[2](*vectors())


def test_a_gpu_request_without_a_gpu_names_the_cause(python):
    script = """
        import sys, cuda.tile as ct, numpy as np, tilekit, tilekit.moe, tilekit.testing
        assert not {"torch", "cupy", "numba", "pytest", "hypothesis"} & set(sys.modules)
        assert "driver" in tilekit.gpu_status().reason
        @tilekit.tile_kernel
        def mark(out):
            ct.store(out, (0,), 1.0)
        mark[1](np.zeros(1))
    """
    result = python(script=script, check=False, TILEKIT_BACKEND="cuda", CUDA_VISIBLE_DEVICES="")
    assert "No GPU is usable: the NVIDIA driver" in result.stderr


def test_the_reference_package_stands_alone(python):
    script = """
        import sys, tilekit_reference.interpreter.program, tilekit_reference.sanitizer
        assert not {"tilekit", "cuda.tile"} & set(sys.modules)
    """
    assert python(script=script).returncode == 0


def test_the_gpu_backend_needs_no_interpreter(python):
    script = """
        import sys, cuda.tile as ct, numpy as np, tilekit
        @tilekit.tile_kernel
        def mark(out):
            ct.store(out, (), 1.0)
        with tilekit.backend("cuda", target=tilekit.gpu_status().architecture or "sm_90"):
            (mark[1] if tilekit.gpu_status() else mark[1].warmup)(np.zeros(()))
        print([name for name in sys.modules if "interpreter" in name and "tilekit" in name])
    """
    assert python(script=script).stdout == "[]\n"


def test_numpys_own_dtypes_do_not_wait_for_ml_dtypes_to_import(python):
    script = """
        import sys, cuda.tile as ct, numpy as np, tilekit.cli, tilekit.testing
        @tilekit.tile_kernel
        def count(out):
            ct.atomic_add(out, 0, 1.0)
        count[3](out := np.zeros(1, np.float16))
        print(out[0], "ml_dtypes" in sys.modules)
    """
    assert python(script=script).stdout == "3.0 False\n"


@tile_kernel
def mark_rows(out):
    ct.scatter(out, ct.bid(1), 1)


def test_a_grid_too_wide_for_a_gpu_is_refused_under_a_target_and_else_warns():
    out = np.zeros(2**16, np.int32)
    for backend in ("reference", "cuda"):
        for call in (mark_rows[1, 2**16], mark_rows[1, 1, 2**16].warmup):
            with tilekit.backend(backend, "sm_90"), pytest.raises(TilekitError, match="65535"):
                call(out)
    assert not out.any()
    with pytest.warns(RuntimeWarning, match="at most 65535 blocks along y"):
        mark_rows[1, 2**16](out)
    assert out.all()


@pytest.mark.gpu
def test_a_warm_kernel_refuses_a_grid_too_wide():
    mark_rows[1, 2**16 - 1](out := torch.zeros(2**16, dtype=torch.int32, device="cuda"))
    with pytest.raises(TilekitError, match="`grid`"):
        mark_rows[1, 2**16](out)
    assert out.sum() == 2**16 - 1


@ct.kernel(occupancy=2)
def plain_mark(out):
    ct.store(out, (0,), 1.0)


def test_kernels_pickle_by_reference():
    for kernel in (copy2d, copy2d.replace_hints(occupancy=2)):
        assert pickle.loads(pickle.dumps(kernel)) is copy.deepcopy(kernel) is kernel
    pairs = [
        (new_add(occupancy=4, do_not_specialize="a"), vectors()),
        (tile_kernel(plain_mark), [1]),
    ]
    for kernel, args in pairs:
        assert pickle.loads(pickle.dumps(kernel))[1].key(*args) == kernel[1].key(*args)


def test_annotations_reach_only_what_they_reach_in_cutile():
    wide = ct.ArrayAnnotation(index_dtype=ct.int64, static_shape_dims=(0,))

    @tile_kernel
    def annotated(
        around: Annotated[tuple[ct.Array, int], wide], inside: tuple[ct.IndexedWithInt64, int]
    ):
        ct.store(inside[0], (0,), around[0].shape[0] + around[1] + inside[1])

    a, out = np.zeros(5), np.zeros(1, np.int64)
    annotated[1]((a, 1), (out, 2))
    (key,) = annotated.specializations
    assert out == 8 and key == annotated[1].key((np.zeros(7), 1), (out, 2))
    assert key.dtypes["around[1]"] == key.dtypes["inside[1]"] == "int32"
    with pytest.raises(TilekitError, match=r"`around\[0\]`.*beyond int32"):
        annotated[1].key((ArraySpec(2**31, "int8"), 1), (ArraySpec(2**31, "int8"), 2))


def test_options_that_name_parameters_take_a_generator():
    def names():
        return (name for name in ["out"])

    a, b, out = vectors(64)
    decorate = tilekit.tile_kernel(do_not_specialize=names())
    for add in (decorate(add_body), decorate(add_body)):
        assert add[1].key(a, b, out).divisibility["out"]["address"] == 1
    with tilekit.sanitize(unwritten=names(), keep_going=True) as findings:
        add[1](a, b, out)
    assert [finding.kind for finding in findings] == ["unwritten"]
    with pytest.raises(tilekit.errors.ArgumentError, match="`do_not_specialize` is 3"):
        tilekit.tile_kernel(add_body, do_not_specialize=3)


def test_cutile_exports_a_tile_kernel_as_it_does_its_own():
    def exported(kernel):
        options = {"gpu_code": "sm_90", "output_format": "tileir_bytecode"}
        ct.compilation.export_kernel(kernel, [signature(key)], output := io.BytesIO(), **options)
        return output.getvalue()

    key = (add := new_add(occupancy=2))[1].key(*vectors())
    assert (
        exported(add)
        == exported(add.cutile)
        == exported(ct.kernel(add_body, occupancy=2))
        != exported(new_add())
    )


@pytest.mark.gpu
def test_jax_calls_a_tile_kernel_under_jit(python):
    pytest.importorskip("jax")
    script = """
        import cuda.tile as ct, jax, tilekit
        from cuda.tile.jax import OutputPlaceholder, cutile_call

        @tilekit.tile_kernel
        def double(x, out):
            ct.store(out, (0,), ct.load(x, (0,), (16,)) * 2)

        out = OutputPlaceholder((16,), jax.numpy.float32)
        call = jax.jit(lambda x: cutile_call((1,), double.cutile, (x, out)))
        print(call(jax.numpy.ones(16)).sum())
    """
    assert python(script=script, XLA_PYTHON_CLIENT_PREALLOCATE="false").stdout == "32.0\n"
