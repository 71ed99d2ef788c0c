"""CSV and Parquet files, read into a pandas table."""

import csv
from itertools import islice
from pathlib import Path
from typing import TextIO

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.options import ReadOptions, require
from sb3_sail.demonstrations.readers.table_columns import names_observations, no_observations
from sb3_sail.demonstrations.readers.tables import read_table

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 50
_UNEVEN = "a row does not match the header"
_EVEN = "Give each row one cell per column, and close every quote."


def read_parquet(path: Path, options: ReadOptions) -> list[Episode]:
    require("pandas", "pandas pyarrow")
    with require("pyarrow.parquet", "pandas pyarrow").ParquetFile(path) as file:
        metadata = file.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        # Counted by values, because even the "uncompressed" size is that of run-length and dictionary encodings.
        options.reserve(sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks))
        table = file.read(use_threads=False).to_pandas(split_blocks=True, self_destruct=True)
    return read_table(table, options)


def read_csv(path: Path, options: ReadOptions) -> list[Episode]:
    pd = require("pandas", "pandas")
    options.reserve(path.stat().st_size)
    try:
        with path.open(encoding="utf-8-sig") as file:
            header_line, delimiter, names = _find_header(file, options)
            decimal = "," if delimiter != "," and any("," in line for line in islice(file, _LINES_SEARCHED)) else "."
            file.seek(0)
            for _ in range(header_line - 1):
                file.readline()
            # Blank lines are kept for now, so that a message can name the line. The names are set afterwards,
            # since pandas would rename duplicates.
            table = pd.read_csv(
                file,
                sep=delimiter,
                decimal=decimal,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
    except UnicodeDecodeError as error:
        raise DemonstrationError("the text is not UTF-8. Save the file again as CSV in UTF-8.") from error
    except pd.errors.ParserError as error:
        raise DemonstrationError(f"{_UNEVEN} ({str(error).strip()}; the header counts as line 1). {_EVEN}") from error
    if not isinstance(table.index, pd.RangeIndex):  # pandas takes surplus cells in the first row for an index.
        raise DemonstrationError(f"{_UNEVEN}, in line {header_line + 1}. {_EVEN}")
    table.columns = names
    return read_table(table, options, first_line=header_line + 1)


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
