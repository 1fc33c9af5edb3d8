"""The formats of weights, one file each. Importing a file registers its format."""

from .base import FORMATS, Format, Stack
from .dense import Dense, checked, format_of
from .fp8 import Fp8, Fp8Weights
from .int4 import Int4Weights
from .mxfp4 import Mxfp4Weights
from .nvfp4 import Nvfp4Weights
