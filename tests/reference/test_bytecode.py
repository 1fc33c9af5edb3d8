"""The decoder and verifier, against NVIDIA's own disassembler, and coverage of the language."""

import inspect
import io
import re
import shutil
import subprocess
from pathlib import Path

import cuda.tile as ct
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import float4_e2m1fn, float8_e8m0fnu
from numpy.testing import assert_array_equal

import tilekit
from gallery import GALLERY
from hardware import cases, edges
from hardware.record import RECORDING
from tilekit import ArraySpec, TilekitError, tile_kernel
from tilekit.compiler import tileiras
from tilekit.kernel import kernel_of
from tilekit.moe.common import chaining
from tilekit_reference import VERSION
from tilekit_reference.interpreter.ops import GROUPED, PURE
from tilekit_reference.interpreter.program import Program
from tilekit_reference.interpreter.simplify import REWRITTEN_AWAY
from tilekit_reference.ir import Tile
from tilekit_reference.ir.bytecode import decode
from tilekit_reference.ir.bytecode.layouts import LAYOUTS

RECORDED = cases.load(RECORDING)


def bytecode_of(kernel, *args):
    return kernel_of(kernel).family.get(kernel[1].key(*args)).export(VERSION, None)


@pytest.fixture
def disassemble(tmp_path):
    if not (tool := shutil.which("tileirdisasm", path=tileiras.locate()[0].parent)):
        pytest.skip("tileirdisasm is not beside tileiras")

    def run(bytecode):
        (tmp_path / "kernel.bc").write_bytes(bytecode)
        return subprocess.run([tool, tmp_path / "kernel.bc"], capture_output=True, text=True)

    return run


def corpus():
    for exhibit in GALLERY.values():
        yield bytecode_of(exhibit.kernel, *exhibit.arrays, True)
    for case in RECORDED[::4]:
        yield bytecode_of(cases.kernel_from(case.source), *case.arguments()[1])


def test_the_decoder_agrees_with_the_disassembler(disassemble):
    names = {name for name, _ in LAYOUTS[VERSION].values()}
    for bytecode in corpus():
        text = disassemble(bytecode).stdout
        matches = (re.match(r"\s*(?:%.*? = )?(\w+)", line) for line in text.splitlines())
        theirs = [(match[1], match.string) for match in matches if match and match[1] in names]
        # It leaves out a terminator with no operands where one is implied.
        ours = [op for op in decode(bytecode).body.walk() if op.operands or op.results]
        theirs = [(name, line) for name, line in theirs if "%" in line]
        assert [op.name for op in ours] == [name for name, _ in theirs]
        for op, (_, line) in zip(ours, theirs, strict=True):
            assert all(str(v.type) in line for v in op.results if isinstance(v.type, Tile)), line
            assert op.attributes.get("order", "") in line
            if op.name not in ("reduce", "scan", "for", "loop", "if"):
                assert line.partition(" = " if op.results else " ")[2].count("%") == len(
                    op.operands
                )


VALID = bytecode_of(GALLERY["lock_without_acquire"].kernel, *[np.zeros(1, np.int32)] * 2, True)
POSITIONS = st.integers(0, len(VALID) - 1)


@settings(max_examples=600)
@given(st.dictionaries(POSITIONS, st.integers(0, 255), min_size=1, max_size=3))
def test_damage_is_a_clear_error_or_another_program(damage):
    data = bytes(damage.get(position, byte) for position, byte in enumerate(VALID))
    try:
        assert Program(data).written <= set(range(64))
    except TilekitError as error:
        assert len(str(error)) > 30


@given(POSITIONS)
def test_truncated_bytecode(length):
    with pytest.raises(TilekitError, match=r"damaged|not Tile IR"):
        Program(VALID[:length])


def test_another_version_says_what_to_do():
    with pytest.raises(TilekitError, match=r"version 13\.1.*bytecode_version='13\.5'"):
        Program(VALID[:9] + b"\x01" + VALID[10:])


@pytest.mark.parametrize(
    ("dtype", "expression", "cure"),
    [
        ("float32", "ct.sum(ct.arange(2**25, dtype=ct.int32))", "smaller tile"),
        ("int32", "ct.load(a, (0,), (4,), padding_mode=ct.PaddingMode.NAN)", "PaddingMode.ZERO"),
        ("int8", "ct.arange(512, dtype=ct.int8)", "wider dtype"),
        ("int8", "x.astype(ct.float8_e8m0fnu)", "float32 first"),
        ("bfloat16", "x.astype(ct.float16, rounding_mode=R.RP)", "RN or RZ"),
        ("float8_e5m2", "x == x", "astype first"),
        ("float8_e4m3fn", "ct.exp(x)", "astype first"),
        ("float32", "abs(x.astype(ct.tfloat32))", "astype first"),
        (
            "float32",
            "ct.where(x > 0, x.astype(ct.float4_e2m1fn), x.astype(ct.float4_e2m1fn))",
            "astype",
        ),
        ("float32", "ct.sum(x).astype(ct.float4_e2m1fn)", "even number"),
    ],
)
def test_what_the_verifier_refuses_is_refused(dtype, expression, cure, disassemble):
    kernel = cases.kernel_from(
        "def kernel(a, out):\n    x = ct.load(a, (0,), (4,))\n"
        f"    ct.store(out, (0,), ({expression}).astype(ct.float32))\n"
    )
    args = ArraySpec(4, dtype), ArraySpec(4, "float32")
    assert disassemble(bytecode_of(kernel, *args)).returncode != 0
    with tilekit.backend("reference"), pytest.raises(TilekitError, match=f"(?s){cure}.*ct.store"):
        kernel[1].warmup(*args)


