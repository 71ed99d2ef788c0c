"""The imitation library's Arrow files and objects. Their ``infos`` hold jsonpickle, and are never decoded."""

from pathlib import Path
from typing import Any

import numpy as np

from sb3_sail.demonstrations.episode import DemonstrationError, Episode
from sb3_sail.demonstrations.readers.options import ReadOptions, require
from sb3_sail.demonstrations.splitting import split_steps


def is_imitation_folder(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def read_arrow(path: Path, options: ReadOptions) -> list[Episode]:
    """An Arrow IPC stream with one row per episode."""
    pa = require("pyarrow", "pyarrow")
    options.reserve(path.stat().st_size)
    with pa.OSFile(str(path)) as file, pa.ipc.open_stream(file) as stream:
        names = stream.schema.names
        if not {"obs", "acts", "terminal"} <= set(names):
            raise DemonstrationError(
                f"found the columns {names}, but expected imitation's 'obs', 'acts' and 'terminal'. "
                "Save a table with one row per step as Parquet or CSV."
            )
        return [
            Episode(
                _as_array(batch["obs"][row].values, pa),
                _as_array(batch["acts"][row].values, pa),
                _as_array(batch["rews"][row].values, pa) if "rews" in names else None,
                batch["terminal"][row].as_py(),
            )
            for batch in stream
            for row in range(batch.num_rows)
        ]


def _as_array(values: Any, pa: Any) -> np.ndarray:
    shape = [len(values)]
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = values.value_lengths().unique().to_pylist()
        if len(lengths) > 1:
            raise DemonstrationError(f"the steps of an episode have the lengths {lengths}. Give all steps one shape.")
        shape += lengths
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def read_trajectory(trajectory: Any) -> list[Episode]:
    """A ``Trajectory`` or ``Transitions``, with or without rewards."""
    observations, rewards = _unwrapped(trajectory.obs), getattr(trajectory, "rews", None)
    if not hasattr(trajectory, "next_obs"):
        return [Episode(observations, trajectory.acts, rewards, getattr(trajectory, "terminal", False))]
    return split_steps(
        observations,
        trajectory.acts,
        rewards=rewards,
        next_observations=_unwrapped(trajectory.next_obs),
        terminals=getattr(trajectory, "dones", None),
    )


def _unwrapped(observations: Any) -> Any:
    # imitation's DictObs has items, but is not a Mapping.
    return dict(observations.items()) if hasattr(observations, "items") else observations
