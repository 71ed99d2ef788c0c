"""The cells of a pandas table as arrays of numbers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, as_rows
from sb3_sail.demonstrations.readers.table_columns import Columns, find_columns

_FLAG_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0}


class Cells:
    """
    One array for each role that a table has columns for, without the blank rows.

    Flags are booleans, episodes are numbered as they appear, and the rest are matrices with NaN for a blank cell.

    :param chunks: The table in parts, so that the whole of it is never in memory beside the arrays
    :param columns: The names of the columns that are not the default ones
    :param first_line: The line of the text file that holds the first row, for messages
    """

    def __init__(self, chunks: Iterable[Any], columns: Columns, first_line: int | None = None):
        self.arrays: dict[str, np.ndarray] = {}
        self._first_line = first_line
        self._roles: dict[str, list[int]] = {}
        self._episode_numbers: dict[str, int] = {}
        n_seen = 0
        for chunk in chunks:
            chunk = chunk.reset_index(drop=not any(name and name not in chunk.columns for name in chunk.index.names))
            if not self._roles:
                self._header = [str(name) for name in chunk.columns]
                self._roles = find_columns(self._header, columns)
            chunk.index += n_seen
            n_seen += len(chunk)
            self._add(chunk)

    def refuse_first(self, wrong: np.ndarray, complaint: str) -> None:
        """Refuse the table if any row is wrong, and say where the first is."""
        if wrong.any():
            raise DemonstrationError(f"{self._place(self.arrays['row'][wrong.argmax()])} {complaint}")

    def refuse_gaps(self, role: str, excused: np.ndarray) -> None:
        """Name the line and column of a blank cell. Without lines, the checks of every format name the step."""
        if role not in self.arrays or self._first_line is None:
            return
        gaps = np.isnan(self.arrays[role])
        gaps[excused] = False
        if gaps.any():
            name = self._header[self._roles[role][gaps.argmax() % gaps.shape[1]]]
            self.refuse_first(gaps.any(axis=1), f"has a blank or NaN in column {name!r}. Fill it in.")

    def _place(self, row: int) -> str:
        return f"row {row} (counted from 0)" if self._first_line is None else f"line {row + self._first_line}"

    def _add(self, chunk: Any) -> None:
        columns = {role: [_blanks_as_missing(chunk.iloc[:, at]) for at in ats] for role, ats in self._roles.items()}
        filled = np.any([column.notna().to_numpy() for group in columns.values() for column in group], axis=0)
        if not filled.any():
            return
        self._append("row", chunk.index.to_numpy()[filled])
        for role, group in columns.items():
            group = group if filled.all() else [column[filled] for column in group]
            if role == "episode":
                self._append(role, self._episodes(*group))
            elif role in ("terminated", "truncated"):
                self._append(role, self._flags(*group))
            else:
                self._append(role, np.concatenate([self._numbers(column) for column in group], axis=1))

    def _append(self, role: str, part: np.ndarray) -> None:
        whole = self.arrays.get(role, np.empty((0, *part.shape[1:]), part.dtype))
        if whole.shape[1:] != part.shape[1:]:
            raise DemonstrationError(f"the rows of the {role} differ in shape. Give all rows the same one.")
        whole = whole.astype(np.result_type(whole, part), copy=False)
        # Grown in place, because joining the parts at the end would hold everything twice.
        whole.resize((len(whole) + len(part), *part.shape[1:]), refcheck=False)
        whole[-len(part) :] = part
        self.arrays[role] = whole

    def _episodes(self, column: Any) -> np.ndarray:
        if column.isna().any():
            raise DemonstrationError(f"{self._place(column.isna().idxmax())} has no episode. Fill it in, or delete it.")
        codes, names = column.factorize()
        numbers = self._episode_numbers
        return np.array([numbers.setdefault(_as_text(name), len(numbers)) for name in names])[codes]

    def _flags(self, column: Any) -> np.ndarray:
        meanings = {value: _FLAG_WORDS.get(_as_text(value).lower()) for value in column.dropna().unique()}
        values = column.astype(object).map(meanings)
        self._refuse_unread(column, values, "Write True or False, or 1 or 0.")
        return values.eq(1).to_numpy(dtype=bool)

    def _numbers(self, column: Any) -> np.ndarray:
        import pandas as pd

        if isinstance(column.iloc[0], list | np.ndarray):  # Parquet can hold a whole vector in a cell.
            return as_rows(column.tolist(), f"column {column.name!r}").reshape(len(column), -1)
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return column.to_numpy()[:, None]
        values = pd.to_numeric(column.astype(object), errors="coerce")
        self._refuse_unread(column, values, "Write plain numbers, all with the same decimal mark.")
        return values.to_numpy()[:, None]

    def _refuse_unread(self, column: Any, values: Any, remedy: str) -> None:
        unread = column[column.notna() & values.isna()]
        if len(unread):
            place = self._place(unread.index[0])
            raise DemonstrationError(f"{place} has {str(unread.iloc[0])!r} in column {column.name!r}. {remedy}")


def _as_text(cell: Any) -> str:
    # The same cell is 1, 1.0 or "1", depending on what else pandas found in its chunk.
    return str(cell).strip().removesuffix(".0")


def _blanks_as_missing(column: Any) -> Any:
    if column.dtype.kind != "O":
        return column
    return column.mask(column.map(lambda cell: isinstance(cell, str) and not cell.strip()).astype(bool))
