"""A pandas table with one row per step."""

from dataclasses import replace
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, Episode, as_rows
from sb3_sail.demonstrations.readers.options import ReadOptions
from sb3_sail.demonstrations.readers.table_columns import find_columns
from sb3_sail.demonstrations.splitting import split_steps

_FLAG_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


def read_table(frame: Any, options: ReadOptions, first_line: int | None = None) -> list[Episode]:
    """
    :param frame: The table, which is left as it is
    :param options: The names of the columns
    :param first_line: The line of the text file that holds the first row, for messages
    """
    table = _Table(frame, options, first_line)
    if not len(table.rows):
        return []
    terminals, timeouts = table.flags("terminated"), table.flags("truncated")
    last = _last_rows(table, terminals | timeouts)
    _check_order(table, last)

    observations, actions, rewards = table.numbers("observations"), table.numbers("actions"), table.numbers("reward")
    next_observations = table.numbers("next_observations")
    # An episode may close with a row that has its last observation and no action.
    closing = np.zeros_like(last)
    if actions is not None and next_observations is None:
        closing[1:] = (last & np.isnan(actions).reshape(len(last), -1).all(axis=1))[1:] & ~last[:-1]
    before_closing = np.roll(closing, -1)
    table.refuse_first(
        (terminals | timeouts) & ~last & ~before_closing,
        "is marked as an end, but its episode goes on. Mark only an episode's last row.",
    )
    terminals |= np.roll(terminals & before_closing, 1)
    for role, values in (("observations", observations), ("actions", actions), ("reward", rewards)):
        table.refuse_gaps(role, values, excused=closing & (role != "observations"))

    if actions is not None and actions.shape[1:] == (1,) and actions.dtype.kind in "iu":
        actions = actions[:, 0]
    episodes = split_steps(
        observations,
        actions,
        rewards=rewards,
        next_observations=next_observations,
        terminals=terminals & last,
        timeouts=last,
    )
    return [_closed(episode) if closes else episode for episode, closes in zip(episodes, closing[last], strict=True)]


def _closed(episode: Episode) -> Episode:
    actions, rewards = (None if array is None else array[:-1] for array in (episode.actions, episode.rewards))
    return replace(episode, actions=actions, rewards=rewards, n_steps=episode.n_steps - 1)


def _last_rows(table: "_Table", flagged: np.ndarray) -> np.ndarray:
    if "episode" not in table.roles:
        return np.append(flagged[:-1], True)
    (column,) = table.columns("episode")
    table.refuse_first(column.isna().to_numpy(), "has no episode. Fill it in, or delete the row.")
    codes = column.factorize()[0]
    table.refuse_first(
        np.diff(codes, prepend=0) < 0,
        "goes back to an earlier episode. Give each episode its own name, and sort the rows by episode and step.",
    )
    return np.diff(codes, append=-1) != 0


def _check_order(table: "_Table", last: np.ndarray) -> None:
    if (steps := table.numbers("step")) is not None:
        backward = (steps[1:, 0] <= steps[:-1, 0]) & ~last[:-1]
        table.refuse_first(
            np.append(False, backward),
            "has a step that does not follow the row before. Sort the rows by episode and step, and delete repeats.",
        )


class _Table:
    """The columns that have a role, without the blank rows."""

    def __init__(self, frame: Any, options: ReadOptions, first_line: int | None):
        frame = frame.reset_index(drop=not any(name and name not in frame.columns for name in frame.index.names))
        self._header = [str(name) for name in frame.columns]
        self.roles = find_columns(self._header, options.columns)
        self._frame = frame
        self._first_line = first_line
        filled = np.zeros(len(frame), dtype=bool)
        for positions in self.roles.values():
            for position in positions:
                filled |= _blanks_as_missing(frame.iloc[:, position]).notna().to_numpy()
        self.rows = np.flatnonzero(filled)

    def columns(self, role: str) -> list[Any]:
        return [self._column(position) for position in self.roles[role]]

    def numbers(self, role: str) -> np.ndarray | None:
        """An array with one row per step, and NaN where a cell is blank."""
        if role not in self.roles:
            return None
        return np.concatenate([self._numbers(position) for position in self.roles[role]], axis=1)

    def flags(self, role: str) -> np.ndarray:
        """Booleans. A blank cell is False, as is a missing column."""
        if role not in self.roles:
            return np.zeros(len(self.rows), dtype=bool)
        (column,) = self.columns(role)
        meanings = {value: _FLAG_WORDS.get(str(value).strip().lower()) for value in column.dropna().unique()}
        values = column.astype(object).map(meanings)
        self._refuse_cell(column, values, "Write True or False, or 1 or 0.")
        return values.eq(1).to_numpy(dtype=bool, copy=True)

    def refuse_gaps(self, role: str, values: np.ndarray | None, excused: np.ndarray) -> None:
        """Name the line and column of a blank cell. Tables in memory and in Parquet leave that to the usual checks."""
        if values is None or self._first_line is None:
            return
        gaps = np.isnan(values)
        gaps[excused] = False
        if gaps.any():
            name = self._header[self.roles[role][np.argwhere(gaps)[0][1]]]
            self.refuse_first(gaps.any(axis=1), f"has a blank or NaN in column {name!r}. Fill it in.")

    def refuse_first(self, wrong: np.ndarray, complaint: str) -> None:
        if wrong.any():
            row = self.rows[wrong.argmax()]
            place = f"row {row} (counted from 0)" if self._first_line is None else f"line {row + self._first_line}"
            raise DemonstrationError(f"{place} {complaint}")

    def _column(self, position: int) -> Any:
        column = _blanks_as_missing(self._frame.iloc[:, position])
        return column if len(self.rows) == len(column) else column.iloc[self.rows]

    def _numbers(self, position: int) -> np.ndarray:
        import pandas as pd

        column = self._column(position)
        if isinstance(column.iloc[0], list | np.ndarray):  # Parquet can hold a whole vector in a cell.
            return as_rows(column.tolist(), f"column {column.name!r}").reshape(len(column), -1)
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return column.to_numpy()[:, None]
        values = pd.to_numeric(column.astype(object), errors="coerce")
        self._refuse_cell(column, values, "Write plain numbers, all with the same decimal mark.")
        return values.to_numpy()[:, None]

    def _refuse_cell(self, column: Any, values: Any, remedy: str) -> None:
        wrong = (column.notna() & values.isna()).to_numpy()
        self.refuse_first(wrong, f"has {str(column.iloc[wrong.argmax()])!r} in column {column.name!r}. {remedy}")


def _blanks_as_missing(column: Any) -> Any:
    if column.dtype.kind != "O":
        return column
    return column.mask(column.map(lambda cell: isinstance(cell, str) and not cell.strip()).astype(bool))
