"""NumPy archives: this package's own, D4RL's, imitation's before 1.0, and those of Stable-Baselines 2."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from sb3_sail.demonstrations import storage
from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.named_arrays import choose_keys, read_dict
from sb3_sail.demonstrations.readers.options import ReadOptions
from sb3_sail.demonstrations.splitting import split_steps


def read_npz(path: Path, options: ReadOptions) -> list[Episode]:
    with zipfile.ZipFile(path) as file:
        archive = _Archive(file, options)
        if not archive and "policy.pth" in file.namelist():
            raise DemonstrationError("it is a trained model. Record its episodes with Demonstrations.record.")
        if storage.VERSION_KEY in archive:
            return storage.unpack(archive.unpack(*archive))
        if all(key in archive for key in ("obs", "acts", "indices", "terminal")):
            return _split_imitation(archive.unpack("obs", "acts", "rews", "indices", "terminal"))

        keys = choose_keys(dict.fromkeys(key.partition("/")[0] for key in archive))
        arrays = archive.unpack(*keys.values())
        values = {argument: arrays[key] for argument, key in keys.items()}
        if _is_list_of_episodes(values):
            return [
                episode
                for parts in zip(*values.values(), strict=True)
                for episode in read_dict(dict(zip(values, parts, strict=True)))
            ]
        episodes = split_steps(**values)
        if "episode_returns" in archive and "episode_starts" in keys and "terminals" not in keys:
            # Stable-Baselines 2 keeps whole episodes only. Those at the time limit are told apart by the environment.
            return [replace(episode, terminated=True) for episode in episodes]
        return episodes


def _is_list_of_episodes(values: dict[str, Any]) -> bool:
    observations = values["observations"]
    return isinstance(observations, np.ndarray) and observations.dtype == object


def _split_imitation(arrays: dict[str, Any]) -> list[Episode]:
    indices = arrays["indices"].astype(int)
    observations = np.split(arrays["obs"], indices + np.arange(1, len(indices) + 1))
    actions = np.split(arrays["acts"], indices)
    rewards = np.split(arrays["rews"], indices) if "rews" in arrays else [None] * len(actions)
    return [Episode(*parts) for parts in zip(observations, actions, rewards, arrays["terminal"], strict=True)]


class _Archive(Mapping[str, tuple[int, bool]]):
    """Each array's declared size and whether it is pickled, from its header alone."""

    def __init__(self, file: zipfile.ZipFile, options: ReadOptions):
        self._file = file
        self._options = options
        self._keys = [name.removesuffix(".npy") for name in file.namelist() if name.endswith(".npy")]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, key: str) -> tuple[int, bool]:
        with self._file.open(f"{key}.npy") as member:
            is_first_version = np.lib.format.read_magic(member) == (1, 0)
            read_header = (
                np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read_header(member)
        return max(prod(shape) * dtype.itemsize, self._file.getinfo(f"{key}.npy").file_size), dtype.hasobject

    def unpack(self, *names: str) -> dict[str, Any]:
        """Those of the arrays that exist. Keys such as ``observations/image`` make a dict."""
        headers = {key: self[key] for key in self if key.partition("/")[0] in names}
        self._options.reserve(sum(n_bytes for n_bytes, _ in headers.values()))
        pickled = [key for key, (_, is_pickled) in headers.items() if is_pickled]
        if pickled and not self._options.trusted:
            raise DemonstrationError(
                f"the arrays {pickled} are pickled objects, which can run code. If you trust the file, convert it with "
                "Demonstrations.load(path, trusted=True).save(new_path); or save plain arrays with one row per step."
            )
        arrays: dict[str, Any] = {}
        for key in headers:
            with self._file.open(f"{key}.npy") as member:
                array = np.lib.format.read_array(member, allow_pickle=self._options.trusted)
            name, _, part = key.partition("/")
            if part:
                arrays.setdefault(name, {})[part] = array
            else:
                arrays[name] = _unboxed(array)
        return arrays


def _unboxed(array: np.ndarray) -> Any:
    """What ``np.savez`` made an object array of: a dict, a list of dicts, or one array per episode."""
    if array.dtype != object:
        return array
    if array.ndim == 0 or all(isinstance(row, Mapping) for row in array):
        return array.tolist()
    if array.ndim == 1 and not any(np.ndim(row) for row in array):
        return np.array(array.tolist())
    episodes = np.empty(len(array), dtype=object)
    for index, episode in enumerate(array):
        episodes[index] = episode.tolist() if getattr(episode, "dtype", None) == np.dtype(object) else episode
    return episodes
