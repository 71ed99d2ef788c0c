"""LeRobot's folders, v2.1 and v3.0: steps in Parquet files, cameras in those or in videos."""

import io
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.arrow import open_parquet, parquet_bytes, to_numpy
from sb3_sail.demonstrations.readers.options import ReadOptions, damaged, require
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
    features = {
        name: feature for name, feature in info["features"].items() if feature["dtype"] not in ("string", "language")
    }
    keys = {role: key for role, key in find_keys(features).items() if "observations" not in role}
    action_parts = [] if "actions" in keys else [name for name in features if name.startswith(("action.", "actions."))]
    taken = (*keys.values(), *action_parts, "timestamp", "index", "task_index")
    others = [name for name in features if name not in taken and not name.startswith("next.")]
    seen = options.chosen([name for name in others if name.startswith("observation")] or others)
    videos = [name for name in seen if features[name]["dtype"] == "video"]
    stored = [name for name in (*seen, *keys.values(), *action_parts) if name not in videos]

    files = sorted(folder.glob("data/**/[!.]*.parquet"), key=natural_order)
    n_rows = 0
    for path in files:
        with open_parquet(path) as file:
            n_rows += file.metadata.num_rows
            options.reserve(parquet_bytes(file, stored))
    if n_rows != info["total_frames"]:
        raise damaged(f"its data files have {n_rows:,} of the {info['total_frames']:,} steps that info.json counts")
    cameras = {name: features[name]["shape"] for name in seen if features[name]["dtype"] in ("video", "image")}
    options.reserve(sum(n_rows * int(np.prod(shape, dtype=object)) for shape in cameras.values()))
    if not n_rows:
        return []

    columns = _read_columns(files, stored, cameras, n_rows)
    for name in videos:
        if (features[name].get("info") or {}).get("video.is_depth_map"):
            raise DemonstrationError(
                f"{name!r} is a depth video, which is not read. Leave it out with observation_keys."
            )
        columns[name] = _read_videos(folder, info, name, columns["episode_index"], columns["frame_index"])
    arrays: dict[str, Any] = {role: columns[key] for role, key in keys.items()}
    for role in arrays.keys() & {"dones", "terminals", "timeouts"}:  # Recording may go on after a success.
        arrays[role] = arrays[role].ravel() * (np.diff(arrays["episode"].ravel(), append=-1) != 0)
    if action_parts:
        arrays["actions"] = np.column_stack([columns[name] for name in action_parts])
    # A feature of one number is stored without its axis.
    observations = {name: columns[name].reshape(n_rows, *columns[name].shape[1:] or (1,)) for name in seen}
    arrays["observations"] = observations if len(seen) != 1 or options.observation_keys else observations[seen[0]]
    if "actions" in arrays and arrays["actions"].ndim == 1 and arrays["actions"].dtype.kind == "f":
        arrays["actions"] = arrays["actions"][:, None]
    return [replace(episode, ordered=True) for episode in split(arrays)]


def _read_columns(files: list[Path], names: list[str], cameras: dict[str, Any], n_rows: int) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    start = 0
    for path in files:
        with open_parquet(path) as file:
            for batch in file.iter_batches(
                64 if cameras.keys() & names else _ROWS_PER_BATCH, columns=names, use_threads=False
            ):
                for name in names:
                    part = _images(batch[name], name, cameras[name]) if name in cameras else to_numpy(batch[name], name)
                    if name not in columns:
                        columns[name] = np.empty((n_rows, *part.shape[1:]), part.dtype)
                    # An integer column would swallow a missing value.
                    np.copyto(columns[name][start : start + len(part)], part, casting="same_kind")
                start += batch.num_rows
    return columns


def _images(cells: Any, name: str, shape: list[int]) -> np.ndarray:
    frames = []
    for encoded in cells.field("bytes").to_pylist():
        image = require("PIL.Image", _INSTALL).open(io.BytesIO(encoded), formats=("PNG", "JPEG", "TIFF"))
        _check_size(name, shape, image.height, image.width)
        frames.append(np.atleast_3d(image))
    return np.array(frames)


def _read_videos(folder: Path, info: dict, name: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """One camera's frame for each row. Each video is decoded once, though in v3.0 it holds many episodes."""
    av = require("av", _INSTALL)
    places = _video_places(folder, info, name)
    wanted: dict[str, dict[int, int]] = defaultdict(dict)
    for row, (episode, step) in enumerate(zip(episodes.ravel().tolist(), steps.ravel().tolist(), strict=True)):
        path, start = places[episode]
        wanted[path][round(start * info["fps"]) + step] = row

    frames = None
    for path, rows in wanted.items():
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise DemonstrationError(f"the video {path} lies outside the folder, and is not read.")
        # As MP4 alone: a playlist could name other files.
        with (folder / path).open("rb") as file, av.open(file, format="mp4") as video:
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


def _video_places(folder: Path, info: dict, name: str) -> dict[int, tuple[str, float]]:
    """Each episode's video, and the second at which it starts there."""
    template = info["video_path"]
    if info["codebase_version"].startswith("v2."):
        lines = (folder / "meta" / "episodes.jsonl").read_bytes().split(b"\n")
        numbers = [json.loads(line)["episode_index"] for line in lines if line.strip()]
        size = info["chunks_size"]
        return {n: (template.format(video_key=name, episode_chunk=n // size, episode_index=n), 0) for n in numbers}
    columns = ["episode_index", *(f"videos/{name}/{part}" for part in ("chunk_index", "file_index", "from_timestamp"))]
    places = {}
    for path in folder.glob("meta/episodes/**/[!.]*.parquet"):
        with open_parquet(path) as file:
            table = file.read(columns).to_pydict()
        for episode, chunk, number, start in zip(*(table[column] for column in columns), strict=True):
            places[episode] = (template.format(video_key=name, chunk_index=chunk, file_index=number), start)
    return places


def _check_size(name: str, shape: list[int], height: int, width: int) -> None:
    # The size limit was checked against the declared shape.
    if [height, width] not in (shape[:2], shape[1:]):
        raise DemonstrationError(f"the frames of {name!r} are {height} x {width}, but info.json gives them {shape}.")
