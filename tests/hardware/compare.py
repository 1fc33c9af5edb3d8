"""The bounds of docs/numerics.md. What has no bound here must match bit for bit."""

import re

import ml_dtypes
import numpy as np

from tilekit.testing.values import is_float

ULPS = {
    r"ct\.tanh\(.*APPROX": 4096,
    r"ct\.exp\(.*APPROX": 128,
    r"ct\.(rsqrt|exp|exp2|log|log2|sin|cos|tan|sinh|cosh|tanh|atan2|pow)\(|APPROX|FULL": 4,
}


def mismatches(label, ours, theirs):
    bits = f"u{ours.itemsize}"
    differ = ours.view(bits) != theirs.view(bits)
    if not is_float(ours.dtype):
        return differ
    with np.errstate(all="ignore"):
        a, b = ours.astype(np.float64), theirs.astype(np.float64)
        differ &= ~(np.isnan(a) & np.isnan(b))
        for pattern, ulps in ULPS.items():
            if re.search(pattern, label):
                info = ml_dtypes.finfo(ours.dtype)
                ulp = np.maximum(np.abs(a) * float(info.eps), float(info.smallest_subnormal))
                return differ & ~(np.abs(a - b) <= ulps * ulp)
    return differ


def differences(case, ours, theirs):
    problems = []
    for number, row, label in case.outputs:
        a, b = (r[number] if row is None else r[number][row] for r in (ours, theirs))
        if (wrong := mismatches(label, a, b)).any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            operands = "" if row is None else [array[at].item() for array in case.arrays[:3]]
            problems.append(
                f"{label}: {wrong.sum()} differ, first at {at} {operands}: CPU {a[at]}, GPU {b[at]}"
            )
    return problems
