"""The ``Demonstrations`` type."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from sb3_sail.demonstrations import storage
from sb3_sail.demonstrations.checks import (
    NO_STEPS,
    check_episode,
    make_alike,
    warn_of_dummy_actions,
    warn_of_unmarked_resets,
)
from sb3_sail.demonstrations.episode import DemonstrationError, Episode, by_path
from sb3_sail.demonstrations.flattening import flatten_rows
from sb3_sail.demonstrations.readers import list_sources, read
from sb3_sail.demonstrations.readers.options import DEFAULT_MAX_BYTES, ReadOptions
from sb3_sail.demonstrations.retiming import shifted, strided
from sb3_sail.demonstrations.splitting import RESET_ROW, cut_at, split

if TYPE_CHECKING:
    import gymnasium as gym
    from numpy.typing import ArrayLike
    from stable_baselines3.common.vec_env import VecEnv

_IN_MEMORY = "Demonstrations"
_LONGEST_MESSAGE = 600
_RUNS_LISTED = 20


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put the name of the source in front of any refusal. A long one keeps its start and the remedy at its end."""
    try:
        yield
    except DemonstrationError as error:
        text, half = " ".join(str(error).splitlines()), _LONGEST_MESSAGE // 2
        error.args = (f"{name}: {text if len(text) <= _LONGEST_MESSAGE else f'{text[:half]} ... {text[-half:]}'}",)
        raise


