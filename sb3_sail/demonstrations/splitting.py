"""From arrays with one row per step to episodes."""

from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import (
    DemonstrationError,
    Episode,
    as_observations,
    as_rows,
    count_rows,
    map_arrays,
    named_arrays,
    one_per_step,
    take_rows,
)

_ROWS_COMPARED_AT_ONCE = 1024


def split_steps(
    observations: Any,
    actions: Any = None,
    *,
    rewards: Any = None,
    next_observations: Any = None,
    terminals: Any = None,
    timeouts: Any = None,
    episode_starts: Any = None,
) -> list[Episode]:
    """Cut rows of steps into episodes. The arguments are those of ``Demonstrations.from_arrays``."""
    observations = as_observations(observations)
    flags = {"terminals": terminals, "timeouts": timeouts, "episode_starts": episode_starts}
    steps = {name: as_flags(values, name) for name, values in flags.items() if values is not None}
    if next_observations is not None:
        next_observations = as_observations(next_observations, "next_observations")
        _check_same_shapes(observations, next_observations)
    if actions is not None:
        steps = {"actions": as_rows(actions, "actions"), **steps}
    if rewards is not None:
        steps["rewards"] = one_per_step(rewards, "rewards")

    n_rows = count_rows(observations)
    n_steps = len(next(iter(steps.values()), range(n_rows)))
    if n_rows == n_steps + 1 and next_observations is None and not _marked_ends(steps, n_steps)[:-1].any():
        # A lone episode may bring its last observation as one more row.
        terminated = "terminals" in steps and any(steps["terminals"][-1:])
        return [Episode(observations, steps.get("actions"), steps.get("rewards"), terminated, n_steps)]
    _check_lengths(n_rows, dict(named_arrays(observations)) | steps)
    if n_rows == 0:
        return []

    ends = _marked_ends(steps, n_steps)
    if next_observations is not None and timeouts is None and episode_starts is None:
        ends |= find_jumps(observations, next_observations)
    ends[-1] = True
    stops = (np.flatnonzero(ends) + 1).tolist()
    return [
        _episode(observations, next_observations, steps, start, stop)
        for start, stop in zip([0, *stops[:-1]], stops, strict=True)
    ]


def as_flags(values: Any, name: str) -> np.ndarray:
    """Booleans, from booleans or from zeros and ones of any type."""
    array = one_per_step(values, name)
    wrong = np.flatnonzero((array != 0) & (array != 1))
    if len(wrong):
        raise DemonstrationError(f"the {name} hold {array[wrong[0]]} in row {wrong[0]}. Give booleans, or 0 and 1.")
    return array.astype(bool)


def find_jumps(observations: Any, next_observations: Any) -> np.ndarray:
    """True at each step whose next observation is not the following row's observation."""
    jumps = np.zeros(count_rows(observations), dtype=bool)

    def compare(before: np.ndarray, after: np.ndarray) -> None:
        if before.dtype.kind not in "biuf" or after.dtype.kind not in "biuf":
            return  # Refused later, with the other checks.
        for start in range(0, len(jumps) - 1, _ROWS_COMPARED_AT_ONCE):
            rows = slice(start, min(start + _ROWS_COMPARED_AT_ONCE, len(jumps) - 1))
            pair = before[1:][rows], after[rows]
            same = np.isclose(*pair, atol=1e-6) if before.dtype.kind == "f" else np.equal(*pair)
            jumps[rows] |= ~same.reshape(len(same), -1).all(axis=1)

    map_arrays(compare, observations, next_observations)
    return jumps


def _marked_ends(steps: dict[str, np.ndarray], n_steps: int) -> np.ndarray:
    ends = np.zeros(n_steps, dtype=bool)
    for name, array in steps.items():
        if len(array) != n_steps:
            raise DemonstrationError(
                f"there are {n_steps} {next(iter(steps))} against {len(array)} {name}. Give one of each per step."
            )
        if name in ("terminals", "timeouts"):
            ends |= array
        elif name == "episode_starts":
            ends[:-1] |= array[1:]
    return ends


def _check_lengths(n_rows: int, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if len(array) != n_rows:
            raise DemonstrationError(
                f"there are {n_rows} observations against {len(array)} {name}. Give one of each per step; "
                "the last observations of episodes belong in next_observations."
            )


def _check_same_shapes(observations: Any, next_observations: Any) -> None:
    before, after = (map_arrays(np.shape, part) for part in (observations, next_observations))
    if before != after:
        raise DemonstrationError(
            f"the observations have shape {before} and the next_observations {after}. Give one of each per step."
        )


def _episode(observations: Any, next_observations: Any, steps: dict[str, np.ndarray], start: int, stop: int) -> Episode:
    seen = take_rows(observations, slice(start, stop))
    if next_observations is not None:
        seen = map_arrays(lambda rows, after: np.concatenate([rows, after[stop - 1 : stop]]), seen, next_observations)
    actions, rewards = (steps[name][start:stop] if name in steps else None for name in ("actions", "rewards"))
    terminated = "terminals" in steps and steps["terminals"][stop - 1]
    return Episode(seen, actions, rewards, terminated, stop - start)
