"""Arrow data as arrays, and tables with one row per episode, as imitation's. Its ``infos`` are never decoded."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.options import ReadOptions, damaged, require
from sb3_sail.demonstrations.splitting import split
from sb3_sail.demonstrations.vocabulary import choose_keys, natural_order


def is_imitation_folder(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def imitation_files(folder: Path) -> list[Path]:
    """The files that the folder lists as its data. The ``datasets`` library leaves copies beside them."""
    try:
        listed = json.loads((folder / "state.json").read_bytes()).get("_data_files", ())
        files = [folder / Path(entry["filename"]).name for entry in listed]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(f"state.json: {error}") from error
    return files or sorted(folder.glob("data*.arrow"), key=natural_order)


def read_arrow(path: Path, options: ReadOptions) -> list[Episode]:
    pa = require("pyarrow", "pyarrow")
    options.reserve(path.stat().st_size)
    with pa.OSFile(str(path)) as file, pa.ipc.open_stream(file) as stream:
        if not {"obs", "acts", "terminal"} <= set(stream.schema.names):
            raise DemonstrationError(
                f"found the columns {stream.schema.names}, but expected imitation's 'obs', 'acts' and 'terminal'. "
                "Save a table with one row per step as Parquet or CSV."
            )
        return read_episode_rows(stream, choose_keys(stream.schema.names))


def read_episode_rows(batches: Iterable[Any], keys: dict[str, str]) -> list[Episode]:
    episodes = []
    for batch in batches:
        for row in range(batch.num_rows):
            cells = {role: to_numpy(batch[key].slice(row, 1), key) for role, key in keys.items()}
            episodes += split(take(cells, 0), "one")
    return episodes


def open_parquet(path: Path) -> Any:
    return require("pyarrow.parquet", "pyarrow").ParquetFile(path, pre_buffer=False, buffer_size=2**16)


def parquet_bytes(file: Any, names: Collection[str] | None = None) -> int:
    """Counted by values, because even the "uncompressed" size is that of run-length and dictionary encodings."""
    groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
    return sum(
        max(8 * column.num_values, column.total_uncompressed_size)
        for group in groups
        for column in map(group.column, range(group.num_columns))
        if names is None or any(f"{column.path_in_schema}.".startswith(f"{name}.") for name in names)
    )


def to_numpy(values: Any, name: str) -> Any:
    """An array with an axis for each level of lists, or a dict of them for a struct."""
    import pyarrow as pa

    shape = [len(values)]
    values = getattr(values, "storage", values)
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1 or None in lengths:
            raise DemonstrationError(f"the cells of {name!r} have the lengths {lengths}. Give all steps one shape.")
        shape += lengths
        values = values.flatten()
    if isinstance(values, pa.StructArray):
        parts = {field.name: to_numpy(part, name) for field, part in zip(values.type, values.flatten(), strict=True)}
        return map_arrays(lambda part: part.reshape(*shape, *part.shape[1:]), parts)
    return values.to_numpy(zero_copy_only=False).reshape(shape)
