"""Going on past findings, waiving them, other orders, and the choice of padding."""

import threading

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from gallery import GALLERY, ints, lanes, ones
from tilekit import SanitizerError, TilekitError, debug, tile_kernel


def findings_of(launch, **options):
    with tilekit.sanitize(keep_going=True, **options) as findings:
        launch()
    return findings


@pytest.fixture
def waive(tmp_path, monkeypatch):
    """Writes a pyproject.toml above the current folder."""
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    return lambda text: (tmp_path / "pyproject.toml").write_text(f"[tool.tilekit.allow]\n{text}")


@tile_kernel
def three_bugs(x, out):
    ct.store(out, (0,), ct.bid(0) + 0.0)
    ct.store(out, (1 + ct.bid(0),), ct.sum(ct.load(x, (0,), (8,))))
    ct.scatter(x, 5 + ct.bid(0), 9.0, check_bounds=False)


def test_keep_going_collects_each_bug_once_and_writes_nothing_outside():
    memory = ones(9)
    findings = findings_of(lambda: [three_bugs[n](memory[:5], ones(5)) for n in (2, 3, 4)])
    assert [finding.kind for finding in findings] == ["race", "undefined-value", "out-of-bounds"]
    assert (memory == 1).all()


@pytest.mark.parametrize("name", GALLERY)
def test_each_planted_bug_is_collected_and_can_be_waived(name, waive):
    exhibit = GALLERY[name]
    found = findings_of(lambda: exhibit.launch(True), unwritten=exhibit.kind == "unwritten")
    assert {finding.kind for finding in found} == {exhibit.kind}
    waive(f'"{name[:-1]}?" = ["{exhibit.kind}"]')
    exhibit.check(bug=True)


def test_keep_going_hears_other_threads_but_for_those_with_their_own_block():
    own = []

    def launch(name):
        GALLERY[name].launch(True)

    def apart():
        own.extend(findings_of(lambda: launch("index_in_int8")))

    with tilekit.sanitize(keep_going=True) as findings:
        for target in (lambda: launch("division_by_zero"), apart):
            (thread := threading.Thread(target=target)).start()
            thread.join()
    launch("index_in_int8")
    assert [[f.kernel for f in fs] for fs in (findings, own)] == [
        ["division_by_zero"],
        ["index_in_int8"],
    ]


def test_a_comment_waives_one_kind_on_one_statement():
    @tile_kernel
    def partly_waived(x, out):
        ct.store(
            out,
            (0,),
            ct.sum(ct.load(x, (0,), (8,))),
        )  # tilekit: allow[race]
        ct.store(out, (1,), ct.static_eval(len("# tilekit: allow[race]") + 0.0))
        ct.store(out, (2,), ct.max(ct.load(x, (0,), (8,))))  # tilekit: allow[race, undefined-value]

    findings = findings_of(lambda: partly_waived[2](ones(5), ones(3)))
    first = findings[0].location[0].line
    assert [(f.kind, f.location[0].line - first) for f in findings] == [
        ("undefined-value", 0),
        ("race", 5),
    ]


@pytest.mark.parametrize("seed", [None, 0])
def test_either_access_of_a_race_can_waive_it(seed):
    @tile_kernel
    def peek(x, out):
        if ct.bid(0) == 0:
            ct.store(x, (0,), 2.0)
        else:
            ct.store(out, (0,), ct.load(x, (0,), ()))  # tilekit: allow[race]

    with tilekit.schedule(seed):
        assert findings_of(lambda: peek[2](ones(1), ones(1))) == []


def test_a_waived_value_hides_no_other():
    @tile_kernel
    def both(x, y, out):
        careless = ct.load(x, (0,), (8,))
        known = ct.load(y, (0,), (8,))  # tilekit: allow[undefined-value]
        ct.store(out, (0,), ct.sum(careless + known))

    assert findings_of(lambda: both[1](ones(8), ones(5), ones(1))) == []
    (finding,) = findings_of(lambda: both[1](ones(5), ones(5), ones(1)))
    assert finding.other_location[0].text.startswith("careless")


