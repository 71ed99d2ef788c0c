"""What must hold of any demonstrations, whatever the format and the environment."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sb3_sail.common.nested import map_arrays
from sb3_sail.demonstrations.boundaries import unmarked_resets
from sb3_sail.demonstrations.episode import (
    DemonstrationError,
    Episode,
    count_rows,
    named_arrays,
    row_shapes,
    without_ones,
)
from sb3_sail.demonstrations.splitting import RESET_ROW

NO_STEPS = "there are no steps. Record at least one episode."
HOW_TO_FLATTEN = (
    "Wrap the environment in gymnasium.wrappers.FlattenObservation, and pass the observation space it had before "
    "as Demonstrations.load(source, flatten=space)."
)


def check_episode(episode: Episode, place: str) -> None:
    """Refuse an episode that is empty, uneven, or holds anything but finite numbers."""
    observations = episode.observations
    if isinstance(observations, dict) and any(isinstance(part, dict) for part in observations.values()):
        raise DemonstrationError(f"the observations are a nested Dict, which SB3 does not take. {HOW_TO_FLATTEN}")
    if episode.n_steps < 1:
        raise DemonstrationError(f"there are no steps in {place}. Leave it out.")

    arrays = dict(named_arrays(observations))
    n_observations = count_rows(observations)
    if any(len(array) != n_observations for array in arrays.values()):
        counts = ", ".join(f"{len(array)} {name}" for name, array in arrays.items())
        raise DemonstrationError(f"{place} has {counts}. Give every key the same number of rows.")
    if n_observations - episode.n_steps not in (0, 1):
        unit = "steps" if episode.actions is None else "actions"
        raise DemonstrationError(
            f"{place} has {n_observations} observations against {episode.n_steps} {unit}. "
            "Give one observation per step, and optionally the last one."
        )
    for name, array in (("actions", episode.actions), ("rewards", episode.rewards)):
        if array is None:
            continue
        if len(array) != episode.n_steps:
            raise DemonstrationError(
                f"{place} has {episode.n_steps} steps against {len(array)} {name}. Give one per step."
            )
        arrays[name] = array
    for name, array in arrays.items():
        _check_numbers(array, name, place)


def _check_numbers(array: np.ndarray, name: str, place: str) -> None:
    if array.dtype.kind not in "biuf":
        raise DemonstrationError(
            f"the {name} of {place} are not real numbers but {array.dtype}. Convert them to numbers."
        )
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        position = tuple(np.argwhere(~np.isfinite(array))[0])
        raise DemonstrationError(
            f"{'NaN' if np.isnan(array[position]) else 'infinity'} in the {name}, at step {position[0]} of {place} "
            "(counted from 0). Mend that step, or leave the episode out."
        )


def warn_of_dummy_actions(episodes: Sequence[Episode], name: str) -> None:
    """Where only the actions hint at a row for the reset, that is too little to move them unasked."""

    def is_suspect(episode: Episode) -> bool:
        actions = episode.actions
        if actions is None or episode.shift or actions[0].any() or count_rows(episode.observations) > len(actions):
            return False
        return bool((actions % 1).any() and actions[1:].reshape(len(actions) - 1, -1).any(axis=1).all())

    if 0 < (n_moved := sum(RESET_ROW in episode.inferred for episode in episodes)) < len(episodes):
        warnings.warn(
            f"{name}: {n_moved} of the {len(episodes)} episodes begin with a dummy action, so their actions were moved "
            "by a row. If the others were recorded in the same way, load the demonstrations with shift=1.",
            stacklevel=3,
        )
    elif len(episodes) > 1 and all(map(is_suspect, episodes)):
        warnings.warn(
            f"{name}: the first action of every episode is zero, and no other is. If it is a dummy, and each row "
            "holds the action that led to it, load the demonstrations with shift=1.",
            stacklevel=3,
        )


def warn_of_unmarked_resets(episode: Episode, name: str) -> None:
    """A leap may also be part of the task, so it is too little to split an episode unasked."""
    if len(rows := unmarked_resets(episode.observations)):
        warnings.warn(
            f"{name}: after step {rows[0]} of the first episode, the observations leap back to about where they "
            "began, but no end is marked. If a new episode starts there, add 'terminals' or 'episode' to the source.",
            stacklevel=3,
        )


def make_alike(episodes: Sequence[Episode], places: Sequence[str]) -> list[Episode]:
    """Give all episodes the shapes of the first. Only axes of length one may differ, as between (n,) and (n, 1)."""
    first = episodes[0]
    shapes = _shapes(first)
    return [
        episode if _shapes(episode) == shapes else _reshaped_like(first, episode, places[0], place)
        for episode, place in zip(episodes, places, strict=True)
    ]


def _shapes(episode: Episode) -> dict:
    actions = {} if episode.actions is None else {"actions": episode.actions.shape[1:]}
    return {"observations": row_shapes(episode.observations), **actions}


def _reshaped_like(first: Episode, episode: Episode, first_place: str, place: str) -> Episode:
    if (first.actions is None) != (episode.actions is None):
        having, lacking = (place, first_place) if first.actions is None else (first_place, place)
        raise DemonstrationError(f"{having} has actions and {lacking} has none. Give actions for all or for none.")
    if map_arrays(without_ones, _shapes(first)) != map_arrays(without_ones, _shapes(episode)):
        raise DemonstrationError(
            f"{first_place} has shapes {_shapes(first)}, but {place} has {_shapes(episode)}. "
            "Load only episodes of one environment together."
        )

    def reshape(array: np.ndarray, model: np.ndarray) -> np.ndarray:
        return array.reshape(len(array), *model.shape[1:])

    return replace(
        episode,
        observations=map_arrays(reshape, episode.observations, first.observations),
        actions=None if episode.actions is None else map_arrays(reshape, episode.actions, first.actions),
    )
