"""The package's own file format: a compressed npz that holds no pickles."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from sb3_sail.common.atomic import atomically
from sb3_sail.common.nested import map_arrays, take
from sb3_sail.demonstrations.episode import DemonstrationError, Episode, count_rows

VERSION_KEY = "sb3_sail_format"
VERSION = 1
# Fields of an episode that a file may lack.
_OPTIONAL = ("unsplit", "ordered", "shift", "ending_stated")


def write(episodes: Sequence[Episode], path: Path) -> None:
    """Write beside the target and rename, so that the path never holds half a file."""
    arrays = _pack(episodes)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path, uuid4().hex) as partial, partial.open("xb") as file:
        np.savez_compressed(file, **arrays)


def _pack(episodes: Sequence[Episode]) -> dict[str, Any]:
    arrays: dict[str, Any] = {
        VERSION_KEY: VERSION,
        "n_steps": [episode.n_steps for episode in episodes],
        "n_observations": [count_rows(episode.observations) for episode in episodes],
        "terminated": [episode.terminated for episode in episodes],
        "has_rewards": [episode.rewards is not None for episode in episodes],
        **{name: [getattr(episode, name) for episode in episodes] for name in _OPTIONAL},
    }
    observations = map_arrays(lambda *parts: np.concatenate(parts), *(episode.observations for episode in episodes))
    if isinstance(observations, dict):
        # Numbered, since not every key can be the name of a zip member.
        arrays["observation_keys"] = list(observations)
        arrays |= {f"observations_{index}": part for index, part in enumerate(observations.values())}
    else:
        arrays["observations"] = observations
    for name in ("actions", "rewards"):
        if parts := [getattr(episode, name) for episode in episodes if getattr(episode, name) is not None]:
            arrays[name] = np.concatenate(parts)
    return arrays


def unpack(arrays: Mapping[str, np.ndarray]) -> list[Episode]:
    """The episodes of a saved file, as views of its arrays."""
    version = int(arrays[VERSION_KEY])
    if version > VERSION:
        raise DemonstrationError(
            f"it has format version {version}, and this release reads up to version {VERSION}. Upgrade sb3-sail."
        )
    observations: Any
    if "observation_keys" in arrays:
        observations = {key: arrays[f"observations_{i}"] for i, key in enumerate(arrays["observation_keys"].tolist())}
    else:
        observations = arrays["observations"]
    actions, rewards = arrays.get("actions"), arrays.get("rewards")

    episodes: list[Episode] = []
    row = step = reward = 0
    columns = (arrays[name].tolist() for name in ("n_steps", "n_observations", "terminated", "has_rewards"))
    for n_steps, n_observations, terminated, has_rewards in zip(*columns, strict=True):
        episodes.append(
            Episode(
                take(observations, slice(row, row + n_observations)),
                None if actions is None else actions[step : step + n_steps],
                rewards[reward : reward + n_steps] if rewards is not None and has_rewards else None,
                terminated,
                n_steps,
                **{name: arrays[name][len(episodes)].item() for name in _OPTIONAL if name in arrays},
            )
        )
        row, step, reward = row + n_observations, step + n_steps, reward + n_steps * has_rewards
    return episodes
