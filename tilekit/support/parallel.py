"""Runs compiles on every core."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from typing import TypeVar

from .progress import Progress

T = TypeVar("T")


def run(
    jobs: Sequence[Callable[[], T]], title: str, unit: str, workers: int | None = None
) -> list[T]:
    """Each job sees the caller's modes. A terminal shows the progress."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(workers or cores)
    try:
        with Progress(title, len(jobs), unit) as progress:
            futures = [pool.submit(copy_context().run, job) for job in jobs]
            for _ in as_completed(futures):
                progress.advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]
