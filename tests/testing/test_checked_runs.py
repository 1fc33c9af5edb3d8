"""`tilekit run` and the pytest plugin, round whole programs."""

import json
import sys
from pathlib import Path

import pytest

from emulated import without_real_cupy
from tilekit.cli import main
from tilekit.serving import manifest

KERNELS = """\
import cuda.tile as ct, cupy as cp
@ct.kernel
def racy(x):
    ct.store(x, (0,), ct.bid(0))
@ct.kernel
def total(x, out):
    ct.store(out, (0,), ct.sum(ct.load(x, (0,), (8,))))
@ct.kernel
def excused(x):
    ct.store(x, (0,), ct.bid(0))  # tilekit: allow[race]
def race(kernel=racy):
    ct.launch(0, (2,), kernel, (cp.zeros(1, "i4"),))
def add_up():
    ct.launch(0, (1,), total, (cp.ones(5), out := cp.zeros(1)))
    return out.item()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a program after KERNELS, in this process. Gives the exit status and stderr."""
    monkeypatch.chdir(tmp_path)
    without_real_cupy(monkeypatch)

    def run(program, *options):
        Path("job.py").write_text(KERNELS + program)
        status = main(["run", *options, *["job.py"] * ("-m" not in options)])
        return status, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("race(); race()", 1),
        ("race(); raise SystemExit(0)", 1),
        ("race(); raise SystemExit(7)", 7),
        ("race(); 1 / 0", 1),
        ("race(); raise KeyboardInterrupt", 130),
        ("import atexit; atexit.register(race)", 1),
        ("import threading; t = threading.Thread(target=race); t.start(); t.join()", 1),
    ],
)
def test_a_finding_fails_the_run_however_it_ends(run, program, status):
    actual, stderr = run(program, "--keep-going")
    assert (actual, stderr.count("race: ")) == (status, 1)
    assert stderr.endswith("of 1 kernel(s): 1 finding(s) (1 race), 0 waived\n")


@pytest.mark.parametrize(
    ("program", "status"),
    [
        ("import os; race(); os._exit(0)", 1),
        ("import os; race(); os.kill(os.getpid(), 15)", -15),
        (
            "import concurrent.futures as f, time\n"
            "f.ThreadPoolExecutor().submit(lambda: (time.sleep(.1), race()))",
            1,
        ),
    ],
)
def test_nor_does_a_sudden_exit_or_a_late_thread_lose_it(python, tmp_path, program, status):
    command = "-m", "tilekit", "run", "--report", "r.html", "script.py"
    result = python(*command, script=KERNELS + program, check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == status and "1 finding(s)" in result.stderr
    assert "races with" in (tmp_path / "r.html").read_text()


def test_a_finding_that_the_program_swallows_still_fails_it(run):
    status, stderr = run("try: race()\nexcept Exception: pass", "--sanitize")
    assert status == 1 and "race: " in stderr


def test_a_program_can_pause_the_sanitizer(run):
    assert run("import os; os.environ['TILEKIT_SANITIZE'] = '0'; race()", "--sanitize")[0] == 0


def test_waivers_are_counted_and_written_as_sarif(run):
    Path("pyproject.toml").write_text('[tool.tilekit.allow]\ntotal = ["undefined-value"]')
    status, stderr = run("race(excused); race(excused); add_up()", "--sanitize")
    assert status == 0 and "0 finding(s), 2 waived (1 by comment, 1 in pyproject.toml)" in stderr
    for _ in range(2):
        assert run("race(); race(excused); add_up()", "--sarif", "f.sarif")[0] == 1
    document = json.loads(Path("f.sarif").read_text())
    results = document["runs"][0]["results"]
    assert document["version"] == "2.1.0" and not list(Path().glob("*.bak"))
    assert [result["ruleId"] for result in results] == ["race"]
    assert [(r["ruleId"], r["waived"]) for r in document["runs"][0]["properties"]["waived"]] == [
        ("race", "by comment"),
        ("undefined-value", "in pyproject.toml"),
    ]
    for rule in document["runs"][0]["tool"]["driver"]["rules"]:
        assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
    place = results[0]["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("job.py", 4)


def test_a_failure_after_undetermined_padding_gets_a_hint(run):
    status, stderr = run("assert add_up() == 5")
    assert status == 1 and "kernel total loaded undetermined padding at job.py:7" in stderr
    assert stderr.endswith("try --padding zero.\n")
    assert run("assert add_up() == 5", "--padding", "zero") == (0, "")
    assert run("assert 1e15 < add_up() < 1e16") == (0, "")
    assert run("assert add_up() != add_up()", "--padding", "nan") == (0, "")
    assert "padding" not in run("race(); assert False")[1]


def test_a_module_is_run_as_python_runs_it(run):
    program = "import sys; assert __name__ == '__main__' and sys.argv[1:] == ['-x']; race()"
    assert "1 race" in run(program, "--keep-going", "-m", "job", "-x")[1]


def test_other_orders_and_a_program_that_launches_nothing(run):
    program = """
@ct.kernel
def first_wins(counter, x):
    ct.scatter(x, ct.atomic_add(counter, 0, 1), 1.0, check_bounds=False, mask=ct.bid(0) == 0)
ct.launch(0, (2,), first_wins, (cp.zeros(1, "i4"), cp.ones(1)))
"""
    assert run(program, "--sanitize")[0] == 0
    status, stderr = run(program, "--orders", "2")
    assert status == 1 and stderr.count("under tilekit.schedule(0)") == 1
    assert "no kernel was launched" in run("", "--sanitize")[1]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["-m", "nowhere.job"], "nowhere.job, which is no module"),
        (["--orders", "-1"], "--orders is -1"),
        (["--sarif", "job.py"], "job.py exists and is no SARIF"),
        (["--compare-mib", "3"], "budget for --compare"),
        (["--compare", "--target", "sm_90"], "Leave out --target"),
    ],
)
def test_bad_options_are_refused_before_the_program_starts(run, options, complaint):
    status, stderr = run("raise SystemExit(9)", *options)
    assert status == 2 and complaint in stderr


