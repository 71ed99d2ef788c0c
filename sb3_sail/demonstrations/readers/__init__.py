"""One reader per format, and the choice between them. A reader only turns its format into episodes."""

import os
from pathlib import Path
from typing import Any

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.named_arrays import read_dict
from sb3_sail.demonstrations.readers.npz import read_npz
from sb3_sail.demonstrations.readers.options import ReadOptions

_BUNDLED = Path(__file__).parent.parent / "bundled"


def list_sources(source: Any) -> list[Any]:
    return [source] if isinstance(source, str | os.PathLike | dict | Episode) else list(source)


def read(source: Any, options: ReadOptions) -> list[Episode]:
    if isinstance(source, Episode):
        return [source]
    if isinstance(source, dict):
        return read_dict(source)
    path = _BUNDLED / f"{source[8:]}.npz" if str(source).startswith("bundled:") else Path(source)
    if not path.is_file():
        raise DemonstrationError("there is no such file. Check the path.")
    return read_npz(path, options)
