"""One reader per format, and the choice between them. A reader only turns its format into episodes."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.hdf5 import read_hdf5
from sb3_sail.demonstrations.readers.imitation import is_imitation_folder, read_arrow, read_trajectory
from sb3_sail.demonstrations.readers.minari import is_minari_folder, is_minari_id, read_minari, read_minari_dataset
from sb3_sail.demonstrations.readers.named_arrays import read_dict
from sb3_sail.demonstrations.readers.npz import read_npz
from sb3_sail.demonstrations.readers.options import ReadOptions
from sb3_sail.demonstrations.readers.pickles import unpickle
from sb3_sail.demonstrations.readers.replay_buffer import read_replay_buffer
from sb3_sail.demonstrations.readers.table_files import read_csv, read_data_frame, read_parquet

Reader = Callable[[Path, ReadOptions], list[Episode]]

_BUNDLED = Path(__file__).parent.parent / "bundled"


def list_sources(source: Any) -> list[Any]:
    """Open up lists and plain folders. What is left are paths, Minari ids, and objects in memory."""
    if isinstance(source, str | os.PathLike):
        return _list_paths(os.fspath(source))
    if _object_reader(source) is not None:
        return [source]
    if isinstance(source, np.ndarray | int | float | np.generic):
        raise DemonstrationError("bare numbers do not say what they are. Pass them to Demonstrations.from_arrays.")
    if isinstance(source, bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        raise DemonstrationError(
            f"an object of type {type(source).__name__} cannot be read. "
            "Give a path, a dict of arrays, a list of episodes, a Minari dataset or a replay buffer."
        )
    return [part for item in source for part in list_sources(item)]


def read(source: Any, options: ReadOptions) -> list[Episode]:
    """The episodes of one item of ``list_sources``."""
    if not isinstance(source, str | Path):
        reader = _object_reader(source)
        assert reader is not None
        return reader(source, options)
    try:
        if isinstance(source, str):
            return read_minari(source, options)
        return _file_reader(source)(source, options)
    except (DemonstrationError, MemoryError, Warning):
        raise
    except PermissionError as error:
        raise DemonstrationError("there is no permission to read it. Check its owner and mode.") from error
    except Exception as error:
        # Each library meets a broken file with errors of its own, and documents few of them.
        raise DemonstrationError(
            f"the file is damaged or incomplete ({type(error).__name__}: {' '.join(str(error).split())}). "
            "Copy, download or save it again."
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
    if not os.path.isdir(path) or is_minari_folder(path):
        return [path]
    found = [entry for entry in sorted(path.iterdir(), key=_natural_order) if _holds_demonstrations(entry)]
    if not found:
        raise DemonstrationError(f"the folder {path} holds no demonstrations. {_KNOWN_FORMATS}")
    return [part for entry in found for part in _list_paths(str(entry))]


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]


def _holds_demonstrations(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    return is_minari_folder(path) or is_imitation_folder(path) if path.is_dir() else path.suffix.lower() in _BY_SUFFIX


def _file_reader(path: Path) -> Reader:
    if path.is_dir():
        return read_minari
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
    if suffix not in _BY_SUFFIX:
        raise DemonstrationError(f"the suffix {suffix!r} is not that of a known format. {_KNOWN_FORMATS}")
    return _BY_SUFFIX[suffix]


def _object_reader(source: Any) -> Callable[[Any, ReadOptions], list[Episode]] | None:
    if isinstance(source, Episode):
        return lambda episode, _: [episode]
    if isinstance(source, Mapping):
        return lambda arrays, _: read_dict(arrays)
    if _is_a(source, "pandas", "DataFrame"):
        return read_data_frame
    if _is_a(source, "minari", "MinariDataset"):
        return read_minari_dataset
    if _is_a(source, "stable_baselines3.common.buffers", "ReplayBuffer"):
        return lambda buffer, _: read_replay_buffer(buffer)
    if hasattr(source, "obs") and hasattr(source, "acts"):
        return lambda trajectory, _: read_trajectory(trajectory)
    return None


def _is_a(source: Any, module: str, class_name: str) -> bool:
    # An instance cannot exist unless its library has been imported, so nothing needs importing here.
    return isinstance(source, getattr(sys.modules.get(module), class_name, ()))


def _read_pickle(path: Path, options: ReadOptions) -> list[Episode]:
    return [episode for part in list_sources(unpickle(path, options)) for episode in read(part, options)]


_BY_SUFFIX: dict[str, Reader] = {
    ".npz": read_npz,
    ".hdf5": read_hdf5,
    ".h5": read_hdf5,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".pkl": _read_pickle,
    ".pickle": _read_pickle,
}
_KNOWN_FORMATS = f"Give files that end in {', '.join(_BY_SUFFIX)}, or the folder of a Minari or imitation dataset."
