"""One reader per format, and the choice between them. A reader only finds its format's arrays for the splitter."""

import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, Episode, by_key
from sb3_sail.demonstrations.nesting import are_steps, as_dict, episodes_in
from sb3_sail.demonstrations.readers.arrow import imitation_files, is_imitation_folder, read_arrow
from sb3_sail.demonstrations.readers.hdf5 import read_hdf5
from sb3_sail.demonstrations.readers.lerobot import is_lerobot_folder, read_lerobot
from sb3_sail.demonstrations.readers.minari import is_minari_folder, is_minari_id, read_minari, read_minari_dataset
from sb3_sail.demonstrations.readers.numpy_files import TORCH_FILE, load_npy, read_npz, refuse_other_stores
from sb3_sail.demonstrations.readers.options import ReadOptions, damaged, is_a, is_damage
from sb3_sail.demonstrations.readers.replay_buffer import read_replay_buffer
from sb3_sail.demonstrations.readers.table_files import read_csv, read_data_frame, read_parquet
from sb3_sail.demonstrations.splitting import split
from sb3_sail.demonstrations.vocabulary import NAMES, choose_keys, find_keys, natural_order

Reader = Callable[[Any, ReadOptions], list[Episode]]

_BUNDLED = Path(__file__).parent.parent / "bundled"
_OLD_TORCH_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


class _Listed(dict):
    """A dict of arrays that came in a list, and so most likely is one episode."""


def list_sources(source: Any, is_nested: bool = False) -> list[Any]:
    """Open up lists, dicts and plain folders. What is left are paths, Minari ids, and objects in memory."""
    if isinstance(source, str | os.PathLike):
        return _list_paths(os.fspath(source))
    if isinstance(source, Mapping):
        if members := episodes_in(source):
            return [part for member in members for part in list_sources(member, is_nested or len(members) > 1)]
        return [_Listed(source) if is_nested else source]
    if _object_reader(source) is not None:
        return [source]
    if isinstance(source, np.ndarray | int | float | np.generic) and np.asarray(source).dtype != object:
        raise DemonstrationError(
            f"a bare array of shape {np.shape(source)} does not say which columns are what. "
            "Pass its parts to Demonstrations.from_arrays, or give a list of episodes as dicts of arrays."
        )
    if isinstance(source, bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        raise DemonstrationError(
            f"an object of type {type(source).__name__} cannot be read. "
            "Give a path, a dict of arrays, a list of episodes, a Minari dataset or a replay buffer."
        )
    items = [item if _object_reader(item) else as_dict(item) for item in source]
    if are_steps(items):
        return list_sources(by_key(items), is_nested)
    return [part for item in items for part in list_sources(item, is_nested=True)]


def read(source: Any, options: ReadOptions) -> list[Episode]:
    """The episodes of one item of ``list_sources``."""
    try:
        reader = _file_reader(source) if isinstance(source, str | Path) else _object_reader(source)
        assert reader is not None
        if options.mask is not None and reader is not read_hdf5:
            raise DemonstrationError("only robomimic's HDF5 files have masks. Leave the mask out.")
        return reader(source, options)
    except (DemonstrationError, MemoryError, Warning):
        raise
    except PermissionError as error:
        raise DemonstrationError("there is no permission to read it. Check its owner and mode.") from error
    except Exception as error:
        if is_damage(error):
            raise damaged(error) from error
        raise DemonstrationError(
            f"the reader failed on it ({type(error).__name__}: {error}). It may be valid, but laid out in a way that "
            "is not known here. Read it yourself, and pass the arrays to Demonstrations.from_arrays."
        ) from error


def _list_paths(name: str) -> list[Any]:
    if name.startswith("bundled:"):
        bundled = {f"bundled:{path.stem}": path for path in sorted(_BUNDLED.glob("*.npz"))}
        if name not in bundled:
            raise DemonstrationError(f"no such demonstration comes with the package. Choose from {list(bundled)}.")
        return [bundled[name]]
    if not name:
        raise DemonstrationError("the path is empty. Name a file or a folder.")
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path) and is_minari_id(name):
        return [name]
    if not os.path.isdir(path) or is_minari_folder(path) or is_lerobot_folder(path):
        return [path]
    if is_imitation_folder(path):
        return imitation_files(path)
    refuse_other_stores([entry.name for entry in path.iterdir() if entry.suffix != ".pkl"])
    found = [entry for entry in sorted(path.iterdir(), key=natural_order) if _holds_demonstrations(entry)]
    # A dataset from the Hugging Face Hub keeps its Parquet files there.
    found = found or sorted(path.glob("data/**/[!.]*.parquet"), key=natural_order)
    # These are refused by name.
    found = found or sorted([*path.glob("*.pt"), *path.glob("*.zarr*")])
    if not found:
        raise DemonstrationError(f"the folder {path} holds no demonstrations. {_KNOWN_FORMATS}")
    return [part for entry in found for part in _list_paths(str(entry))]


