"""One demonstrated episode, and helpers for observations that are an array or a dict of arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sb3_sail.common.nested import map_arrays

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
    :param unsplit: Whether its source marks no timeouts, so that an environment's time limit must cut it up
    :param ordered: Whether the keys of its observations are in the order in which they join to a vector
    :param shift: By how many rows its actions were moved, which made it as many steps shorter
    :param inferred: What a reader concluded about its boundaries and rows, where the source did not mark it
    :param ending_stated: Whether the user said how it ended, so that no other evidence may change ``terminated``
    """

    observations: Observations
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None
    terminated: bool = False
    n_steps: int = 0
    unsplit: bool = False
    ordered: bool = False
    shift: int = 0
    inferred: tuple[str, ...] = ()
    ending_stated: bool = False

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
            unsplit=bool(self.unsplit),
        )

    def __repr__(self) -> str:
        return f"Episode(n_steps={self.n_steps}, terminated={self.terminated})"


def noted(episode: Episode, *notes: str) -> Episode:
    """The episode, with more that was inferred about it."""
    return replace(episode, inferred=(*episode.inferred, *notes)) if notes else episode


def as_rows(values: Any, name: str) -> np.ndarray:
    """A read-only array with one row per step."""
    try:
        array = np.asarray(_unboxed(values)).view()
    except ValueError as error:
        raise DemonstrationError(
            f"the rows of the {name} differ in shape. Give one row per step, or a list of episodes as dicts of arrays."
        ) from error
    if array.ndim == 0:
        raise DemonstrationError(f"the {name} are a single {type(values).__name__}. Give an array with a row per step.")
    array.flags.writeable = False
    return array


def _unboxed(values: Any) -> Any:
    """Arrays of objects, as NumPy and Arrow make of nested lists, as those lists."""
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()
    if isinstance(values, list) and values and isinstance(values[0], np.ndarray) and values[0].dtype == object:
        return [_unboxed(row) for row in values]
    return values


def shape_of(values: Any) -> tuple[int, ...]:
    """The shape of arrays or nested lists, judged by their first entries. A dict adds no axis."""
    if isinstance(values, Mapping):
        return shape_of(next(iter(values.values()), None))
    if isinstance(values, list | tuple) or (isinstance(values, np.ndarray) and values.dtype == object and values.ndim):
        return (len(values), *(shape_of(values[0]) if len(values) else ()))
    return np.shape(values)


def one_per_step(values: Any, name: str) -> np.ndarray:
    """A vector, from a vector or a single column."""
    array = as_rows(values, name)
    if array.size != len(array):
        raise DemonstrationError(f"the {name} have shape {array.shape}. Give one value per step.")
    return array.reshape(len(array))


def as_observations(values: Any, name: str = "observations") -> Any:
    """Read-only arrays, from an array, a dict of arrays, or a list with one dict per step."""
    values = _unboxed(values)
    if isinstance(values, list | tuple) and values and all(isinstance(row, Mapping) for row in values):
        values = by_key(values)
    if not isinstance(values, Mapping):
        return as_rows(values, name)
    if not values:
        raise DemonstrationError(f"the {name} are an empty dict. Give an array for each key of the observation space.")
    return {str(key): as_observations(value, f"{name}[{key!r}]") for key, value in values.items()}


def by_key(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """A list of dicts as a dict of lists."""
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row[key] for row in rows if key in row] for key in keys}


def named_arrays(observations: Any, name: str = "observations") -> Iterator[tuple[str, np.ndarray]]:
    """Each array, with what a message calls it."""
    if isinstance(observations, dict):
        for key, part in observations.items():
            yield from named_arrays(part, f"{name}[{key!r}]")
    else:
        yield name, observations


def by_path(observations: Any) -> dict[str, np.ndarray]:
    """The arrays of nested dicts, under keys such as ``agent/qpos``. A bare array has no keys."""
    arrays: dict[str, np.ndarray] = {}
    for key, part in observations.items() if isinstance(observations, dict) else ():
        arrays |= {f"{key}/{path}": array for path, array in by_path(part).items()} or {key: part}
    return arrays


def part_of(observations: Any, key: object) -> Any:
    """What lies under a key, whether nested or named by paths. An empty dict if nothing does."""
    arrays = by_path(observations)
    below = {path.removeprefix(f"{key}/"): array for path, array in arrays.items() if path.startswith(f"{key}/")}
    return arrays.get(str(key), below)


def stack_rows(first: np.ndarray, *others: Any) -> np.ndarray:
    # A terminal observation has not been through the VecEnv's buffer, which sets the type and shape of the rest.
    return np.array([first, *(np.reshape(row, first.shape) for row in others)], dtype=first.dtype)


def count_rows(observations: Any) -> int:
    return len(next(named_arrays(observations))[1])


def row_shapes(observations: Any) -> Any:
    return map_arrays(lambda array: array.shape[1:], observations)


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
