"""What a set of demonstrations holds, as plain data and as text."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_sail.common.observations import has_images
from sb3_sail.demonstrations import DemonstrationError, Demonstrations
from sb3_sail.demonstrations.episode import count_rows, named_arrays
from sb3_sail.experiments.errors import UsageError
from sb3_sail.experiments.evaluation import format_mean, format_scores
from sb3_sail.experiments.run_folder import RunFolder
from sb3_sail.experiments.runtime import torch_threads
from sb3_sail.experiments.sources import episode_returns
from sb3_sail.experiments.tasks import Task
from sb3_sail.sail import SAIL

# Enough for a rough clone, and for its episodes to end. On images a moment's cloning teaches nothing.
TRIAL_UPDATES, TRIAL_ENVS, TRIAL_STEPS, TRIAL_IMAGE_STEPS = 1000, 16, 8192, 256


def describe(demonstrations: Demonstrations, task: Task | None = None, run: RunFolder | None = None) -> dict[str, Any]:
    """Summarise demonstrations, and refuse those that do not fit the task. A run has found that out already."""
    parts = arrays_by_name(demonstrations)
    notes, inferred = _oddities(demonstrations, parts), demonstrations.inferred
    if run is not None:
        inferred = next((row["inferred"] for row in reversed(run.evaluations()) if "inferred" in row), ())
    elif task is not None:
        with collecting_warnings(notes), closing(task.make_vec_env(TRIAL_ENVS, seed=0)) as env:
            warnings.filterwarnings("ignore", ".*actions never change")  # Among the notes already.
            inferred = _try_out(demonstrations, env)
    return {
        "episodes": len(demonstrations),
        "steps": demonstrations.n_steps,
        "terminated": sum(episode.terminated for episode in demonstrations),
        "lengths": [episode.n_steps for episode in demonstrations],
        "returns": episode_returns(demonstrations),
        "spaces": {name: _space_of(arrays) for name, arrays in parts.items()},
        "fits": None if task is None else task.env_id,
        "inferred": list(inferred),
        "warnings": notes,
    }


def _try_out(demonstrations: Demonstrations, env: VecEnv) -> tuple[str, ...]:
    """Take training's first steps, without any update, and return what they show."""
    env = BaseAlgorithm._wrap_env(env, verbose=0)
    space = env.observation_space
    arguments: dict[str, Any] = {"demonstrations": demonstrations, "keep_best": False, "seed": 0}
    n_updates, n_steps = (0, TRIAL_IMAGE_STEPS) if has_images(space) else (TRIAL_UPDATES, TRIAL_STEPS)
    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    with torch_threads(None, space):
        try:
            model = SAIL(policy, env, n_steps=1 + n_steps // env.num_envs, pretrain_steps=n_updates, **arguments)
        except DemonstrationError:
            raise
        except ValueError as error:
            raise UsageError(str(error)) from error
        return model.learn(n_steps, lambda *_: model.num_timesteps <= n_steps).inferred


def arrays_by_name(demonstrations: Demonstrations) -> dict[str, list[np.ndarray]]:
    """For each observation key and for the actions, one array an episode."""
    parts: dict[str, list[np.ndarray]] = {}
    for episode in demonstrations:
        for name, array in [*named_arrays(episode.observations), ("actions", episode.actions)]:
            if array is not None:
                parts.setdefault(name, []).append(array)
    return parts


def format_description(description: dict[str, Any]) -> str:
    """Lay out a summary for a terminal."""
    episodes, terminated = description["episodes"], description["terminated"]
    rows = [
        ("episodes", f"{episodes} ({terminated} terminated, {episodes - terminated} cut off)"),
        ("steps", f"{description['steps']:,}"),
        ("lengths", _spread(description["lengths"])),
        ("returns", "not stored" if description["returns"] is None else _spread(description["returns"])),
    ]
    for name, space in description["spaces"].items():
        rows.append((name, f"{tuple(space['shape'])} {space['dtype']}, from {space['min']:.4g} to {space['max']:.4g}"))
    if description["fits"]:
        rows.append(("fits", description["fits"]))
    rows += [("inferred", sentence) for sentence in description["inferred"]]
    for evaluation in description.get("evaluations", ()):
        rows.append((f"at {evaluation['steps']:,} steps", f"return {format_scores(evaluation)}"))
    rows += [("warning", note) for note in description["warnings"]]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {text}" for name, text in rows)


@contextmanager
def collecting_warnings(messages: list[str]) -> Iterator[None]:
    """Gather a block's warnings in place of showing them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    messages.extend(dict.fromkeys(str(warning.message) for warning in caught))


def _space_of(arrays: list[np.ndarray]) -> dict[str, Any]:
    return {
        "shape": list(arrays[0].shape[1:]),
        "dtype": str(arrays[0].dtype),
        "min": float(min(array.min() for array in arrays)),
        "max": float(max(array.max() for array in arrays)),
    }


def _oddities(demonstrations: Demonstrations, parts: dict[str, list[np.ndarray]]) -> list[str]:
    notes = []
    if not demonstrations.has_actions:
        notes.append("there are no actions, so nothing is cloned and the state term works alone")
    if unfinished := sum(count_rows(episode.observations) == episode.n_steps for episode in demonstrations):
        notes.append(f"the last observation is missing from {unfinished} episodes; the one before it stands in")
    for name, arrays in parts.items():
        if arrays[0].ndim > 2:
            continue
        constant = np.flatnonzero(np.all([(array == arrays[0][0]).all(axis=0) for array in arrays], axis=0))
        if len(constant):
            notes.append(f"{name} never change" + (f" in columns {constant.tolist()}" if arrays[0].ndim == 2 else ""))
    return notes


def _spread(values: list[float]) -> str:
    return f"mean {format_mean(values)}, from {min(values):.6g} to {max(values):.6g}"
