"""HDF5 files in D4RL's layout: one row per step. A group of observations is a Dict."""

from pathlib import Path
from typing import Any

from sb3_sail.demonstrations.episode import Episode, map_arrays, named_arrays
from sb3_sail.demonstrations.readers.named_arrays import choose_keys
from sb3_sail.demonstrations.readers.options import ReadOptions, require
from sb3_sail.demonstrations.splitting import split_steps


def read_hdf5(path: Path, options: ReadOptions) -> list[Episode]:
    h5py = require("h5py", "h5py")

    def datasets(node: Any) -> Any:
        return {key: datasets(part) for key, part in node.items()} if isinstance(node, h5py.Group) else node

    with h5py.File(path, "r") as file:
        stored = {argument: datasets(file[key]) for argument, key in choose_keys(list(file)).items()}
        options.reserve(sum(dataset.nbytes for _, dataset in named_arrays(stored)))
        arrays = map_arrays(lambda dataset: dataset[()], stored)
    return split_steps(**arrays)