def test_a_waiver_in_pyproject_is_for_its_kernel_and_kind(waive):
    waive('three_bugs = ["race"]\nanother = ["out-of-bounds"]')
    findings = findings_of(lambda: three_bugs[2](ones(5), ones(5)))
    assert [finding.kind for finding in findings] == ["undefined-value", "out-of-bounds"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('k = ["races"]', "'races'.*Choose from .*race,"),
        ('k = "race"', "`k`.*no list"),
        ("k = [", "Cannot read waivers"),
        ("[tool.tilekit.alow]", "only `allow`"),
    ],
)
def test_a_bad_waiver_is_explained(waive, text, complaint):
    waive(text)
    with pytest.raises(TilekitError, match=complaint) as error, tilekit.sanitize():
        pass
    assert "pyproject.toml" in str(error.value)


def test_a_comment_that_waives_nothing_warns(python):
    script = """
        import cuda.tile as ct, numpy as np, tilekit
        @tilekit.tile_kernel
        def racy(x):
            # tilekit: allow[race]
            ct.store(x, (0,), 1.0)  # tilekit: allow[races]
        racy[2](np.ones(1))
    """
    stderr = python(script=script, check=False, TILEKIT_SANITIZE=1).stderr
    for part in (
        ":5: RuntimeWarning: This waiver has no effect",
        "allow[races] names no",
        "race: ",
    ):
        assert part in stderr


@tile_kernel
def trusts_the_order(counter, x):
    ticket = ct.atomic_add(counter, 0, 1)
    ct.print(ticket)
    ct.scatter(x, ticket - ct.bid(0), 1.0, check_bounds=False, mask=ct.bid(0) == 0)


def test_other_orders_run_on_copies(capsys):
    assert findings_of(lambda: trusts_the_order[3](ints(0), ones(1))) == []
    counter = ints(0)
    (finding,) = findings_of(lambda: trusts_the_order[3](counter, ones(1)), orders=3)
    assert (finding.kind, finding.seed, counter[0]) == ("out-of-bounds", 0, 3)
    assert "under tilekit.schedule(0)" in str(finding)
    assert capsys.readouterr().out.split() == ["0", "1", "2"] * 2
    with pytest.raises(SanitizerError), tilekit.schedule(finding.seed), tilekit.sanitize():
        trusts_the_order[3](ints(0), ones(1))
    with pytest.raises(TilekitError, match="`orders`"), tilekit.sanitize(orders=True):
        pass


@pytest.mark.parametrize(
    ("padding", "dtype", "expected"),
    [
        ("zero", np.float32, 0),
        ("huge", np.float32, np.float32(1e15)),
        ("nan", np.float32, np.nan),
        ("zero", np.int32, 0),
        ("huge", np.uint8, 0x9E),
    ],
)
def test_the_user_chooses_undetermined_padding(padding, dtype, expected):
    @tile_kernel
    def widen(x, out):
        ct.store(out, (0,), ct.load(x, (0,), (8,)))

    with debug.padding(padding):
        (finding,) = findings_of(lambda: widen[1](np.ones(5, dtype), np.ones(8, dtype)))
        widen[1](np.ones(5, dtype), out := np.ones(8, dtype))
    np.testing.assert_array_equal(out, [1] * 5 + [expected] * 3)
    assert finding.kind == "undefined-value"
    with pytest.raises(TilekitError, match="'zeros'.*'zero'"):
        debug.padding("zeros")


def test_stop_on_nonfinite_can_pass_over_what_is_never_stored():
    @tile_kernel
    def logs(x, out, n):
        logarithm = ct.log(ct.load(x, (0,), (8,), padding_mode=ct.PaddingMode.ZERO))
        for _ in range(n):
            logarithm = logarithm * 2
        ct.store(out, (0, 0), ct.where(lanes(8) < x.shape[0], logarithm, 0.0)[None, :])
        ct.store(out, (1, 0), ct.exp(logarithm)[None, :])
        ct.store(x, (0,), logarithm)

    with pytest.raises(TilekitError, match="made an infinity"), debug.stop_on_nonfinite():
        logs[1](ones(5), ones(2, 8), 2)
    with debug.stop_on_nonfinite(stored_only=True), tilekit.sanitize():
        logs[1](ones(5), ones(2, 8), 2)
        with pytest.raises(TilekitError, match=r"(?s)`log` made NaN.*ct.log.*store:.*ct.where"):
            logs[1](-ones(5), ones(2, 8), 2)
