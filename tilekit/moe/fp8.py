"""Fp8Weights, under the name by which release 0.2 pickled it."""

from .formats import Fp8Weights

__all__ = ["Fp8Weights"]
