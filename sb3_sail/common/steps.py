"""One step of all environments, with what SB3 spreads over its arrays and infos in one place."""

from typing import Any, NamedTuple

import numpy as np

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.common.observations import join


class Step(NamedTuple):
    """Each field has a row for each environment."""

    before: Any
    actions: np.ndarray
    after: Any  # Where an episode ended, its last observation, and not the next one's first.
    rewards: np.ndarray
    first: np.ndarray
    done: np.ndarray
    terminal: np.ndarray

    def take(self, rows: Any) -> "Step":
        return Step(*(take(field, rows) for field in self))


def join_steps(steps: list[Step]) -> Step:
    return Step(*(join(*field) for field in zip(*steps, strict=True)))


def true_outcome(new_obs: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> tuple[Any, np.ndarray]:
    """Return the observations that a ``VecEnv``'s step led to, and which of them are terminal."""
    after, terminal = map_arrays(np.array, new_obs) if dones.any() else new_obs, np.zeros(len(dones), dtype=bool)
    for env in np.flatnonzero(dones).tolist():
        terminal[env] = not infos[env].get("TimeLimit.truncated", False)
        if (last := infos[env].get("terminal_observation")) is not None:
            for rows, row in ((after[key], last[key]) for key in after) if isinstance(after, dict) else [(after, last)]:
                rows[env] = np.reshape(row, rows.shape[1:])
    return after, terminal