BRANCHES = """
def helper(tile, n):
    if n > 5:
        return tile * 2
    return tile
@ct.kernel
def branches(x, n, DOUBLE: ct.Constant[bool]):
    "A docstring is no line."
    size = 8
    tile = ct.load(x, (0,),
                   (size,))
    if n < 0 or n > 99:
        return
    if DOUBLE:
        scale = 2
    elif n == 3 and ct.bid(0) == 0:
        scale = 3
    else:
        scale = 1
    for _ in range(n - 3):
        tile = tile + x.shape[0]
    while n > 50:
        n -= 1
    for _ in ct.static_iter(range(2)):
        tile = tile * scale
    ct.store(x, (0,), helper(tile, n))
try: ct.kernel(helper, occupancy=-1)
except Exception as error: half_made = error
def launch(n, double):
    ct.launch(0, (1,), branches, (cp.ones(8), n, double))
"""


@pytest.mark.parametrize(
    ("launches", "missed"),
    [
        ("launch(3, False)", "19, 28, 30, 34, 36, 38"),
        ("launch(60, True)", "20, 28, 31-34"),
        ("launch(-1, True)", "18-20, 29-41"),
        ("launch(-1, True); launch(60, True); launch(3, False); launch(4, False)", ""),
    ],
)
def test_the_lines_that_never_ran(run, launches, missed):
    status, stderr = run(BRANCHES + launches, "--coverage")
    (line,) = (line for line in stderr.splitlines() if line.startswith("  branches (job.py:21)"))
    assert (status, line.partition("never ran: ")[2]) == (0, missed)
    assert "  racy (job.py:2): never launched" in stderr


def test_the_plugin_under_xdist_and_coverage_py(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # for speed
    pytester.makepyfile(
        kernels=KERNELS + BRANCHES,
        test_it="""
        import pytest, kernels
        @pytest.mark.parametrize("n", range(4))
        def test_races(n):
            kernels.race()
            kernels.race(kernels.excused)
            kernels.launch([3, 60][n % 2], False)
        def test_padding():
            assert kernels.add_up() == 5
        """,
    )
    options = "-p", "pytest_tilekit", "--tilekit-cpu", "--tilekit-keep-going", "--tilekit-coverage"
    outputs = "--tilekit-manifest=m.json", "--tilekit-sarif=f.sarif"
    spread = pytester.runpytest_subprocess(*options, *outputs, "-pxdist", "-n2", "-k", "races")
    spread.assert_outcomes(passed=4)
    assert spread.ret == 1 and spread.stdout.str().count("race: ") == 1
    spread.stdout.fnmatch_lines(
        [
            "First seen in test_it.py::test_races*",
            "  branches (kernels.py:21): 4 launch(es), 17 of 19 lines ran; never ran: 28, 30",
            "  total (kernels.py:5): never launched",
            "tilekit: 12 launch(es) of 3 kernel(s): 1 finding(s) (1 race), 1 waived (1 by comment)",
        ]
    )
    assert len(manifest.read(pytester.path / "m.json")) == 3
    assert len(json.loads((pytester.path / "f.sarif").read_text())["runs"][0]["results"]) == 1

    coverage = sys.executable, "-m", "coverage"
    alone = pytester.run(*coverage, "run", "--branch", "-m", "pytest", *options[:3])
    alone.stdout.fnmatch_lines(["*::test_padding: kernel total loaded*--tilekit-padding zero."])
    report = pytester.run(*coverage, "report", "--show-missing", "--include=kernels.py")
    report.stdout.fnmatch_lines(["kernels.py * 28, 30"])
