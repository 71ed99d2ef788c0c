"""Pickles, which are read only on the caller's word that they are trusted."""

import pickle
from pathlib import Path
from typing import Any

from sb3_sail.demonstrations.episode import DemonstrationError
from sb3_sail.demonstrations.readers.options import ReadOptions


def unpickle(path: Path, options: ReadOptions) -> Any:
    if not options.trusted:
        raise DemonstrationError(
            "it is a pickle, which can run any code when it is read. "
            "If you trust where it came from, read it with Demonstrations.load(path, trusted=True)."
        )
    options.reserve(path.stat().st_size)
    with path.open("rb") as file:
        try:
            return pickle.load(file)
        except ImportError as error:
            raise DemonstrationError(
                f"the pickle needs the module {error.name}. Install it, or save the arrays as npz where it is."
            ) from error