def test_what_a_target_lacks_is_refused():
    @tile_kernel
    def widen(x, out):
        ct.store(out, (0,), ct.load(x, (0,), (4,)).astype(ct.float32))

    args = np.ones(4, float8_e8m0fnu), np.zeros(4, np.float32)
    with tilekit.backend("reference", target="sm_100"):
        widen[1](*args)
    with tilekit.backend("reference", target="sm_90"), pytest.raises(ct.TileError, match="sm_90"):
        widen[1](*args)


def test_multicast_and_missing_ops_are_refused_by_name(monkeypatch):
    def kernel(x):
        ct.multicast_store(x, (0,), ct.zeros((4,), ct.float32))

    compilation = ct.compilation
    array = compilation.ArrayConstraint(
        ct.float32,
        1,
        index_dtype=ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=False,
        stride_constant=(1,),
        base_addr_divisible_by=16,
    )
    convention = compilation.CallingConvention.cutile_python_v3()
    signature = compilation.KernelSignature(
        [compilation.MulticastArrayConstraint(array)], convention
    )
    compilation.export_kernel(
        ct.kernel(kernel),
        [signature],
        output := io.BytesIO(),
        output_format="tileir_bytecode",
        bytecode_version=VERSION,
    )
    with pytest.raises(TilekitError, match="Multicast"):
        Program(output.getvalue())
    monkeypatch.delitem(GROUPED, "atomic_cas_tko")
    with pytest.raises(TilekitError, match=r"(?s)cannot run `atomic_cas_tko`.*while ct.atomic_cas"):
        Program(VALID)


def test_every_op_that_the_front_end_emits_is_implemented():
    package = Path(ct.__file__).parent
    sources = (
        path.read_text() for path in (*package.glob("_ir/*.py"), package / "_ir2bytecode.py")
    )
    emitted = {name.lower() for text in sources for name in re.findall(r"bc\.encode_(\w+)Op", text)}
    flow = ("if", "for", "loop", "yield", "break", "continue", "return")
    handled = {name.replace("_", "") for name in (*PURE, *GROUPED, *REWRITTEN_AWAY, *flow)}
    assert len(emitted) > 90
    assert {name for name in emitted - handled if not name.startswith("multimem")} == set()


def test_every_public_name_of_cutile_is_tested():
    tests = Path(__file__).parent.parent
    text = "".join(
        path.read_text()
        for path in (*tests.glob("*.py"), *tests.glob("*/test_*.py"), Path(chaining.__file__))
    )
    text += "".join(case.source for case in RECORDED)
    used = set(re.findall(r"\.(\w+)", text)) | set(edges.DTYPES)
    # The test of every atomic builds these names.
    kinds = ("add", "max", "min", "and", "or", "xor")
    used |= {f"atomic_{store}{kind}" for store in ("", "store_") for kind in kinds}
    owners = (ct.Array, ct.Tile, ct.TiledView)
    names = {*ct.__all__, *(name for owner in owners for name in vars(owner) if name[0] != "_")}

    def needs_no_test(name):
        value = getattr(ct, name, None)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        only_types = ("DType", "Scalar", "Tile", "ConstantAnnotation", "foreign_pointer_dtype")
        return is_error or "multicast" in name.lower() or name in only_types

    assert {name for name in names - used if not needs_no_test(name)} == set()


def test_blackwells_dtypes_and_scaled_mma():
    """No Hopper runs these, so the expected values come from ml_dtypes."""

    @tile_kernel
    def convert(x, packed, rounded, scales):
        tile = ct.load(x, (0,), (16,))
        ct.store(packed, (0,), ct.pack_to_bytes(tile.astype(ct.float4_e2m1fn)))
        back = ct.unpack_from_bytes(ct.load(packed, (0,), (8,)), ct.float4_e2m1fn)
        ct.store(rounded, (0, 0), back.astype(ct.float32)[None, :])
        ct.store(rounded, (1, 0), abs(tile).astype(ct.float8_e5m3fnu).astype(ct.float32)[None, :])
        ct.store(
            scales, (0,), abs(tile).astype(ct.float8_e8m0fnu, rounding_mode=ct.RoundingMode.RP)
        )

    x = np.float32(
        [0.2, 0.25, 0.75, 1.25, 2.5, 3.5, 5, 7, 100, -0.3, -1.75, -6, 1, 2, 1.0625, 1.1875]
    )
    packed, rounded = np.zeros(8, np.uint8), np.zeros((2, 16), np.float32)
    convert[1](x, packed, rounded, scales := np.ones(16, float8_e8m0fnu))
    nibbles = x.astype(float4_e2m1fn)
    assert_array_equal(packed, nibbles.view(np.uint8)[::2] | nibbles.view(np.uint8)[1::2] << 4)
    assert_array_equal(rounded[0], nibbles.astype(np.float32))
    assert rounded[1, -3:].tolist() == [2, 1, 1.25]
    assert_array_equal(scales.astype(float), 2.0 ** np.ceil(np.log2(np.abs(x))))

    @tile_kernel
    def scaled(a, a_scale, out):
        left, scale = ct.load(a, (0, 0), (16, 64)), ct.load(a_scale, (0, 0), (16, 2))
        left, acc = left.astype(ct.float8_e4m3fn), ct.ones((16, 16), ct.float32)
        ct.store(out, (0, 0), ct.mma_scaled(left, scale, left.transpose(), scale.transpose(), acc))

    rng = np.random.default_rng(0)
    a, scale = rng.integers(-2, 3, (16, 64)).astype(np.float32), 2.0 ** rng.integers(-2, 3, (16, 2))
    scaled[1](a, scale.astype(float8_e8m0fnu), out := np.zeros((16, 16), np.float32))
    assert_array_equal(out, (a * scale.repeat(32, 1)) @ (a * scale.repeat(32, 1)).T + 1)
