"""The commands that warm, list, clear and examine."""

import json
import re

import tilekit


def test_the_warm_and_cache_commands(project, python):
    def tilekit_command(*arguments, **options):
        return python("-m", "tilekit", *arguments, XDG_CACHE_HOME=project / "xdg", **options)

    assert (
        "2 warm, 0 failed" in tilekit_command("warm", "manifest-v1.json", "--target=sm_90").stdout
    )
    assert tilekit_command("cache", "list").stdout.count("sm_90   scale") == 2
    (project / "xdg/tilekit/notes.txt").touch()
    assert "Removed 2" in tilekit_command("cache", "clear").stdout
    assert [path.name for path in (project / "xdg/tilekit").iterdir()] == ["notes.txt"]
    failed = tilekit_command("warm", "missing.json", "--target=sm_90", check=False)
    assert failed.returncode == 2 and failed.stderr.startswith("tilekit: Cannot read")


def test_doctor(python, tmp_path):
    facts = json.loads(python("-m", "tilekit", "doctor", "--json", XDG_CACHE_HOME=tmp_path).stdout)
    assert facts["reference_launch"]["ok"] and "sm_90" in facts["tileiras"]["architectures"]
    assert facts["gpu_launch"]["ok"] == facts["gpu"]["usable"] == bool(tilekit.gpu_status())
    assert not list(tmp_path.iterdir())
    assert (
        "no executable file" in python("-m", "tilekit", "doctor", CUTILE_TILEIRAS_PATH="/x").stdout
    )


UNMODIFIED = """
    import cuda.tile as ct, torch
    @ct.kernel
    def product(a, b, out, BN: ct.Constant[int]):
        acc = ct.zeros((128, BN), ct.float32)
        for k in range(ct.cdiv(a.shape[1], 64)):
            acc = ct.mma(ct.load(a, (0, k), (128, 64)), ct.load(b, (k, 0), (64, BN)), acc)
        ct.store(out, (0, 0), acc.astype(out.dtype))
    for width in (64, 256, 256):
        shapes = (128, 64), (64, width), (128, width)
        a, b, out = (torch.ones(shape, device="cuda").half() for shape in shapes)
        ct.launch(torch.cuda.current_stream(), (1,), product, (a, b, out, width))
"""


def test_advice_on_an_unmodified_program(python, tmp_path):
    command = "-m", "tilekit", "run", "--advise", "--report", "out.html", "script.py"
    errors = python(*command, script=UNMODIFIED).stderr
    assert "1 piece(s) of advice for sm_90, on 2 specialization(s)" in errors
    assert re.search(
        r"product\(BN=64\).*\nNo advice.\n\nproduct\(BN=256\).*\nspill: .*\n.*:7: acc =", errors
    )
    page = (tmp_path / "out.html").read_text()
    assert re.search(r'ct.mma\([^<]*<tr class="advice">(<td>){4}<b>spill</b>', page)
