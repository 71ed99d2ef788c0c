"""LeRobot's folders, v2.1 and v3.0: steps in Parquet files, cameras in those or in videos."""

import io
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, Episode, noted
from sb3_sail.demonstrations.readers.arrow import open_parquet, parquet_bytes, to_numpy
from sb3_sail.demonstrations.readers.options import ReadOptions, damaged, is_damage, require
from sb3_sail.demonstrations.splitting import split
from sb3_sail.demonstrations.vocabulary import find_keys, natural_order

_INSTALL = "pyarrow av pillow"
_ROWS_PER_BATCH = 4096


def is_lerobot_folder(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file()


def read_lerobot(folder: Path, options: ReadOptions) -> list[Episode]:
    info = json.loads((folder / "meta" / "info.json").read_bytes())
    if not str(version := info.get("codebase_version")).startswith(("v2.", "v3.")):
        raise DemonstrationError(f"it has LeRobot's format {version}. Convert it to v2.1 or v3.0 with LeRobot.")
    features, listed = info["features"], _listed_episodes(folder, info)
    seen = _observations(features, options)
    videos = {name: _video_places(info, listed, name) for name in seen if features[name]["dtype"] == "video"}
    for name in videos:
        details = (features[name].get("info") or {}) | (features[name].get("video_info") or {})
        if details.get("is_depth_map") or details.get("video.is_depth_map"):
            raise DemonstrationError(
                f"{name!r} is a depth video, which is not read. Leave it out with observation_keys."
            )

    files = sorted(folder.glob("data/**/[!.]*.parquet"), key=natural_order)
    numbers, counts = np.unique(_episode_of_rows(files, options), return_counts=True)
    stored = dict(zip(numbers.tolist(), counts.tolist(), strict=True))
    # A download of some episodes has whole files of steps, but only the videos of those episodes.
    whole = [
        number
        for number in stored
        if not listed or (number in listed and all((folder / video[number][0]).exists() for video in videos.values()))
    ]
    for number in whole:
        if stored[number] != (length := listed.get(number, {}).get("length", stored[number])):
            raise damaged(f"its data files have {stored[number]:,} of the {length:,} steps of episode {number}")
    notes = []
    listing = "meta/episodes.jsonl" if version.startswith("v2.") else "meta/episodes"
    if unlisted := sorted(stored.keys() - listed.keys()) if listed else []:
        notes.append(f"LeRobot's episodes {_some(unlisted)} are not in {listing}, and were left out")
    if absent := sorted(listed.keys() - set(whole)):
        notes.append(f"LeRobot's episodes {_some(absent)} have not been downloaded in full, and were left out")
    if not whole and absent:
        raise damaged(f"no episode has both its data file and its videos {list(videos)}")
    if not notes and not any("length" in entry for entry in listed.values()) and sum(counts) != info["total_frames"]:
        raise damaged(
            f"its data files have {sum(counts):,} of the {info['total_frames']:,} steps that info.json counts"
        )
    for note in notes:
        warnings.warn(f"{folder}: {note}.", stacklevel=2)

    columns = _read_columns(files, features, seen, sum(stored[number] for number in whole), options, whole)
    for name, places in videos.items() if columns else ():
        columns[name] = _read_videos(folder, info, name, places, columns["episode_index"], columns["frame_index"])
    return [noted(episode, *notes) for episode in _episodes(columns, features, seen, options)]


def read_lerobot_file(path: Path, options: ReadOptions) -> list[Episode]:
    """A data file without its folder. Its first row stands in for the list of features."""
    with open_parquet(path) as file:
        n_rows = file.metadata.num_rows
        first = next(file.iter_batches(1, use_threads=False)).to_pylist()[0]
    features: dict[str, dict] = {}
    for name, cell in first.items():
        if isinstance(cell, dict) and cell.get("bytes"):
            image = _open_image(cell["bytes"])
            features[name] = {"dtype": "image", "shape": [image.height, image.width, len(image.getbands())]}
        elif np.asarray(cell).dtype.kind in "biuf":
            features[name] = {"dtype": "number"}
    seen = _observations(features, options)
    return _episodes(_read_columns([path], features, seen, n_rows, options), features, seen, options)


def _some(numbers: list[int]) -> str:
    return str(numbers) if len(numbers) <= 10 else f"{numbers[:10]} and {len(numbers) - 10} more"


def _listed_episodes(folder: Path, info: dict) -> dict[int, dict[str, Any]]:
    """The entry of each episode in the metadata, by its number."""
    entries = []
    if info["codebase_version"].startswith("v2.") and (path := folder / "meta" / "episodes.jsonl").exists():
        entries += [json.loads(line) for line in path.read_bytes().split(b"\n") if line.strip()]
    for path in folder.glob("meta/episodes/**/[!.]*.parquet"):
        with _naming(path), open_parquet(path) as file:
            entries += file.read([name for name in file.schema_arrow.names if not name.startswith("stats")]).to_pylist()
    return {entry["episode_index"]: entry for entry in entries}


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Say which of the folder's many files is the damaged one."""
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise
        raise DemonstrationError(
            f"{'/'.join(path.parts[-3:])} is damaged or incomplete, as when a recording is interrupted. "
            "Copy or download it again. If it holds steps or frames, move it away to read the other episodes."
        ) from error


def _episode_of_rows(files: list[Path], options: ReadOptions) -> np.ndarray:
    parts = [np.zeros(0, np.int64)]
    for path in files:
        with _naming(path), open_parquet(path) as file:
            options.reserve(parquet_bytes(file, ["episode_index"]))
            column = file.read(["episode_index"], use_threads=False)["episode_index"]
            parts.append(to_numpy(column.combine_chunks(), "episode_index").ravel())
    return np.concatenate(parts)


def _roles(features: dict[str, dict]) -> tuple[dict[str, str], list[str]]:
    """The feature of each role but the observations, and the parts of an action that is stored in several."""
    numeric = [name for name in features if features[name]["dtype"] not in ("string", "language", "image", "video")]
    keys = {role: key for role, key in find_keys(numeric).items() if "observations" not in role}
    return keys, [] if "actions" in keys else [name for name in numeric if name.startswith(("action.", "actions."))]


def _observations(features: dict[str, dict], options: ReadOptions) -> list[str]:
    keys, action_parts = _roles(features)
    taken = (*keys.values(), *action_parts, "timestamp", "index", "task_index")
    others = [name for name in features if name not in taken and not name.startswith("next.")]
    others = [name for name in others if features[name]["dtype"] not in ("string", "language")]
    return options.chosen([name for name in others if name.startswith("observation")] or others)


def _episodes(columns: dict[str, np.ndarray], features: dict, seen: list[str], options: ReadOptions) -> list[Episode]:
    if not columns:
        return []
    keys, action_parts = _roles(features)
    arrays: dict[str, Any] = {role: columns[key] for role, key in keys.items()}
    for role in arrays.keys() & {"dones", "terminals", "timeouts"}:  # Recording may go on after a success.
        arrays[role] = arrays[role].ravel() * (np.diff(arrays["episode"].ravel(), append=-1) != 0)
    if action_parts:
        arrays["actions"] = np.column_stack([columns[name] for name in action_parts])
    # A feature of one number is stored without its axis.
    observations = {name: columns[name][:, None] if columns[name].ndim == 1 else columns[name] for name in seen}
    arrays["observations"] = observations if len(seen) != 1 or options.observation_keys else observations[seen[0]]
    if "actions" in arrays and arrays["actions"].ndim == 1 and arrays["actions"].dtype.kind == "f":
        arrays["actions"] = arrays["actions"][:, None]
    return [replace(episode, ordered=True) for episode in split(arrays)]


def _read_columns(
    files: list[Path],
    features: dict[str, dict],
    seen: list[str],
    n_rows: int,
    options: ReadOptions,
    episodes: list[int] | None = None,
) -> dict[str, np.ndarray]:
    """The rows of those episodes, or of all, for each feature that is wanted and is no video."""
    keys, action_parts = _roles(features)
    names = [name for name in (*seen, *keys.values(), *action_parts) if features[name]["dtype"] != "video"]
    cameras = {name: features[name]["shape"] for name in seen if features[name]["dtype"] in ("video", "image")}
    options.reserve(sum(n_rows * int(np.prod(shape, dtype=object)) for shape in cameras.values()))
    for path in files:
        with open_parquet(path) as file:
            options.reserve(parquet_bytes(file, set(names) - {"episode_index"}))

    columns: dict[str, np.ndarray] = {}
    start = 0
    for path in files:
        with open_parquet(path) as file:
            for batch in file.iter_batches(
                64 if cameras.keys() & names else _ROWS_PER_BATCH, columns=names, use_threads=False
            ):
                if episodes is not None:
                    batch = batch.filter(np.isin(to_numpy(batch["episode_index"], "episode_index").ravel(), episodes))
                for name in names if batch.num_rows else ():
                    part = _images(batch[name], name, cameras[name]) if name in cameras else to_numpy(batch[name], name)
                    if name not in columns:
                        columns[name] = np.empty((n_rows, *part.shape[1:]), part.dtype)
                    # An integer column would swallow a missing value.
                    np.copyto(columns[name][start : start + len(part)], part, casting="same_kind")
                start += batch.num_rows
    return columns


def _open_image(encoded: bytes) -> Any:
    return require("PIL.Image", _INSTALL).open(io.BytesIO(encoded), formats=("PNG", "JPEG", "TIFF"))


def _images(cells: Any, name: str, shape: list[int]) -> np.ndarray:
    frames = []
    for image in map(_open_image, cells.field("bytes").to_pylist()):
        _check_size(name, shape, image.height, image.width)
        frames.append(np.atleast_3d(image))
    return np.array(frames)


def _read_videos(
    folder: Path, info: dict, name: str, places: dict[int, tuple[str, float]], episodes: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """One camera's frame for each row. Each video is decoded once, though in v3.0 it holds many episodes."""
    av = require("av", _INSTALL)
    wanted: dict[str, dict[int, int]] = defaultdict(dict)
    for row, (episode, step) in enumerate(zip(episodes.ravel().tolist(), steps.ravel().tolist(), strict=True)):
        path, start = places[episode]
        wanted[path][round(start * info["fps"]) + step] = row

    frames = None
    for path, rows in wanted.items():
        # As MP4 alone: a playlist could name other files.
        with _naming(folder / path), (folder / path).open("rb") as file, av.open(file, format="mp4") as video:
            for frame in video.decode(video=0):
                if (at := rows.pop(round(frame.time * info["fps"]), None)) is not None:
                    _check_size(name, info["features"][name]["shape"], frame.height, frame.width)
                    if frames is None:
                        frames = np.zeros((len(steps), frame.height, frame.width, 3), np.uint8)
                    frames[at] = frame.to_ndarray(format="rgb24")
                if not rows:
                    break
        if rows:
            raise damaged(f"{path} lacks {len(rows)} frames")
    assert frames is not None
    return frames


def _video_places(info: dict, listed: dict[int, dict], name: str) -> dict[int, tuple[str, float]]:
    """Each episode's video, and the second at which it starts there."""
    if not listed:
        raise damaged("the folder meta lists no episodes, so their videos cannot be found")
    places: dict[int, tuple[str, float]] = {}
    for number, entry in listed.items():
        if info["codebase_version"].startswith("v2."):
            fields, start = {"episode_chunk": number // info["chunks_size"], "episode_index": number}, 0
        else:
            fields = {field: entry[f"videos/{name}/{field}"] for field in ("chunk_index", "file_index")}
            start = entry[f"videos/{name}/from_timestamp"]
        path = info["video_path"].format(video_key=name, **fields)
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise DemonstrationError(f"the video {path} lies outside the folder, and is not read.")
        places[number] = path, start
    return places


def _check_size(name: str, shape: list[int], height: int, width: int) -> None:
    # The size limit was checked against the declared shape.
    if [height, width] not in (shape[:2], shape[1:]):
        raise DemonstrationError(f"the frames of {name!r} are {height} x {width}, but info.json gives them {shape}.")
