"""tileiras from pip: a copy of tilekit's own, and why a shared one may not work."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from ..errors import CompilerError

RELEASE = "13.5"
PACKAGES = ("nvidia-cuda-tileiras", "nvidia-cuda-nvcc", "nvidia-nvvm")
"""tileiras runs the second's ptxas and loads the third, and needs both of its own release."""
PROGRAMS = Path("nvidia", "cu13", "bin")
CURE = f"Run `tilekit install-compiler`, which gives tilekit a tileiras {RELEASE} of its own."


def own_folder() -> Path:
    """In the environment, and where no other package's pins reach."""
    return Path(sys.prefix, "tilekit-compiler")


def install() -> None:
    pins = [f"{package}=={RELEASE}.*" for package in PACKAGES]
    command = ["pip", "install", "--upgrade", "--no-deps", "--target", str(own_folder()), *pins]
    if subprocess.run([sys.executable, "-m", *command]).returncode:
        raise CompilerError(
            "pip could not install the compiler. In an environment with no pip, run:"
            f" uv {shlex.join(command)}"
        )


def mismatch(tileiras: Path) -> str | None:
    """Says which packages beside a tileiras from pip are of another release, and who pins them."""
    from importlib import metadata

    if tileiras.parent.parts[-3:] != PROGRAMS.parts:
        return None
    beside = list(metadata.distributions(path=[str(tileiras.parents[3])]))
    versions = {str(own.name).replace("_", "-"): own.version for own in beside}
    release, *others = (versions.get(package, "missing") for package in PACKAGES)
    pairs = zip(PACKAGES[1:], others, strict=True)
    if not (odd := {name: v for name, v in pairs if v.split(".")[:2] != release.split(".")[:2]}):
        return None
    pin = re.compile(rf"({'|'.join(odd)}) *\(?[=<~](?!.*extra)")
    pinners = sorted({own.name for own in beside if any(map(pin.match, own.requires or ()))})
    return (
        f"{PACKAGES[0]} is {release}, and {' and '.join(f'{n} is {v}' for n, v in odd.items())}"
        + f" (pinned by {', '.join(pinners)})" * bool(pinners)
        + ". They must be of one release."
    )
