"""Minari datasets, by folder, id or object, through Minari itself."""

import os
import re
from math import prod
from pathlib import Path
from typing import Any

from gymnasium import spaces

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.options import ReadOptions, require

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
    if not options.trusted and not {"observation_space", "action_space"} <= set(metadata):
        raise DemonstrationError(
            "the dataset does not store its spaces, so Minari would run the code that its env_spec names. "
            "If you trust where it came from, read it with Demonstrations.load(path, trusted=True)."
        )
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
    n_rows = int(dataset.total_steps + dataset.total_episodes)
    options.reserve(n_rows * (_row_bytes(dataset.observation_space) + _row_bytes(dataset.action_space)))
    return [
        Episode(
            _with_keys(episode.observations, dataset.observation_space),
            episode.actions,
            episode.rewards,
            any(episode.terminations[-1:]),
        )
        for episode in dataset.iterate_episodes()
    ]


def _row_bytes(space: Any) -> int:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return sum(map(_row_bytes, space.values() if isinstance(space, spaces.Dict) else space))
    return 0 if space.shape is None else space.dtype.itemsize * prod(space.shape)


def _with_keys(observations: Any, space: spaces.Space) -> Any:
    """Tuples as dicts with the keys "0", "1" and so on. Text, which no SB3 policy reads, is left out."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return observations
    parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return {key: _with_keys(observations[key], part) for key, part in parts if isinstance(part, _NUMERIC)}
