"""NumPy's files. Sizes and pickles are told from the headers, before anything is unpacked."""

import zipfile
from collections.abc import Collection
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from sb3_sail.demonstrations import storage
from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.options import ReadOptions, damaged
from sb3_sail.demonstrations.splitting import split
from sb3_sail.demonstrations.vocabulary import choose_keys

TORCH_FILE = (
    "it was written by torch.save, and is not read. Load it with: "
    "data = torch.load(path, map_location='cpu'); Demonstrations.load(data)"
)


def read_npz(path: Path, options: ReadOptions) -> list[Episode]:
    with zipfile.ZipFile(path) as file:
        names = dict.fromkeys(name[:-4].partition("/")[0] for name in file.namelist() if name.endswith(".npy"))
        if not names and "policy.pth" in file.namelist():
            raise DemonstrationError("it is a trained model. Record its episodes with Demonstrations.record.")
        if not names:
            refuse_other_stores(file.namelist())
        if storage.VERSION_KEY in names:
            return storage.unpack(_unpack(file, names, options))
        keys = choose_keys(names)
        is_imitation = names.keys() >= {"obs", "acts", "indices", "terminal"}
        stored = _unpack(file, [*keys.values(), *["indices"] * is_imitation], options)
    arrays = {role: stored[key] for role, key in keys.items()}
    if is_imitation:
        arrays["lengths"] = np.diff(stored["indices"], prepend=0, append=len(stored["acts"]))
    episodes = split(arrays)
    if "episode_returns" in names and "episode_starts" in keys and not keys.keys() & {"terminals", "dones"}:
        # Stable-Baselines 2 keeps whole episodes only. Those at the time limit are told apart by the environment.
        return [replace(episode, terminated=True) for episode in episodes]
    return episodes


def refuse_other_stores(names: Collection[str]) -> None:
    """Name the library that reads a folder or an archive with those members, if it is a known one."""
    members = {name.rpartition("/")[2] for name in names}
    if members & {".zgroup", ".zarray", "zarr.json"}:
        raise DemonstrationError(
            "it is a Zarr store, which is not read. For Diffusion Policy's layout, load it with: "
            "z = zarr.open(path, mode='r'), or with zarr.storage.ZipStore(path) in place of a zip's path; "
            "Demonstrations.load(dict(observations=z['data/state'][:], actions=z['data/action'][:], "
            "episode_ends=z['meta/episode_ends'][:]))"
        )
    if "data.pkl" in members:
        raise DemonstrationError(TORCH_FILE)


def load_npy(path: Path, options: ReadOptions) -> Any:
    with path.open("rb") as file:
        _admit(file, path.stat().st_size, path.name, options)
        file.seek(0)
        return _read(file, options)


def _unpack(file: zipfile.ZipFile, keys: Collection[str], options: ReadOptions) -> dict[str, Any]:
    """The arrays under those keys. Names such as ``observations/image`` make a dict."""
    members = {info.filename.removesuffix(".npy"): info for info in file.infolist()}
    members = {name: info for name, info in members.items() if name.partition("/")[0] in keys}
    for name, info in members.items():
        with file.open(info) as member:
            _admit(member, info.file_size, name, options)
    arrays: dict[str, Any] = {}
    for name, info in members.items():
        key, _, part = name.partition("/")
        with file.open(info) as member:
            (arrays.setdefault(key, {}) if part else arrays)[part or key] = _read(member, options)
    return arrays


def _admit(file: IO[bytes], n_stored: int, name: str, options: ReadOptions) -> None:
    npy = np.lib.format
    try:
        shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0)(
            file
        )
    except ValueError as error:
        raise damaged(error) from error
    n_declared = prod(shape) * dtype.itemsize
    options.reserve(max(n_declared, n_stored))
    if dtype.hasobject:
        options.require_trust(f"the array {name!r} holds pickled objects")
    elif n_declared > n_stored:
        raise damaged(f"{name} has {n_stored:,} of its {n_declared:,} bytes")


def _read(file: IO[bytes], options: ReadOptions) -> Any:
    array = np.lib.format.read_array(file, allow_pickle=options.trusted)
    # NumPy stores a dict as an array with no axes.
    return array.item() if array.dtype == object and array.ndim == 0 else array
