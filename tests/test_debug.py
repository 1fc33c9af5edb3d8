import base64
import html.parser
import re
import sys

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from tilekit import TilekitError, debug, tile_kernel


def centre(tile):
    mean = ct.sum(tile) / 4
    return tile - mean


@tile_kernel
def normalise(x, out):
    row = ct.bid(0)
    tile = ct.load(x, (row,), (4,))
    for _ in range(row):
        tile = tile * 2
    centred = centre(tile)
    ct.store(out, (row,), centred / ct.max(centred))


X = np.arange(12, dtype=np.float16)


def test_a_trace_holds_each_lines_values_for_the_chosen_blocks():
    with debug.trace(0, (2, 0)) as trace:
        normalise[3](X, np.zeros_like(X))
    assert [value.item() for value in trace.values("ct.bid")] == [0, 2]
    assert [value.tolist() for value in trace.values("tile * 2")] == [
        [16, 18, 20, 22],
        [32, 36, 40, 44],
    ]
    assert trace.values("mean = ", block=2) == [38]
    assert trace.values("centred = ", block=0)[0].tolist() == [-1.5, -0.5, 0.5, 1.5]
    assert trace.values(trace.steps[-1].line)[-1][-1] == 1
    assert "line" in str(trace)


def test_break_at_stops_on_the_kernels_line_with_its_values(monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(sys._getframe(1)))
    with debug.break_at("centred = ", 1):
        normalise[3](X, np.zeros_like(X))
    (frame,) = stops
    assert (frame.f_code.co_filename, frame.f_code.co_name) == (__file__, "normalise")
    assert frame.f_globals["tile"].tolist() == [8, 10, 12, 14]
    assert frame.f_globals["centred"].tolist() == [-3, -1, 1, 3]


def test_the_real_pdb(python):
    script = """
        import cuda.tile as ct, numpy as np, tilekit
        @tilekit.tile_kernel
        def double(x):
            tile = ct.load(x, (0,), (2,)) * 2
            ct.store(x, (0,), tile)
        with tilekit.debug.break_at(5):
            double[1](np.array([3, 4]))
    """
    output = python(script=script, stdin="p tile.tolist()\nc\n").stdout
    assert "[6, 8]" in output and "-> tile = ct.load" in output


def test_stop_on_nonfinite_names_the_first_op_that_makes_one():
    x = X.copy()
    with debug.stop_on_nonfinite():
        normalise[3](x, np.zeros_like(x))
        x[:4] = np.nan  # handed in, not made
        normalise[3](x, np.zeros_like(x))
        x[4:8] = 1
        with pytest.raises(TilekitError, match=r"(?s)`divf` made NaN.*block \(1, 0, 0\).*ct.max"):
            normalise[3](x, np.zeros_like(x))
        x[8] = 40000
        with pytest.raises(TilekitError, match=r"(?s)made an infinity.*tile \* 2"):
            normalise[3](x, np.zeros_like(x))


def test_print_and_assert(capsys):
    @tile_kernel
    def talk(x):
        tile = ct.load(x, (ct.bid(0), 0), (1, 2))
        ct.print(f"{ct.bid(0)}% {tile:.1f}", tile > 1)
        ct.printf("%05d %u %x\n", -3, ct.uint32(2**32 - 1), 255)
        ct.assert_(tile < 3, "too large")

    with pytest.raises(TilekitError, match=r"(?s)too large.*block \(1, 0, 0\).*ct.assert_"):
        talk[2](np.arange(4.0).reshape(2, 2))
    assert capsys.readouterr().out.splitlines() == [
        "0% [[0.0, 1.0]] [[0, 0]]",
        "1% [[2.0, 3.0]] [[1, 1]]",
        *["-0003 4294967295 ff"] * 2,
    ]


def test_bad_block_ids():
    with pytest.raises(TilekitError, match="`blocks`"), tilekit.debug.trace(-1):
        pass


REPORTED = """
    import cuda.tile as ct, numpy as np
    @ct.kernel
    def smear(x, out):
        index = ct.bid(0) * 6 + ct.arange(8, dtype=ct.int32)  # <script>alert("x")</script> &amp;
        ct.scatter(out, index, ct.gather(x, index))
    ct.launch(None, (2,), smear, (np.ones(16, np.float32), np.zeros(16, np.float32)))
"""


@pytest.mark.parametrize("flags", [[], ["--sanitize"]])
def test_the_report(python, tmp_path, flags):
    command = "-m", "tilekit", "run", *flags, "--report", "out.html", "script.py"
    result = python(*command, script=REPORTED, check=False)
    assert result.returncode == 1 and "race: " in result.stderr
    page, tags, text = (tmp_path / "out.html").read_text(), [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), text.append
    parser.feed(page)
    assert "script" not in tags and '<script>alert("x")</script> &amp;' in "".join(text)
    assert re.search(r'class="found"><td>6<td>64 B<td>64 B<td> +ct.scatter', page)
    assert "<b>out</b> [16], written<br><span>2 elements by no block, 2 by several" in page
    images = re.findall(r'src="([^"]*)"', page)
    assert len(images) == 2 and "http" not in page.replace("http-equiv", "")
    assert all(base64.b64decode(image.split(",")[1]).startswith(b"\x89PNG") for image in images)
