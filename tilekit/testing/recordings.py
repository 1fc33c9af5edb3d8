"""What a GPU wrote in one launch, as an .npz file that a machine with no GPU can replay."""

import hashlib
import io
import json
from pathlib import Path

import numpy as np

from ..core.arguments import Arguments, Scalar
from ..errors import TilekitError
from ..support import storage

FORMAT = storage.Format("tilekit recording", 1, (".npz",), rb"PK.*header\.npy")


def identity(grid: tuple[int, ...], arguments: Arguments) -> str:
    """A digest of the launch's inputs."""
    scalars = [value.value for value in arguments.values if isinstance(value, Scalar)]
    constants = {name: str(value) for name, value in arguments.key.constants.items()}
    arrays = [(view.name, view.dtype, view.shape) for view in arguments.views]
    digest = hashlib.sha256(json.dumps([grid, scalars, constants, arrays]).encode())
    for view in arguments.views:
        digest.update(view.on_host().tobytes())
    return digest.hexdigest()


def _bytes(array: np.ndarray) -> np.ndarray:
    return np.frombuffer(array.tobytes(), np.uint8)


def save(
    path: Path, identity: str, before: dict[str, np.ndarray], after: dict[str, np.ndarray]
) -> None:
    changed = [name for name in after if after[name].tobytes() != before[name].tobytes()]
    header = {
        "format": FORMAT.name,
        "version": FORMAT.version,
        "inputs": identity,
        "arrays": changed,
    }
    data = io.BytesIO()
    np.savez_compressed(data, *(_bytes(after[name]) for name in changed), header=json.dumps(header))
    storage.save(path, data.getvalue(), FORMAT)


def load(path: Path, identity: str, before: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    with storage.reading(path, FORMAT), np.load(path) as stored:
        header = storage.versioned(json.loads(stored["header"].item()), path, FORMAT)
        if header["inputs"] != identity:
            raise TilekitError(
                f"Recording {path} was made from other arguments. Run the test on a GPU to record"
                " it again, and fill outputs beforehand, as np.zeros does and np.empty does not."
            )
        return before | {
            name: stored[f"arr_{number}"].view(before[name].dtype).reshape(before[name].shape)
            for number, name in enumerate(header["arrays"])
        }
