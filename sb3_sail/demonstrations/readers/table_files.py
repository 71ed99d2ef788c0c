"""CSV and Parquet files, and pandas tables in memory."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.options import ReadOptions, require
from sb3_sail.demonstrations.readers.table_cells import Cells
from sb3_sail.demonstrations.readers.table_columns import names_observations, no_observations
from sb3_sail.demonstrations.readers.tables import split_table

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 50
_ROWS_PER_CHUNK = 2**15
_ALL_ROWS = 2**31 - 1


def read_data_frame(frame: Any, options: ReadOptions) -> list[Episode]:
    return split_table(Cells([frame], options.columns))


def read_parquet(path: Path, options: ReadOptions) -> list[Episode]:
    require("pandas", "pandas pyarrow")
    with require("pyarrow.parquet", "pandas pyarrow").ParquetFile(path, pre_buffer=False, buffer_size=2**16) as file:
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        columns = (group.column(index) for group in groups for index in range(group.num_columns))
        # Counted by values, because even the "uncompressed" size is that of run-length and dictionary encodings.
        options.reserve(sum(max(8 * column.num_values, column.total_uncompressed_size) for column in columns))
        batches = file.iter_batches(_ROWS_PER_CHUNK, use_threads=False)
        return split_table(Cells((batch.to_pandas(use_threads=False) for batch in batches), options.columns))


def read_csv(path: Path, options: ReadOptions) -> list[Episode]:
    options.reserve(path.stat().st_size)
    try:
        with path.open(encoding="utf-8-sig") as file:
            header_line, delimiter, names = _find_header(file, options)
            chunks = _read_chunks(file, header_line, delimiter, names)
            return split_table(Cells(chunks, options.columns, first_line=header_line + 1))
    except UnicodeDecodeError as error:
        raise DemonstrationError("the text is not UTF-8. Save the file again as CSV in UTF-8.") from error


def _read_chunks(file: TextIO, header_line: int, delimiter: str, names: list[str]) -> Iterator[Any]:
    pd = require("pandas", "pandas")
    has_decimal_commas = delimiter != "," and any("," in line for line in islice(file, _LINES_SEARCHED))
    file.seek(0)
    # Older versions silently drop the surplus cells of a chunk's first row.
    chunks_are_checked = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
    try:
        for chunk in pd.read_csv(
            file,
            sep=delimiter,
            decimal="," if has_decimal_commas else ".",
            skiprows=header_line - 1,
            skipinitialspace=True,
            skip_blank_lines=False,  # So that rows keep their line numbers.
            chunksize=_ROWS_PER_CHUNK if chunks_are_checked else _ALL_ROWS,
            low_memory=False,
        ):
            if len(chunk) and not isinstance(chunk.index, pd.RangeIndex):  # pandas took surplus cells for an index.
                raise pd.errors.ParserError(f"too many cells in line {header_line + 1}")
            chunk.columns = names  # pandas renames duplicates, which would hide them.
            yield chunk
    except pd.errors.ParserError as error:
        raise DemonstrationError(
            f"a row does not match the header ({str(error).strip()}). "
            "Give each row one cell per column, and close every quote."
        ) from error


def _find_header(file: TextIO, options: ReadOptions) -> tuple[int, str, list[str]]:
    """The number, delimiter and cells of the line that names the observations. A title may stand above it."""
    first = None
    for number, line in enumerate(islice(file, _LINES_SEARCHED), start=1):
        delimiter = max(_DELIMITERS, key=line.count)
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if names_observations(names, options.columns):
            return number, delimiter, names
        if first is None and line.strip():
            first = names
    raise no_observations(first or [], options.columns)