class Demonstrations(Sequence[Episode]):
    """
    A checked, read-only sequence of episodes. A slice is a ``Demonstrations`` too.

    :param episodes: At least one episode, all from one environment
    :raises DemonstrationError: If an episode is empty, uneven or not finite, or if the episodes differ in shape
    """

    def __init__(self, episodes: Iterable[Episode]):
        episodes = list(episodes)
        places = [f"episode {index}" for index in range(len(episodes))]
        with blaming(_IN_MEMORY):
            for episode, place in zip(episodes, places, strict=True):
                check_episode(episode, place)
            self._adopt(episodes, places, _IN_MEMORY)

    def _adopt(self, episodes: Sequence[Episode], places: Sequence[str], name: str) -> None:
        if not episodes:
            raise DemonstrationError(NO_STEPS)
        self._episodes = tuple(make_alike(episodes, places))
        # What messages call the source and each episode in it.
        self._name = name
        self._places = tuple(places)

    @classmethod
    def _of_checked(cls, episodes: Sequence[Episode], places: Sequence[str], name: str) -> Demonstrations:
        demonstrations = cls.__new__(cls)
        with blaming(name):
            demonstrations._adopt(episodes, places, name)
        return demonstrations

    @classmethod
    def load(
        cls,
        source: Any,
        trusted: bool = False,
        *,
        max_bytes: float = DEFAULT_MAX_BYTES,
        columns: Mapping[str, str | Sequence[str] | None] | None = None,
        flatten: gym.Space | None = None,
        mask: str | None = None,
        observation_keys: Sequence[str] | None = None,
        endings: Literal["terminated", "cut-off"] | None = None,
        shift: int = 0,
        stride: int = 1,
    ) -> Demonstrations:
        """
        Read demonstrations in any of the supported layouts.

        :param source: A file, a folder, ``"bundled:hopper"``, a Minari id or dataset, a replay buffer,
            a dict of arrays, an episode, or a list of any of these. A ``Demonstrations`` is returned as it is.
        :param trusted: Whether to read pickles, which can run any code
        :param max_bytes: Files that declare more than this in all, once unpacked, are refused
        :param columns: For tables, the names of columns that are not the default ones. Its keys are ``observations``,
            ``next_observations``, ``actions``, ``episode``, ``step``, ``reward``, ``terminated``, ``truncated``
            and ``success``.
        :param flatten: The observation space of the recording, to flatten the observations
            as ``gymnasium.wrappers.FlattenObservation`` does
        :param mask: For robomimic, the mask whose episodes to read, such as ``"train"``
        :param observation_keys: The keys of Dict observations to read, in the order in which they join to a vector
        :param endings: How all episodes ended, whatever the source says: ``"terminated"`` or ``"cut-off"``
        :param shift: Gives each observation the action and reward of the row that many later.
            Use 1 if each action was stored with the observation that it led to.
        :param stride: Makes one step of that many rows, for a log at a multiple of the environment's rate
        :raises DemonstrationError: With the file, the cause and the remedy
        """
        if endings not in (None, "terminated", "cut-off"):
            raise DemonstrationError(f"endings is {endings!r}. Give 'terminated' or 'cut-off', or leave it out.")
        if not isinstance(shift, int | np.integer) or not isinstance(stride, int | np.integer) or stride < 1:
            raise DemonstrationError(f"shift is {shift!r} and stride {stride!r}. Give integers, the stride at least 1.")
        if isinstance(source, Demonstrations) and flatten is None and mask is None and not observation_keys:
            return source._mended(endings, shift, stride)
        keys = [observation_keys] if isinstance(observation_keys, str) else observation_keys or ()
        options = ReadOptions(trusted, max_bytes, columns or {}, mask, keys)
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else _IN_MEMORY
        with blaming(name):
            parts = list_sources(source)

        episodes: list[Episode] = []
        places: list[str] = []
        for part in parts:
            is_file = isinstance(part, str | Path)
            with blaming(str(part) if is_file else name):
                found = read(part, options)
                if not found:
                    raise DemonstrationError(NO_STEPS)
                for index, episode in enumerate(found, start=0 if is_file else len(episodes)):
                    place = f"episode {index}"
                    if keys:
                        seen = by_path(episode.observations)
                        chosen = {key: seen[key] for key in options.chosen(seen)}
                        episode = replace(episode, observations=chosen, ordered=True)
                    if flatten is not None:
                        episode = replace(episode, observations=flatten_rows(flatten, episode.observations, place))
                    check_episode(episode, place)
                    episodes.append(episode)
                    places.append(f"{place} of {part}" if is_file and len(parts) > 1 else place)
        if len(parts) == 1 and isinstance(parts[0], str | Path):
            name = str(parts[0])
        if shift == 0:
            warn_of_dummy_actions(episodes, name)
        return cls._of_checked(episodes, places, name)._mended(endings, shift, stride)

    def _mended(self, endings: str | None, shift: int, stride: int) -> Demonstrations:
        if (endings, shift, stride) == (None, 0, 1):
            return self
        episodes = []
        for episode, place in zip(self, self._places, strict=True):
            # Where the reader has found the shift by itself, the user asks for the same one, not for a second.
            episode = shifted(episode, shift - (shift > 0 and RESET_ROW in episode.inferred))
            if episode.n_steps < 1:
                raise DemonstrationError(f"{self._name}: a shift of {shift} leaves no steps in {place}. Leave it out.")
            if endings is not None:
                episode = replace(episode, terminated=endings == "terminated", ending_stated=True)
            episodes.append(strided(episode, stride))
        return self._of_checked(episodes, self._places, self._name)

    @classmethod
    def from_arrays(
        cls,
        observations: ArrayLike | Mapping[str, ArrayLike],
        actions: ArrayLike | None = None,
        *,
        rewards: ArrayLike | None = None,
        next_observations: ArrayLike | Mapping[str, ArrayLike] | None = None,
        terminals: ArrayLike | None = None,
        timeouts: ArrayLike | None = None,
        episode_starts: ArrayLike | None = None,
    ) -> Demonstrations:
        """
        Cut arrays with one row per step into episodes. The last row ends an episode, marked or not.

        :param observations: The observation before each step. A lone episode may have one more row, its last.
        :param actions: The action of each step, in the environment's units
        :param rewards: The reward of each step, which serves only to report returns
        :param next_observations: The observation after each step. An episode is also cut off wherever this is not
            the following row's observation.
        :param terminals: True at a step that reached a terminal state
        :param timeouts: True at a step after which the episode was cut off
        :param episode_starts: True at the first step of each episode
        """
        arrays = {"observations": observations, "next_observations": next_observations, "actions": actions}
        arrays |= {"rewards": rewards, "terminals": terminals, "timeouts": timeouts, "episode_starts": episode_starts}
        with blaming(_IN_MEMORY):
            episodes = split(arrays)
        return cls(episodes)

    @classmethod
    def record(
        cls,
        policy: Any,
        env: str | gym.Env | VecEnv,
        n_episodes: int,
        *,
        deterministic: bool = True,
        seed: int | None = None,
    ) -> Demonstrations:
        """
        Run a policy and keep its episodes.

        Under ``VecNormalize``, ``VecFrameStack`` and ``VecTransposeImage`` the policy sees the wrapped observations,
        and the episodes hold the bare observations and rewards. The normaliser's statistics do not move.

        A policy whose ``predict`` takes ``action_masks``, as ``MaskablePPO``'s does, gets the environment's masks.
        If the environment has no time limit, episodes are cut at 10,000 steps, with a warning. Atari games are not.

        :param policy: Anything with SB3's ``predict``, or a function from one observation to one action
        :param env: An id, an environment or a ``VecEnv``. Only one that is made from an id is closed afterwards.
        :param n_episodes: How many whole episodes to record
        :param deterministic: Passed to ``predict``
        :param seed: The seed of the environment's first reset
        """
        from sb3_sail.demonstrations.recording import record_episodes  # Imports torch.

        return cls(record_episodes(policy, env, n_episodes, deterministic, seed))

    def save(self, path: str | os.PathLike) -> None:
        """
        Write a compressed npz file. If that fails, what was at the path is still there.

        :param path: The name of the file, used as it is. Missing folders are made.
        """
        storage.write(self._episodes, Path(path).expanduser())

    def without_actions(self) -> Demonstrations:
        """The same episodes, to be imitated by their states alone."""
        return self._of_checked([replace(episode, actions=None) for episode in self], self._places, self._name)

    def split_at(self, time_limit: int | None) -> Demonstrations:
        """
        Cut up the episodes of sources that mark no timeouts. Fitting to an environment does this by itself.

        :param time_limit: The number of steps after which the environment resets
        """
        episodes = [piece for episode in self for piece in (cut_at(episode, time_limit) if time_limit else [episode])]
        if self[0].unsplit:
            warn_of_unmarked_resets(episodes[0], self._name)
        if len(episodes) == len(self):
            return self
        return self._of_checked(episodes, [f"episode {index}" for index in range(len(episodes))], self._name)

    @property
    def inferred(self) -> tuple[str, ...]:
        """A sentence for each kind of boundary or row that was inferred, and not marked in the source."""
        found: dict[str, list[int]] = {}
        for index, episode in enumerate(self):
            for note in episode.inferred:
                found.setdefault(note, []).append(index)
        return tuple(f"{self._name}, {self._listed(indices)}: {note}." for note, indices in found.items())

    def _listed(self, indices: list[int]) -> str:
        if len(indices) == 1:
            return self._places[indices[0]]
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        text = ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RUNS_LISTED])
        return f"episodes {text}" + (f" and others, {len(indices)} in all" if len(runs) > _RUNS_LISTED else "")

    @property
    def n_steps(self) -> int:
        """The number of steps in all episodes."""
        return sum(episode.n_steps for episode in self._episodes)

    @property
    def has_actions(self) -> bool:
        """Whether the episodes have actions: either all do, or none."""
        return self._episodes[0].actions is not None

    def __len__(self) -> int:
        return len(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: slice) -> Demonstrations: ...

    def __getitem__(self, index: int | slice) -> Episode | Demonstrations:
        if not isinstance(index, slice):
            return self._episodes[index]
        if not self._episodes[index]:
            raise DemonstrationError(
                f"{self._name}: the slice takes none of the {len(self)} episodes. Take at least one."
            )
        return self._of_checked(self._episodes[index], self._places[index], self._name)

    def __repr__(self) -> str:
        return f"Demonstrations(episodes={len(self)}, n_steps={self.n_steps}, has_actions={self.has_actions})"
