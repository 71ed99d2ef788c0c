"""Demonstrations checked against an environment, and served as that environment would show them."""

import warnings
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_sail.common.nested import map_arrays
from sb3_sail.common.observations import leaves, spread_out
from sb3_sail.demonstrations.checks import HOW_TO_FLATTEN
from sb3_sail.demonstrations.collection import Demonstrations, blaming
from sb3_sail.demonstrations.conforming import WRONG_ENVIRONMENT, conform
from sb3_sail.demonstrations.episode import DemonstrationError, Observations, count_rows, row_shapes
from sb3_sail.demonstrations.frames import Frames
from sb3_sail.demonstrations.matching import match_keys
from sb3_sail.demonstrations.wrappers import Stack, peel, stages_of, to_raw_layout

# Stacked frames and environments side by side have this shape too, so it is not taken for episodes.
_BLOCK = (
    "If the array is (episodes, steps, ...), each episode was read as one step: "
    "give [{'observations': rows} for rows in array], or add 'lengths' to the file. "
)


class FittedDemonstrations:
    """
    The steps of all episodes, numbered from 0, in the form in which the policy meets them.

    Observations pass through ``VecNormalize``, ``VecFrameStack`` and ``VecTransposeImage`` when they are sampled,
    so frames are stored once and the normaliser's statistics are the current ones.

    :param demonstrations: Raw demonstrations, which are left as they are
    :param env: The environment with all its wrappers
    :raises DemonstrationError: If the demonstrations do not fit the environment
    """

    def __init__(self, demonstrations: Demonstrations, env: VecEnv):
        self.time_limit = time_limit_of(env)
        self.source = demonstrations = demonstrations.split_at(self.time_limit)
        self.env = env
        with blaming(demonstrations._name):
            self._frames = _fit_observations(demonstrations, env)
            self.actions = _fit_actions(demonstrations, env.action_space)

        self.n_padded = max(frames.n_padded for frames in leaves(self._frames))
        lengths = np.array([episode.n_steps for episode in demonstrations])
        n_frames = np.array([count_rows(episode.observations) for episode in demonstrations])
        stops, frame_stops = np.cumsum(lengths), np.cumsum(n_frames)
        self.n_steps = int(stops[-1])
        self.episode_starts = np.zeros(self.n_steps, dtype=bool)
        self.episode_starts[stops - lengths] = True
        self.terminals = np.zeros(self.n_steps, dtype=bool)
        self.terminals[stops - 1] = [episode.terminated for episode in demonstrations]
        played = lengths + [abs(episode.shift) for episode in demonstrations]
        self.terminals[stops[played == self.time_limit] - 1] = False
        is_open = [not (episode.terminated or episode.ending_stated) for episode in demonstrations]
        #: The last steps of the episodes of which nothing says why they stop. A log may lack its last row.
        self.open_ends = stops[is_open & (played + 1 < (self.time_limit or np.inf))] - 1

        self._frame_before = np.arange(self.n_steps) + np.repeat((frame_stops - n_frames) - (stops - lengths), lengths)
        self._frame_after = self._frame_before + 1
        self._frame_after[stops - 1] = frame_stops - 1

    def observations(self, rows: np.ndarray) -> Observations:
        """The observation before each of those steps."""
        return self._sample(self._frame_before[rows])

    def next_observations(self, rows: np.ndarray) -> Observations:
        """The observation after each of those steps. Where an episode's last was not stored, the last known one."""
        return self._sample(self._frame_after[rows])

    @cached_property
    def useful_steps(self) -> np.ndarray:
        """All steps but the pauses: those that change nothing, in a state that the episode then leaves for good.

        A policy has no clock. If it learns to wait where the demonstrator did, it waits there for ever.
        """
        before, after = self._fingerprints(self._frame_before), self._fingerprints(self._frame_after)
        is_useful, episodes = np.ones(self.n_steps, dtype=bool), self.episode_starts.cumsum()
        if not (before[:-1] == after[:-1]).any():
            return np.flatnonzero(is_useful)
        last_visits = {key: step for step, key in enumerate(zip(episodes.tolist(), before.tolist(), strict=True))}
        firsts = np.flatnonzero(self.episode_starts | (before != np.roll(before, 1)))
        for first, last in zip(firsts.tolist(), [*(firsts[1:] - 1).tolist(), self.n_steps - 1], strict=True):
            if first < last == last_visits[episodes[first], before[first]] and before[last] != after[last]:
                is_useful[first:last] = ~self._is_waiting(first, last)
        return np.flatnonzero(is_useful)

    def _is_waiting(self, first: int, last: int) -> np.ndarray:
        """Which steps of a pause only wait. One that is taken now and then may be what ends the pause, with a delay."""
        if self.actions is None:
            return np.ones(last - first, dtype=bool)
        _, kinds, counts = np.unique(self.actions[first : last + 1], axis=0, return_inverse=True, return_counts=True)
        repeats = counts[kinds.ravel()]
        return repeats[:-1] > repeats[-1]

    def _fingerprints(self, frames: np.ndarray) -> np.ndarray:
        return np.sum([(1 + 2 * key) * part.fingerprints(frames) for key, part in enumerate(leaves(self._frames))], 0)

    @cached_property
    def checksum(self) -> int:
        """A number that tells these demonstrations from others."""
        actions = b"" if self.actions is None else self.actions.tobytes()
        return crc32(self._fingerprints(self._frame_before).tobytes() + actions)

    @property
    def is_scale_drifting(self) -> bool:
        return any(part.is_scale_drifting for part in leaves(self._frames))

    def episodes(self, at_most: int) -> list[np.ndarray]:
        """The useful steps of each episode, or of some, spread over all."""
        starts = np.searchsorted(self.useful_steps, np.flatnonzero(self.episode_starts)[1:])
        return spread_out(np.split(self.useful_steps, starts), at_most)

    def fit_normalizers(self) -> None:
        """Set each ``VecNormalize`` that is training to the demonstrations' statistics, which then stay put."""
        map_arrays(Frames.fit_normalizers, self._frames)

    def _sample(self, numbers: np.ndarray) -> Observations:
        return map_arrays(lambda frames: frames.sample(numbers), self._frames)


