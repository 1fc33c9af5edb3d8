"""Checks for kernel tests. The Hypothesis strategies are in `tilekit.testing.strategies`."""

from .agreement import assert_backends_agree, assert_order_independent
from .configs import assert_configs_agree
from .matching import assert_matches
from .speed import assert_no_spills

__all__ = [
    "assert_backends_agree",
    "assert_configs_agree",
    "assert_matches",
    "assert_no_spills",
    "assert_order_independent",
]
