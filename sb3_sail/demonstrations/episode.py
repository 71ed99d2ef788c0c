"""One demonstrated episode, and helpers for observations that are an array or a dict of arrays."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Observations = np.ndarray | dict[str, np.ndarray]


class DemonstrationError(ValueError):
    """The demonstrations cannot be read, or do not fit the environment."""


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """
    One episode of T steps. Its arrays are read-only views of those it was given.

    :param observations: An array or a dict of arrays, with T + 1 rows, or T where the last observation was not stored
    :param actions: T rows, or None
    :param rewards: T numbers, or None
    :param terminated: Whether it reached a terminal state, as opposed to being cut off
    :param n_steps: T. Left at 0, it is the number of actions or rewards, or else one less than that of observations.
    """

    observations: Observations
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None
    terminated: bool = False
    n_steps: int = 0

    def __post_init__(self) -> None:
        observations = as_observations(self.observations)
        actions = None if self.actions is None else as_rows(self.actions, "actions")
        rewards = None if self.rewards is None else one_per_step(self.rewards, "rewards")
        per_step = actions if actions is not None else rewards
        n_steps = self.n_steps or (count_rows(observations) - 1 if per_step is None else len(per_step))
        self.__dict__.update(
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminated=bool(self.terminated),
            n_steps=int(n_steps),
        )

    def __repr__(self) -> str:
        return f"Episode(n_steps={self.n_steps}, terminated={self.terminated})"


def as_rows(values: Any, name: str) -> np.ndarray:
    """A read-only array with one row per step."""
    try:
        array = np.asarray(values).view()
    except ValueError as error:
        raise DemonstrationError(
            f"the rows of the {name} differ in shape. Give one row per step, or a list of episodes as dicts of arrays."
        ) from error
    if array.ndim == 0:
        raise DemonstrationError(f"the {name} are a single {type(values).__name__}. Give an array with a row per step.")
    array.flags.writeable = False
    return array


def one_per_step(values: Any, name: str) -> np.ndarray:
    """A vector, from a vector or a single column."""
    array = as_rows(values, name)
    if array.size != len(array):
        raise DemonstrationError(f"the {name} have shape {array.shape}. Give one value per step.")
    return array.reshape(len(array))


def as_observations(values: Any, name: str = "observations") -> Any:
    """Read-only arrays, from an array, a dict of arrays, or a list with one dict per step."""
    if isinstance(values, list | tuple) and values and all(isinstance(row, Mapping) for row in values):
        keys = dict.fromkeys(key for row in values for key in row)
        values = {key: [row[key] for row in values if key in row] for key in keys}
    if not isinstance(values, Mapping):
        return as_rows(values, name)
    if not values:
        raise DemonstrationError(f"the {name} are an empty dict. Give an array for each key of the observation space.")
    return {str(key): as_observations(value, f"{name}[{key!r}]") for key, value in values.items()}


def map_arrays(function: Callable[..., Any], observations: Any, *others: Any) -> Any:
    """Apply a function to an array, or key by key to dicts of arrays."""
    if isinstance(observations, dict):
        return {
            key: map_arrays(function, part, *(other[key] for other in others)) for key, part in observations.items()
        }
    return function(observations, *others)


def named_arrays(observations: Any, name: str = "observations") -> Iterator[tuple[str, np.ndarray]]:
    """Each array, with what a message calls it."""
    if isinstance(observations, dict):
        for key, part in observations.items():
            yield from named_arrays(part, f"{name}[{key!r}]")
    else:
        yield name, observations


def take_rows(observations: Any, rows: Any) -> Any:
    return map_arrays(lambda array: array[rows], observations)


def count_rows(observations: Any) -> int:
    return len(next(named_arrays(observations))[1])


def row_shapes(observations: Any) -> Any:
    return map_arrays(lambda array: array.shape[1:], observations)


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
