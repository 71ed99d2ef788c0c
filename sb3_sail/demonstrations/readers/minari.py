"""Minari datasets, by folder, id or object, with their spaces from Minari itself."""

import os
import re
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from gymnasium import spaces

from sb3_sail.demonstrations.episode import DemonstrationError, Episode, part_of
from sb3_sail.demonstrations.readers.arrow import to_numpy
from sb3_sail.demonstrations.readers.hdf5 import JPEG_FRAMES, read_hdf5
from sb3_sail.demonstrations.readers.options import ReadOptions, damaged, require

_INSTALL = '"minari[hdf5,arrow]" pillow'
_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple)


def is_minari_id(name: str) -> bool:
    return re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name) is not None


def is_minari_folder(path: Path) -> bool:
    """Whether it is a dataset's folder, or the ``data`` folder in that."""
    metadata = _data_folder(path) / "metadata.json"
    return os.path.isfile(metadata) and b'"minari_version"' in metadata.read_bytes()


def _data_folder(path: Path) -> Path:
    return path / "data" if os.path.isdir(path / "data") else path


def read_minari(source: str | Path, options: ReadOptions) -> list[Episode]:
    """A folder, or the id of a dataset that has been downloaded."""
    if isinstance(source, str):
        try:
            folder = require("minari.storage", _INSTALL).get_dataset_path(source)
        except DemonstrationError as error:
            raise DemonstrationError(f"there is no such file or folder. If it is a Minari id, {error}") from error
        if not is_minari_folder(folder):
            raise DemonstrationError(
                "there is no such file, folder or local Minari dataset. "
                f"Check the path, or fetch the dataset with: minari download {source}"
            )
        source = folder

    minari = require("minari", _INSTALL)
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(_data_folder(source))
    if not {"observation_space", "action_space"} <= set(metadata):
        options.require_trust("the dataset does not store its spaces, and Minari makes the env_spec that it names")
    if metadata["minari_version"] not in minari.supported_dataset_versions:
        raise DemonstrationError(
            f"Minari {minari.__version__} does not read datasets written by Minari {metadata['minari_version']}. "
            "Install a release that does."
        )
    try:
        return read_minari_dataset(minari.MinariDataset(_data_folder(source)), options)
    except ImportError as error:
        raise DemonstrationError(f"Minari lacks a library for it. Install it with: pip install {_INSTALL}") from error


def read_minari_dataset(dataset: Any, options: ReadOptions) -> list[Episode]:
    if isinstance(dataset.action_space, spaces.Dict | spaces.Tuple):
        raise DemonstrationError(
            f"the actions belong to {dataset.action_space}, which SB3 does not take. "
            "Flatten them with gymnasium.spaces.flatten, and give the episodes as dicts of arrays."
        )
    space, folder, indices = dataset.observation_space, Path(dataset.storage.data_path), list(dataset.episode_indices)
    if (folder / "main_data.hdf5").exists():
        episodes = read_hdf5(folder / "main_data.hdf5", options, [f"episode_{index}" for index in indices])
        if not options.observation_keys:
            episodes = [replace(episode, observations=_shaped(episode.observations, space)) for episode in episodes]
    else:
        if isinstance(space, spaces.Dict) and options.observation_keys:
            wanted = {key.partition("/")[0] for key in options.observation_keys}
            space = spaces.Dict({key: space[key] for key in wanted & set(space)}) or space
        n_rows = int(dataset.total_steps + dataset.total_episodes)
        n_stored = sum(path.stat().st_size for index in indices for path in (folder / str(index)).iterdir())
        options.reserve(max(n_stored, n_rows * (_row_bytes(space) + _row_bytes(dataset.action_space))))
        episodes = [_read_table(folder / str(index), space, dataset.action_space) for index in indices]
    if (n_steps := sum(episode.n_steps for episode in episodes)) != dataset.total_steps:
        raise damaged(f"it holds {n_steps:,} steps, and its total_steps is {dataset.total_steps:,}")
    return episodes


def _read_table(folder: Path, observation_space: spaces.Space, action_space: spaces.Space) -> Episode:
    """An episode in Arrow or Parquet. Minari's own reader takes each batch of 32,768 rows for an episode."""
    files = sorted(str(path) for path in folder.glob("part-*"))
    stored = require("pyarrow.dataset", _INSTALL).dataset(files, format=Path(files[0]).suffix[1:])
    table = stored.to_table(["observations", "actions", "rewards", "terminations", "truncations"], use_threads=False)
    arrays = {name: to_numpy(table[name].combine_chunks(), name) for name in table.column_names}
    # The last row pads all but the observations. The writer's threads can store a long episode's batches out of order.
    ended = arrays["terminations"] | arrays["truncations"]
    sizes = [len(chunk) for chunk in table["rewards"].chunks]
    if len(sizes) > 1 and (sizes[-1] > min(sizes) or (ended.any() and not ended[-2])):
        raise DemonstrationError(f"Minari stored the steps of episode {folder.name} out of order. Record it as HDF5.")
    actions = _shaped(arrays["actions"], action_space)[:-1]
    observations = _shaped(arrays["observations"], observation_space)
    return Episode(observations, actions, arrays["rewards"][:-1], any(arrays["terminations"][-2:-1]))


def _row_bytes(space: Any) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_row_bytes, space.values() if isinstance(space, spaces.Dict) else space))
    return 0 if space.shape is None else space.dtype.itemsize * prod(space.shape)


def _shaped(values: Any, space: Any) -> Any:
    """Tuples as dicts with the keys "0", "1" and so on. Text, which no SB3 policy reads, is left out."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        return {key: _shaped(part_of(values, key), part) for key, part in parts if isinstance(part, _NUMERIC)}
    if isinstance(values[0], bytes):
        raise DemonstrationError(JPEG_FRAMES)
    return values.reshape(len(values), *space.shape)
