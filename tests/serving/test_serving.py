"""Warm-up, freezing, manifests, bundles and the commands for them."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import cuda.tile as ct
import numpy as np
import pytest

import tilekit
from small_kernels import new_add, vectors
from tilekit import ArraySpec, RecompileError, TilekitError

both = pytest.mark.usefixtures("tilekit_backend")


def specs(length=32):
    return [ArraySpec(length, np.float32)] * 3


@both
def test_specs_warm_what_arrays_launch():
    add, (a, b, out), before = new_add(), vectors(), tilekit.counters()
    assert add[2].warmup(*specs()) == add[2].key(a, b, out)
    warm = tilekit.counters()
    with tilekit.frozen():
        add[2](a, b, out)
    assert (out == a + b).all()
    after = tilekit.counters()
    assert (after.compiles, after.hits) == (before.compiles + 1, before.hits + 1)
    assert after.compile_seconds == warm.compile_seconds > before.compile_seconds


@both
def test_frozen_names_the_change_from_the_nearest_key():
    add, (a, b, out) = new_add(), vectors(33)
    add[2].warmup(*vectors(dtype=np.int8), TILE=8)
    add[2].warmup(*specs())
    with tilekit.frozen(), ThreadPoolExecutor(1) as pool:
        with pytest.raises(RecompileError) as error:
            add[3](a, b[:32], out[:32])
        with pytest.raises(RecompileError, match="no warm specialization"):
            pool.submit(new_add()[1], a, b, out).result()
    assert str(error.value).splitlines()[1:3] == [
        "From the nearest warm key:",
        "`a`: length of axis 0 was a multiple of 16, is now not known to be divisible",
    ]
    assert not out.any()


@both
def test_frozen_uses_a_key_that_assumes_less():
    add, (a, b, out) = new_add(), vectors()
    add[2].warmup(*[ArraySpec(33, np.float32, strides=(3,), alignment=4)] * 3)
    with tilekit.frozen():
        add[2](a, b, out)
        for unsafe in ((a, b, a), (a, np.broadcast_to(b[:1], 32), out), (a, b, out, 32)):
            with pytest.raises(RecompileError):
                add[2](*unsafe)
    assert (out == a + b).all() and len(add.specializations) == 1
    add[2](a, b, out)
    assert len(add.specializations) == 2


def test_frozen_can_warn_each_time():
    with warnings.catch_warnings(record=True) as caught, tilekit.frozen(warn=True):
        warnings.simplefilter("default")
        for _ in range(2):
            new_add()[2](*vectors())
    assert [(w.filename, "would compile" in str(w.message)) for w in caught] == [
        (__file__, True)
    ] * 2


def test_the_strictest_thread_decides_and_the_innermost_block_within_it():
    lenient = tilekit.frozen(warn=True)
    with tilekit.frozen(), ThreadPoolExecutor(1) as pool:
        pool.submit(lenient.__enter__).result()
        try:
            with pytest.raises(RecompileError):
                new_add()[2](*vectors())
            with tilekit.frozen(warn=True), pytest.warns(RuntimeWarning):
                new_add()[2](*vectors())
        finally:
            pool.submit(lenient.__exit__, None, None, None).result()


def test_a_frozen_launch_searches_for_a_more_general_key_once(monkeypatch):
    add, (a, b, out) = new_add(), vectors()
    add[2].warmup(*vectors(33))
    with tilekit.frozen():
        add[2](a, b, out)
        monkeypatch.delattr(tilekit.CacheKey, "diff")
        monkeypatch.delattr(tilekit.core.specialization, "admits")
        add[2](b, a, out := np.zeros_like(a))
    assert (out == a + b).all()


@pytest.mark.parametrize("backend", ["reference", "cuda"])
def test_one_bad_warmup_does_not_stop_the_others(backend):
    add = new_add()
    with tilekit.backend(backend, target="sm_90"):
        report = tilekit.warmup_many([(add[1], specs(), {"TILE": tile}) for tile in (8, 3, 16)])
    assert [result.error is None for result in report.results] == [True, False, True]
    assert isinstance(report.failures[0].error, ct.TileError) and len(add.specializations) == 2
    assert all(result.seconds > 0 for result in report.results) and "2 warm, 1 failed" in str(
        report
    )
    with pytest.raises(TilekitError, match="add_body FAILED"):
        report.check()
    with pytest.raises(TilekitError, match=r"`calls\[0\]`"):
        tilekit.warmup_many([(add, specs())])
