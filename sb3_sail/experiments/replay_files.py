"""The filled part of a replay buffer, stored as plain arrays, since SB3 stores the whole as a pickle."""

from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_sail.experiments.errors import reading


def save_buffer(buffer: ReplayBuffer, path: Path) -> None:
    filled: dict[str, Any] = {name: array[: buffer.size()] for name, array in _arrays(buffer).items()}
    np.savez(path, pos=buffer.pos, full=buffer.full, **filled)


def fill_buffer(buffer: ReplayBuffer, path: Path) -> None:
    """Put what ``save_buffer`` wrote into an empty buffer of the same shape."""
    with reading(path, "this run's replay buffer"), np.load(path) as stored:
        buffer.pos, buffer.full = int(stored["pos"]), bool(stored["full"])
        for name, array in _arrays(buffer).items():
            array[: buffer.size()] = stored[name]


def _arrays(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Whatever has a row for each step, so that a subclass's own arrays are kept too."""
    arrays: dict[str, np.ndarray] = {}
    for name, value in vars(buffer).items():
        parts = {f"{name}:{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
        arrays |= {key: part for key, part in parts.items() if isinstance(part, np.ndarray)}
    return {name: array for name, array in arrays.items() if array.shape[:1] == (buffer.buffer_size,)}
