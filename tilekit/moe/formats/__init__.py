"""The formats of weights, one file each. Importing a file registers its format."""

from .base import FORMATS, Format, Stack
from .dense import Dense, checked, format_of
from .fp8 import Fp8, Fp8Weights