def _fit_observations(demonstrations: Demonstrations, env: VecEnv) -> Frames | dict[str, Frames]:
    raw_env = peel(env)[0]
    space = raw_env.observation_space
    # Nothing says which keys an unknown wrapper took.
    match = (lambda seen: seen) if isinstance(raw_env, VecEnvWrapper) else match_keys(demonstrations, space)
    seen = [
        (match(episode.observations), place)
        for episode, place in zip(demonstrations, demonstrations._places, strict=True)
    ]
    given = seen[0][0]
    if not isinstance(space, spaces.Dict):
        if isinstance(given, dict):
            remedy = f"Choose keys with Demonstrations.load(source, observation_keys=[...]). Or: {HOW_TO_FLATTEN}"
            raise _mismatch("observations", row_shapes(given), space.shape, env, remedy)
        return _fit_frames(seen, env, space, None)

    shapes = {key: part.shape for key, part in space.items()}
    if not isinstance(given, dict):
        raise _mismatch("observations", row_shapes(given), shapes, env, "Give them as a dict with those keys.")
    if missing := [key for key in shapes if key not in given]:
        raise _mismatch("observations", row_shapes(given), shapes, env, f"Add the missing keys {missing}.")
    return {key: _fit_frames(seen, env, part, key) for key, part in space.items()}


def _fit_frames(seen: list[tuple[Any, str]], env: VecEnv, space: spaces.Space, key: str | None) -> Frames:
    name = "observations" if key is None else f"observations[{key!r}]"
    stages = stages_of(peel(env)[1], key)
    if _stacks_by_itself(space, (seen[0][0] if key is None else seen[0][0][key]).shape[1:]):
        depth, *picture = space.shape or ()
        space, stages = spaces.Box(0, 255, (1, *picture), np.uint8), [Stack(depth, True, np.dtype(np.uint8)), *stages]
    episodes = []
    for given, place in seen:
        rows = given if key is None else given[key]
        raw = rows if space.shape is None else to_raw_layout(rows, space.shape, stages)
        if raw is None:
            is_block = rows.ndim > 1 and rows.shape[2:] == space.shape
            raise _mismatch(name, rows.shape[1:], space.shape, env, _BLOCK * is_block + WRONG_ENVIRONMENT)
        episodes.append(conform(raw, space, name, place))
    return Frames(episodes, np.dtype(space.dtype), stages)


def _stacks_by_itself(space: spaces.Space, given: tuple[int, ...]) -> bool:
    """Whether the space is a stack of these grey frames, as in ale-py's vector environment. Three would be colours."""
    return is_image_space(space) and space.shape[0] not in (1, 3) and given == (*space.shape[1:], 1)  # type: ignore[index]


def _mismatch(name: str, given: Any, wanted: Any, env: VecEnv, remedy: str) -> DemonstrationError:
    raw_env = peel(env)[0]
    if isinstance(raw_env, VecEnvWrapper):
        remedy = (
            f"{type(raw_env).__name__} changes the observations in a way that cannot be redone on demonstrations: "
            "give them as that wrapper shows them."
        )
    return DemonstrationError(f"the {name} have shape {given}, but the environment's have shape {wanted}. {remedy}")


def _fit_actions(demonstrations: Demonstrations, space: spaces.Space) -> np.ndarray | None:
    parts = [
        conform(episode.actions, space, "actions", place)
        for episode, place in zip(demonstrations, demonstrations._places, strict=True)
        if episode.actions is not None
    ]
    if not parts:
        return None
    actions = np.concatenate(parts, dtype=space.dtype)
    if isinstance(space, spaces.Box) and (
        n_outside := np.count_nonzero((actions < space.low) | (actions > space.high))
    ):
        warnings.warn(
            f"{n_outside} of {actions.size} demonstrated action values lie outside the bounds of {space}, "
            f"and were clipped. They range from {actions.min():g} to {actions.max():g}.",
            stacklevel=3,
        )
        np.clip(actions, space.low, space.high, out=actions)
    if len(actions) > 1 and (actions == actions[0]).all():
        warnings.warn("The demonstrated actions never change. Check that the expert's were recorded.", stacklevel=3)
    return actions


def time_limit_of(env: VecEnv) -> int | None:
    # TimeLimit's own attribute: an environment that is not registered has no `spec` to ask.
    try:
        return env.get_attr("_max_episode_steps", 0)[0] if env.has_attr("_max_episode_steps") else None
    except NotImplementedError:  # Environments that are vectorised natively often have no attributes to give.
        return None
