"""Checks that name the argument at fault."""

import inspect
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_sail.common.observations import leaves

OBSERVATION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def require_range(name: str, value: Any, low: float, high: float = math.inf, *, exclusive: bool = False) -> None:
    """Require a finite number from ``low`` to ``high``, and above ``low`` if ``exclusive``."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (math.isfinite(number) and low <= number <= high) or (exclusive and number == low):
        interval = f"{'(' if exclusive else '['}{low:g}, {high:g}{']' if high < math.inf else ')'}"
        raise ValueError(f"`{name}` must be a number in {interval}, not {value!r}.")


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}.")


def require_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False, not {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def require_arguments(name: str, arguments: Any, cls: type) -> None:
    """Require keyword arguments that ``cls`` takes after its first."""
    try:
        inspect.signature(cls).bind(None, **arguments)
    except TypeError as error:
        raise ValueError(f"`{name}` do not suit {cls.__name__}: {error}.") from None


def require_spaces(
    observation_space: spaces.Space, action_space: spaces.Space, action_types: tuple[type[spaces.Space], ...]
) -> None:
    for kind, parts, types in (
        ("observation", leaves(observation_space), OBSERVATION_SPACES),
        ("action", [action_space], action_types),
    ):
        for part in parts:
            if not isinstance(part, types):
                names = ", ".join(space_type.__name__ for space_type in types)
                raise ValueError(f"`env` has an unsupported {kind} space, {part}. Supported are {names}.")
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) and np.any(part.start != 0):
                raise ValueError(
                    f"`env` has an unsupported {kind} space, {part}: Stable-Baselines3 counts from 0. "
                    "Shift it with a wrapper."
                )
            is_nested = isinstance(part, spaces.MultiDiscrete) and part.nvec.ndim != 1
            if is_nested or (kind == "action" and isinstance(part, spaces.MultiBinary) and not isinstance(part.n, int)):
                raise ValueError(
                    f"`env` has an unsupported {kind} space, {part}: Stable-Baselines3 takes only a flat one, such as "
                    "MultiDiscrete([2, 3]) or MultiBinary(4). Flatten it with a wrapper."
                )
