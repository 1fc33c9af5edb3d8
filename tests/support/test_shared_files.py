"""Stored files as editors save them, and as several processes write them."""

import json
import multiprocessing
import time

import numpy as np
import pytest

import tilekit
from small_kernels import new_add, vectors
from tilekit.support import storage
from tilekit.tuning import choices


def write_choices(path, kernel, count=1, encoding="utf-8"):
    rest = {"space": "0" * 12, "gpu": "H100", "architecture": "sm_90", "config": "TILE=256"}
    entries = [{"choice": kernel, "key": f"n={n}", **rest} for n in range(count)]
    document = {"format": "tilekit choices", "version": 1, "entries": entries}
    path.write_text(json.dumps(document), encoding)
    return path


def in_forks(work, count=4):
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(count)
    processes = [fork.Process(target=work, args=(rank, together)) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_that_loads_is_not_taken_for_foreign(tmp_path, encoding):
    path = write_choices(tmp_path / "choices.json", "ops:earlier", 3, encoding)
    tilekit.load_choices(write_choices(tmp_path / "own.json", "ops:own"))
    assert tilekit.save_choices(path) == tilekit.load_choices(path) == 4
    assert not list(tmp_path.glob("*.bak"))


def test_waivers_are_read_after_a_byte_order_mark(tmp_path, monkeypatch):
    text = '[tool.tilekit.allow]\nadd_body = ["unwritten"]\n'
    (tmp_path / "pyproject.toml").write_text(text, "utf-8-sig")
    monkeypatch.chdir(tmp_path)
    with tilekit.sanitize(unwritten=["out"], keep_going=True) as findings:
        new_add()[1](*vectors(dtype=np.float32))
    assert findings == []


def test_processes_that_save_together_keep_each_others_choices(tmp_path):
    def work(rank, together):
        together.wait(20)
        for step in range(5):
            tilekit.load_choices(write_choices(tmp_path / f"{rank}.json", f"ops:{rank}.{step}"))
            tilekit.save_choices(shared)

    shared = write_choices(tmp_path / "shared.json", "ops:earlier", 2000)
    in_forks(work)
    assert tilekit.load_choices(shared) == 2020 and not list(tmp_path.glob("*lock"))


def test_gpus_that_tune_together_keep_each_others_cached_choices(tmp_path, monkeypatch):
    def work(rank, together):
        together.wait(20)
        choices.keep(tuning_key, "source", choices.Choice(f"GPU {rank}", "sm_90", "TILE=16"))

    write = storage.write_atomically
    monkeypatch.setattr(storage, "write_atomically", lambda *a: (time.sleep(0.05), write(*a)))
    tuning_key = choices.TuningKey("ops:scale", "n=1", "0" * 12)
    tilekit.jit_cache.enable(tmp_path)
    in_forks(work)
    assert len(choices.lookup(tuning_key, "source")) == 4


@pytest.mark.parametrize("name", ["choices", "manifest"])
@pytest.mark.parametrize(
    "body",
    [
        b'"version": 1, "entries": [' + b'{"key": "x"},' * 20_000 + b'"\xff"]',
        b'"version": "' + b"9" * 50_000 + b'", "entries": []',
        b'"version": 1, "entries": [{"choice": 1, "key": "' + b"x" * 50_000 + b'"}]',
    ],
    ids=["byte", "version", "entry"],
)
def test_an_error_quotes_little_of_a_damaged_file(tmp_path, name, body):
    (path := tmp_path / "f.json").write_bytes(
        b'{"format": "tilekit %s", %s}' % (name.encode(), body)
    )
    with pytest.raises(tilekit.TilekitError) as error:
        tilekit.load_choices(path) if name == "choices" else tilekit.warmup_manifest(path)
    assert "f.json" in str(error.value) or "Entry" in str(error.value)
    assert len(str(error.value)) < 1000
