"""CSV and Parquet files, and pandas tables in memory."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from math import inf
from pathlib import Path
from typing import Any, TextIO

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.episode_rows import holds_episodes
from sb3_sail.demonstrations.readers.arrow import open_parquet, parquet_bytes, read_episode_rows
from sb3_sail.demonstrations.readers.lerobot import read_lerobot_file
from sb3_sail.demonstrations.readers.options import ReadOptions, require
from sb3_sail.demonstrations.readers.table_cells import Cells
from sb3_sail.demonstrations.readers.table_columns import find_columns, names_observations, no_observations
from sb3_sail.demonstrations.splitting import split
from sb3_sail.demonstrations.vocabulary import find_keys

# Among all encodings, a few signs such as ° could as well be Chinese.
_ENCODINGS = ["utf_8", "cp1252", "utf_16"]
_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 50
_ROWS_PER_CHUNK = 2**15
_ALL_ROWS = 2**31 - 1
_DECIMAL_COMMA = re.compile(r'(^|[;\t|])[" ]*[-+]?[\d.]*,\d+([eE][-+]?\d+)?[" ]*($|[;\t|])')


def read_data_frame(frame: Any, options: ReadOptions) -> list[Episode]:
    keys = find_keys(list(frame.columns))
    if not options.columns and holds_episodes({role: list(frame[key][:2]) for role, key in keys.items()}):
        return split({role: list(frame[key]) for role, key in keys.items()})
    return Cells([frame], options.columns).episodes()


def read_parquet(path: Path, options: ReadOptions) -> list[Episode]:
    require("pandas", "pandas pyarrow")
    with open_parquet(path) as file:
        names = file.schema_arrow.names
        is_lerobot = "episode_index" in names and any(re.match(r"observation\.[a-z_.]+$", name) for name in names)
        if is_lerobot and not options.columns and file.metadata.num_rows:
            return read_lerobot_file(path, options)
        options.reserve(parquet_bytes(file))
        keys = find_keys(names)
        if "observations" in keys and not options.columns and file.metadata.num_rows:
            first = next(file.iter_batches(2, use_threads=False)).to_pydict()
            # imitation has a list of infos in each row, even where it has no rewards.
            is_imitation = "acts" in first and isinstance(first.get("infos", [None])[0], list)
            if is_imitation or holds_episodes({role: first[key] for role, key in keys.items()}):
                return read_episode_rows(file.iter_batches(8, columns=list(keys.values()), use_threads=False), keys)
        batches = file.iter_batches(_ROWS_PER_CHUNK, use_threads=False)
        return Cells((batch.to_pandas(use_threads=False) for batch in batches), options.columns).episodes()


def read_csv(path: Path, options: ReadOptions) -> list[Episode]:
    options.reserve(path.stat().st_size)
    # Held as UTF-8, since StringIO takes four bytes for each character.
    with io.TextIOWrapper(io.BytesIO(_text(path).encode()), "utf-8") as file:
        header_line, delimiter, names = _find_header(file, options)
        has_commas = delimiter != "," and any("," in line and _DECIMAL_COMMA.search(line) for line in file)
        decimal = "," if has_commas else "."
        # As numbers, the episodes 1.1 and 1.10 would be one.
        as_text = dict.fromkeys(find_columns(names, options.columns, warn=False).get("episode", ()), object)
        chunks = _read_chunks(file, header_line, names, sep=delimiter, decimal=decimal, dtype=as_text)
        return Cells(chunks, options.columns, header_line + 1, decimal).episodes()


def _text(path: Path) -> str:
    # A table is no prose. Judged as such, a short one in UTF-8 is taken for Windows-1252, so next to nothing is judged.
    matches = require("charset_normalizer", "charset-normalizer").from_path(
        path, steps=1, chunk_size=1, threshold=inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    if not matches:
        raise DemonstrationError("the text is not UTF-8, UTF-16 or Windows-1252. Save the file again as CSV in UTF-8.")
    return str(matches.best())


def _read_chunks(file: TextIO, header_line: int, names: list[str], **dialect: Any) -> Iterator[Any]:
    pd = require("pandas", "pandas")
    file.seek(0)
    # Older versions silently drop the surplus cells of a chunk's first row.
    chunks_are_checked = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)
    try:
        for chunk in pd.read_csv(
            file,
            skiprows=header_line - 1,
            skipinitialspace=True,
            skip_blank_lines=False,  # So that rows keep their line numbers.
            chunksize=_ROWS_PER_CHUNK if chunks_are_checked else _ALL_ROWS,
            low_memory=False,
            **dialect,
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
