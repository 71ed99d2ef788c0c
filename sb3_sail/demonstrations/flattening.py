"""Flattening recorded observations as ``gymnasium.wrappers.FlattenObservation`` flattens live ones."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_sail.demonstrations.conforming import conform
from sb3_sail.demonstrations.episode import DemonstrationError, part_of


def flatten_rows(space: spaces.Space, observations: Any, place: str, name: str = "observations") -> np.ndarray:
    """``gymnasium.spaces.flatten`` for all rows at once. The parts of a Tuple have the keys "0", "1" and so on."""
    found = list(observations) if isinstance(observations, dict) else []
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        columns = []
        for key, part in parts:
            if isinstance(below := part_of(observations, key), dict) and not below:
                raise DemonstrationError(
                    f"the {name} have the keys {found}, but not {key!r}. Give flatten the space of the recording."
                )
            columns.append(flatten_rows(part, below, place, f"{name}[{key!r}]"))
        if len({len(column) for column in columns}) > 1:
            raise DemonstrationError(f"the parts of the {name} of {place} differ in length. Give each the same rows.")
        return np.concatenate(columns, axis=1)
    if found:
        raise DemonstrationError(
            f"the {name} have the keys {found}, but {space} has none. Give flatten the space of the recording."
        )
    rows = conform(observations, space, name, place)
    if isinstance(space, spaces.Box):
        return rows.reshape(len(rows), spaces.flatdim(space))
    return np.array([spaces.flatten(space, row) for row in rows])
