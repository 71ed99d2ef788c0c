"""The algorithms by their command-line names. Importing this does not import torch."""

from typing import Any

import sb3_sail
from sb3_sail.experiments.errors import UsageError

CLASS_NAMES = {"sail": "SAIL", "replay-sail": "ReplaySAIL"}


def algorithm_class(name: str) -> Any:
    """Import an algorithm."""
    if name not in CLASS_NAMES:
        raise UsageError(f"unknown algorithm {name!r}; choose {' or '.join(CLASS_NAMES)}")
    return getattr(sb3_sail, CLASS_NAMES[name])
