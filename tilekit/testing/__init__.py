"""Checks for kernel tests. The Hypothesis strategies are in `tilekit.testing.strategies`."""

from .agreement import assert_backends_agree, assert_order_independent

__all__ = ["assert_backends_agree", "assert_order_independent"]
