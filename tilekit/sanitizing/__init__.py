"""What becomes of the sanitizer's findings: waivers, the list of distinct ones, and SARIF."""

from .log import Log
from .waivers import Waivers

__all__ = ["Log", "Waivers"]
