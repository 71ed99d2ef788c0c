"""Matching the keys of demonstrated observations to an observation space: renamed, picked, or joined to a vector."""

from collections.abc import Callable
from itertools import permutations
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_sail.demonstrations.collection import Demonstrations
from sb3_sail.demonstrations.episode import DemonstrationError, row_shapes, without_ones

_MOST_KEYS_PERMUTED = 6
# What LeRobot calls the keys of its own environments.
_LEROBOT_NAMES = {"agent_pos": "state", "pixels": "image"}


def match_keys(demonstrations: Demonstrations, space: spaces.Space) -> Callable[[Any], Any]:
    """A function that gives an episode's observations the structure of the space, as far as they can have it."""
    given = demonstrations[0].observations
    if isinstance(space, spaces.Dict):
        if not isinstance(given, dict):
            return lambda seen: dict.fromkeys(space, seen) if len(space) == 1 else seen
        names = {key: _stored_name(key, given) for key in space}
        return lambda seen: seen | {key: seen[name] for key, name in names.items() if name is not None}
    if not isinstance(given, dict) or space.shape is None:
        return lambda seen: seen

    shapes = row_shapes(given)
    vectors = [key for key, shape in shapes.items() if len(shape) < 3]
    if (
        isinstance(space, spaces.Box)
        and len(vectors) > 1
        and (sum(prod(shapes[key]) for key in vectors),) == space.shape
    ):
        order = vectors if all(episode.ordered for episode in demonstrations) else _only_order(given, vectors, space)
        return lambda seen: np.concatenate([seen[key].reshape(len(seen[key]), -1) for key in order], axis=1)
    fitting = [key for key, shape in shapes.items() if sorted(without_ones(shape)) == sorted(without_ones(space.shape))]
    return lambda seen: seen[fitting[0]] if len(fitting) == 1 else seen


def _stored_name(key: str, given: dict) -> str | None:
    names = (key, f"observation.{key}", f"observation.images.{key}", f"observation.{_LEROBOT_NAMES.get(key, key)}")
    return next((name for name in names if name in given), None)


def _only_order(given: dict, keys: list[str], space: spaces.Box) -> tuple[str, ...]:
    """Most files list keys alphabetically, which says nothing. The bounds of the space may leave just one order."""
    columns = {key: given[key].reshape(len(given[key]), -1) for key in keys}
    extremes = {key: np.array([rows.min(axis=0), rows.max(axis=0)], space.dtype) for key, rows in columns.items()}
    orders = [
        order
        for order in (permutations(keys) if len(keys) <= _MOST_KEYS_PERMUTED else ())
        if all(map(space.contains, np.concatenate([extremes[key] for key in order], axis=1)))
    ]
    if len(orders) != 1:
        raise DemonstrationError(
            f"the observations have the keys {keys}, and nothing says in which order the environment joins them. "
            "Give it with Demonstrations.load(source, observation_keys=[...]), or for FlattenObservation give flatten."
        )
    return orders[0]
