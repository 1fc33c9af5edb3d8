"""Launches a layer's two GEMMs so that they overlap, in the order that `common/halves.py` gives."""

from ..common.configs import AFTER_HALVES, ONE_HALF, SORTED
from . import gemm
from .routed import RoutedPlan


def launch(plan: RoutedPlan, first: gemm.Product, second: gemm.Product) -> None:
    (ahead,) = gemm.prepare(plan, first, ONE_HALF)
    gemm.launch(plan, ahead, 0)
    (behind,) = gemm.prepare(plan, second, AFTER_HALVES, half=0)
    out = first.out
    if behind.arrays[0] != out:
        # The sanitizer knows only which arrays a running kernel reads, and not which rows.
        spec = plan.arrays[out]
        out = plan.workspace(f"second half of {out}", spec.dtype, *spec.shape)
    arrays = tuple(out if own == first.out else own for own in ahead.arrays)
    gemm.launch(plan, ahead._replace(arrays=arrays), 1)
    second.stack.format.prepare_rows(plan, plan.sorting, out, SORTED, 1)
    gemm.launch(plan, behind)
