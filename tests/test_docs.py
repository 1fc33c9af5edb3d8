"""Runs each page's Python blocks as one test module.

A block fenced as `python gpu` needs a GPU. One fenced as `python fails` holds a test that must
fail with the output that the next `text` block shows.
"""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+) ?(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# In a first draw Hypothesis reads a checkout's modules, and older versions count that time.
CONFTEST = """
from hypothesis import HealthCheck, settings

settings.register_profile("docs", suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("docs")
"""


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_the_code_runs(page, gpu, python, tmp_path):
    def run(code):
        command = "-m", "pytest", "-p", "pytest_tilekit", "--hypothesis-seed=0", "script.py"
        hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        return python(*command, script=code, check=False, XDG_CACHE_HOME=tmp_path, **hidden)

    (tmp_path / "conftest.py").write_text(CONFTEST)
    code, blocks = "", FENCE.findall(page.read_text())
    for position, (language, tag, text) in enumerate(blocks):
        if language == "python" and (gpu or tag != "gpu"):
            code += text + "\n"
        if tag == "fails":
            output = " ".join(re.sub(r"(?m)^E ", "", run(code).stdout).split())
            for line in blocks[position + 1][2].splitlines():
                assert " ".join(line.split()) in output or "File" in line
    result = run(code)
    assert result.returncode in (0, pytest.ExitCode.NO_TESTS_COLLECTED), result.stdout


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([\w./-]{4,})[)#]", FENCE.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_api_reference_is_current():
    maker = runpy.run_path(ROOT / "docs" / "make_api.py")
    assert maker["PAGE"].read_text() == maker["page"](), "Run python docs/make_api.py."