def _holds_demonstrations(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    if path.is_dir():
        return is_minari_folder(path) or is_imitation_folder(path) or is_lerobot_folder(path)
    # In a folder, an .npy file is more often a part of something else.
    return path.suffix.lower() in _BY_SUFFIX.keys() - {".npy"}


def _file_reader(path: str | Path) -> Reader:
    if isinstance(path, str) or path.is_dir():
        return read_lerobot if is_lerobot_folder(Path(path)) else read_minari
    if not path.is_file():
        raise DemonstrationError("there is no such file or folder. Check the path.")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise DemonstrationError("the file is empty, so there are no steps. Copy, download or save it again.")
    if start.startswith(b"version https://git-lfs"):
        raise DemonstrationError("it is a Git LFS pointer, not the data. Fetch the data with: git lfs pull")
    suffix = path.suffix.lower()
    # `save` writes an archive under any name.
    if start.startswith(b"PK") and suffix not in (".xlsx", ".ods"):
        return read_npz
    if start[2:].startswith(_OLD_TORCH_MAGIC):
        raise DemonstrationError(TORCH_FILE)
    if suffix not in _BY_SUFFIX:
        raise DemonstrationError(f"the suffix {suffix!r} is not that of a known format. {_KNOWN_FORMATS}")
    return _BY_SUFFIX[suffix]


def _object_reader(source: Any) -> Reader | None:
    if isinstance(source, Episode):
        return lambda episode, _: [episode]
    if isinstance(source, Mapping):
        return _read_dict
    if is_a(source, "pandas", "DataFrame"):
        return read_data_frame
    if is_a(source, "minari", "MinariDataset"):
        return read_minari_dataset
    if is_a(source, "stable_baselines3.common.buffers", "ReplayBuffer"):
        return lambda buffer, _: read_replay_buffer(buffer)
    if (hasattr(source, "obs") and hasattr(source, "acts")) or is_a(source, "minari", "EpisodeData"):
        return _read_attributes
    return None


def _read_dict(source: Mapping[str, Any], options: ReadOptions) -> list[Episode]:
    arrays = {role: source[key] for role, key in choose_keys(source).items() if source[key] is not None}
    return split(arrays, "likely one" if isinstance(source, _Listed) or len(arrays) == 1 else "any")


def _read_attributes(source: Any, options: ReadOptions) -> list[Episode]:
    """imitation's ``Trajectory`` and ``Transitions``, and Minari's ``EpisodeData``."""
    keys = find_keys([name for names in NAMES.values() for name in names if hasattr(source, name)])
    arrays = {role: getattr(source, key) for role, key in keys.items()}
    # imitation's DictObs has items, but is not a Mapping.
    arrays |= {role: dict(values.items()) for role, values in arrays.items() if hasattr(values, "items")}
    return split(arrays, "any" if "next_observations" in arrays else "one")


def _read_pickle(path: Path, options: ReadOptions) -> list[Episode]:
    try:
        if path.suffix.lower() == ".npy":
            content = load_npy(path, options)
        else:
            options.require_trust("it is a pickle")
            options.reserve(path.stat().st_size)
            with path.open("rb") as file:
                content = pickle.load(file)
    except ImportError as error:
        raise DemonstrationError(
            f"the pickle needs the module {error.name}. Install it, or save the arrays as npz where it is."
        ) from error
    return [episode for part in list_sources(content) for episode in read(part, options)]


_BY_SUFFIX: dict[str, Reader] = {
    ".npz": read_npz,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    **dict.fromkeys((".hdf5", ".h5"), read_hdf5),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    **dict.fromkeys((".pkl", ".pickle", ".npy"), _read_pickle),
}
_KNOWN_FORMATS = f"Give files that end in {', '.join(_BY_SUFFIX)}, or a Minari, LeRobot or imitation folder."
