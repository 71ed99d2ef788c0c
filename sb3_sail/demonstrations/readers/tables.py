"""From a table with one row per step to episodes."""

from dataclasses import replace

import numpy as np

from sb3_sail.demonstrations.episode import Episode
from sb3_sail.demonstrations.readers.table_cells import Cells
from sb3_sail.demonstrations.splitting import split_steps


def split_table(cells: Cells) -> list[Episode]:
    arrays = cells.arrays
    if not arrays:
        return []
    never = np.zeros(len(arrays["observations"]), dtype=bool)
    terminals = arrays.get("terminated", never)
    marked = terminals | arrays.get("truncated", never)
    last = _last_rows(cells, marked)
    _check_order(cells, last)

    # An episode may close with a row that has its last observation and no action.
    actions = arrays.get("actions")
    closing = never.copy()
    if actions is not None and "next_observations" not in arrays:
        closing[1:] = (last & np.isnan(actions).all(axis=1))[1:] & ~last[:-1]
    before_closing = np.roll(closing, -1)
    cells.refuse_first(
        marked & ~last & ~before_closing, "is marked as an end, but its episode goes on. Mark only its last row."
    )
    for role, excused in (("observations", never), ("actions", closing), ("reward", closing)):
        cells.refuse_gaps(role, excused)

    is_discrete = actions is not None and actions.shape[1] == 1 and actions.dtype.kind in "iu"
    episodes = split_steps(
        arrays["observations"],
        arrays["actions"][:, 0] if is_discrete else actions,
        rewards=arrays.get("reward"),
        next_observations=arrays.get("next_observations"),
        terminals=last & (terminals | np.roll(terminals & before_closing, 1)),
        timeouts=last,
    )
    return [_closed(episode) if closes else episode for episode, closes in zip(episodes, closing[last], strict=True)]


def _closed(episode: Episode) -> Episode:
    actions, rewards = (None if array is None else array[:-1] for array in (episode.actions, episode.rewards))
    return replace(episode, actions=actions, rewards=rewards, n_steps=episode.n_steps - 1)


def _last_rows(cells: Cells, marked: np.ndarray) -> np.ndarray:
    if "episode" not in cells.arrays:
        return np.append(marked[:-1], True)
    episodes = cells.arrays["episode"]
    cells.refuse_first(
        np.diff(episodes, prepend=0) < 0,
        "goes back to an earlier episode. Give each episode its own name, and sort the rows by episode and step.",
    )
    return np.diff(episodes, append=-1) != 0


def _check_order(cells: Cells, last: np.ndarray) -> None:
    if (steps := cells.arrays.get("step")) is not None:
        cells.refuse_first(
            np.append(False, (steps[1:, 0] <= steps[:-1, 0]) & ~last[:-1]),
            "has a step that does not follow the row before. Sort the rows by episode and step, and delete repeats.",
        )
