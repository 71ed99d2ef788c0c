"""The cells of a pandas table with one row per step, as arrays for the splitter."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, Episode, as_rows, count_rows, noted
from sb3_sail.demonstrations.readers.table_columns import Columns, find_columns
from sb3_sail.demonstrations.splitting import RESET_ROW, split
from sb3_sail.demonstrations.vocabulary import FLAGS

_FLAG_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "1": 1, "0": 0}
# Beside a decimal comma, or more than once, a point can only separate thousands.
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}((\.\d{3})+,\d*|(\.\d{3}){2,})\s*")
# What spreadsheets and their users call a row that sums up the others, as in "Grand Total" or "Week 1 Total".
_SUMMARY = re.compile(
    r"\s*((.*\s|sub)?totals?|sum(s|me)?|averages?|avg|means?|durchschnitt|mittelwert|gesamt\w*|(.*\s)?ergebnis)"
    r"(\s*\(.*\)|\s(of|for|over|all)\b.*)?\W*",
    re.I,
)
# These may as well be a person or a setting, so they count only in a column that also has one of those.
_STATISTIC = re.compile(r"\s*(min(imum)?|max(imum)?|median|count|sd|std?\W*(dev)?|standard deviation)\W*", re.I)
# Among fewer rows than this, the last may be the sum of the others by chance.
_TELLING_COUNT = 8


class Cells:
    """
    One array for each role that a table has columns for, without the blank rows.

    Flags are booleans, episodes are numbered as they appear, and the rest are matrices with NaN for a blank cell.
    The table comes in chunks, so that the whole of it is never in memory beside the arrays.
    """

    def __init__(self, chunks: Iterable[Any], columns: Columns, first_line: int | None = None, decimal: str = "."):
        self.arrays: dict[str, np.ndarray] = {}
        self._first_line = first_line
        self._decimal = decimal
        self._roles: dict[str, list[int]] = {}
        self._episode_numbers: dict[str, int] = {}
        self._summaries: list[int] = []
        n_seen = 0
        for chunk in chunks:
            chunk = chunk.reset_index(drop=not any(name and name not in chunk.columns for name in chunk.index.names))
            if not self._roles:
                self._header = [str(name) for name in chunk.columns]
                self._roles = find_columns(self._header, columns)
            chunk.index += n_seen
            n_seen += len(chunk)
            self._add(chunk)

    def episodes(self) -> list[Episode]:
        if not self.arrays:
            return []
        if self._ends_in_sums():
            self._summaries.append(int(self.arrays["row"][-1]))
            self.arrays = {role: array[:-1] for role, array in self.arrays.items()}
        arrays = dict(self.arrays)
        if "actions" in arrays and arrays["actions"].shape[1] == 1 and arrays["actions"].dtype.kind in "iu":
            arrays["actions"] = arrays["actions"][:, 0]
        rows = arrays.pop("row")
        episodes = split(arrays, place=lambda row: self._place(int(rows[row])))
        has_next = "next_observations" in arrays
        n_rows = np.array([episode.n_steps if has_next else count_rows(episode.observations) for episode in episodes])
        starts = np.cumsum(n_rows) - n_rows
        if self._first_line is not None:
            # A row that closes an episode has no action and no reward, and nor has one that holds its reset.
            blank = [
                start + (0 if RESET_ROW in episode.inferred else episode.n_steps)
                for episode, start, count in zip(episodes, starts, n_rows, strict=True)
                if count > episode.n_steps
            ]
            for role in filter(arrays.__contains__, ("observations", "actions", "rewards")):
                self._refuse_gaps(role, [] if role == "observations" else blank)
        for row in self._summaries:
            above = max(int(np.searchsorted(rows[starts.clip(max=len(rows) - 1)], row)) - 1, 0)
            episodes[above] = noted(episodes[above], f"{self._place(row)} sums up other rows, and was dropped")
        return episodes

    def _ends_in_sums(self) -> bool:
        """Whether the last row holds the sum of each column of observations, whatever its label says."""
        seen, names = self.arrays["observations"], self.arrays.get("episode")
        if len(seen) <= _TELLING_COUNT:
            return False
        is_telling = np.count_nonzero(seen[-1]) > 1 or (names is not None and names[-1] != names[-2] and seen[-1].any())
        return bool(is_telling and np.allclose(seen[:-1].sum(axis=0, dtype=float), seen[-1], 1e-3, 0))

    def _refuse_gaps(self, role: str, excused: list[int]) -> None:
        """Name the line and column of a blank cell, where the checks of every format would name the step."""
        gaps = np.isnan(self.arrays[role])
        gaps[excused] = False
        if gaps.any():
            row, column = divmod(int(gaps.argmax()), gaps.shape[1])
            place, name = self._place(self.arrays["row"][row]), self._header[self._roles[role][column]]
            raise DemonstrationError(f"{place} has a blank or NaN in column {name!r}. Fill it in.")

    def _place(self, row: int) -> str:
        return f"row {row} (counted from 0)" if self._first_line is None else f"line {row + self._first_line}"

    def _add(self, chunk: Any) -> None:
        if summaries := _summary_rows(chunk, self._roles.get("episode", [])):
            self._summaries += summaries
            chunk = chunk.drop(index=summaries)
        columns = {role: [_blanks_as_missing(chunk.iloc[:, at]) for at in ats] for role, ats in self._roles.items()}
        filled = np.any([column.notna().to_numpy() for group in columns.values() for column in group], axis=0)
        if not filled.any():
            return
        self._append("row", chunk.index.to_numpy(np.uint32)[filled])
        for role, group in columns.items():
            group = group if filled.all() else [column[filled] for column in group]
            if role == "episode":
                self._append(role, self._episodes(*group))
            elif role in (*FLAGS, "success"):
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
        return np.array([numbers.setdefault(str(name).strip(), len(numbers)) for name in names], np.int32)[codes]

    def _flags(self, column: Any) -> np.ndarray:
        # The same cell is 1, 1.0 or "1", depending on what else pandas found in its chunk.
        words = {cell: str(cell).strip().lower().removesuffix(".0") for cell in column.dropna().unique()}
        meanings = {cell: _FLAG_WORDS.get(word) for cell, word in words.items()}
        values = column.astype(object).map(meanings)
        self._refuse_unread(column, values, "Write True or False, or 1 or 0.")
        return values.eq(1).to_numpy(dtype=bool)

    def _numbers(self, column: Any) -> np.ndarray:
        import pandas as pd

        if isinstance(column.iloc[0], list | np.ndarray):  # Parquet can hold a whole vector in a cell.
            return as_rows(column.tolist(), f"column {column.name!r}").reshape(len(column), -1)
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
            return column.to_numpy()[:, None]
        cells = column.astype(object)
        values = pd.to_numeric(cells.map(_with_point) if self._decimal == "," else cells, errors="coerce")
        self._refuse_unread(
            column, values, "Write plain numbers, all with the same decimal mark and no separator of thousands."
        )
        return values.to_numpy()[:, None]

    def _refuse_unread(self, column: Any, values: Any, remedy: str) -> None:
        unread = column[column.notna() & values.isna()]
        if len(unread):
            place = self._place(unread.index[0])
            raise DemonstrationError(f"{place} has {str(unread.iloc[0])!r} in column {column.name!r}. {remedy}")


def _summary_rows(chunk: Any, episode_column: list[int]) -> list[int]:
    """The rows with a label such as Total, in their first filled cell, their episode's, or a spare column."""
    rows = []
    for at in np.flatnonzero([dtype.kind == "O" for dtype in chunk.dtypes]):
        column = chunk.iloc[:, at]
        if any(isinstance(cell, list | dict | np.ndarray) for cell in column.dropna().iloc[:1]):
            continue
        words = [cell for cell in column.unique() if isinstance(cell, str) and cell.strip()]
        if not (labels := list(filter(_SUMMARY.fullmatch, words))):
            continue
        labels += filter(_STATISTIC.fullmatch, words)
        # A label that a neighbouring row shares is a name, such as an episode's.
        alone = column.isin(labels) & column.ne(column.shift(1)).fillna(True) & column.ne(column.shift(-1)).fillna(True)
        is_for_labels = at in episode_column or len(labels) == len(words)
        rows += [row for row in chunk.index[alone] if is_for_labels or chunk.loc[row].iloc[:at].isna().all()]
    return sorted(set(rows))


def _with_point(cell: Any) -> Any:
    """A cell of a file with decimal commas. A lone point, as in 1.250, could mean either, and is no number."""
    if not isinstance(cell, str):
        return cell
    return cell.replace(".", "").replace(",", ".") if "." not in cell or _THOUSANDS.fullmatch(cell) else None


def _blanks_as_missing(column: Any) -> Any:
    if column.dtype.kind != "O":
        return column
    return column.mask(column.map(lambda cell: isinstance(cell, str) and not cell.strip()).astype(bool))
