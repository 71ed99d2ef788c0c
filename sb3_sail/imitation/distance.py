"""How far an episode is from the demonstrations: in how and when it ends, and in style."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from sb3_sail.common.clock import Clock
from sb3_sail.common.observations import join, to_tensors
from sb3_sail.imitation.comparison import Comparison

N_POINTS = 128
# No two states are further apart than this, in standard deviations. Standing still is at about 1.3 from a gait.
FARTHEST = 2.0
N_COMPARED = 3  # An episode is compared with the few demonstrations whose mean state is nearest.
# An episode is followed for so many times the longest demonstration's steps. Among very many environments that would
# take most of a run, so it is cut off after this much learning, but not before so many steps.
PATIENCE, MAX_AGE, MIN_HORIZON = 3, 64_000, 200


class Played(NamedTuple):
    ended_at: int  # In the model's steps.
    length: int
    ending: list[float]  # The terminal state, encoded, or nothing if there was none.
    distance: float
    total_reward: float


def transport_cost(first: Tensor, second: Tensor) -> float:
    """Return the mean distance between paired states, under the best pairing: the Wasserstein distance."""
    costs = th.cdist(first, second).clamp(max=FARTHEST).cpu().numpy()
    return float(costs[linear_sum_assignment(costs)].mean())


def mistimed_share(ends: np.ndarray, demonstrated_ends: np.ndarray, unlike: np.ndarray) -> np.ndarray:
    """Return the share of the horizon in which each episode is not as the nearest demonstration is.

    That is the time in which only one of the two has ended, and the time after that if they ended differently.

    :param ends: When each episode ended, as a share of the horizon. It is 1 if it went on.
    :param unlike: How much two endings differ, from 0 to 1, shape (episodes, demonstrations).
    """
    both_over = 1 - np.maximum(ends[:, None], demonstrated_ends)
    return (np.abs(ends[:, None] - demonstrated_ends) + unlike * both_over).min(1)


class EpisodeMeasure:
    """Measures episodes in what the ratio model sees of a state.

    :param by_reward: Whether an outcome is judged by its return, and not by how and when the episode ends.
    """

    def __init__(self, comparison: Comparison, clock: Clock, by_reward: bool) -> None:
        self._comparison, self.by_reward = comparison, bool(by_reward)
        assert comparison.demonstrations is not None
        self._demonstrations, self._episodes = comparison.demonstrations, comparison.episodes()
        affordable = max(MIN_HORIZON, math.ceil(MAX_AGE / (clock.n_envs * clock.step_weight)))
        self.horizon = min(PATIENCE * max(map(len, self._episodes)), affordable)
        self.horizon = int(min(self.horizon, self._demonstrations.time_limit or self.horizon))
        self.stride = math.ceil(self.horizon / N_POINTS)  # Steps between the observations that it needs.

    def __call__(self, observations: list[Any], length: int, terminal: bool, total_reward: float, now: int) -> Played:
        """Measure an episode, given its observations at even times."""
        encoder = self._comparison.encoder
        encoded = encoder(to_tensors(join(*observations), encoder.space, encoder.device))
        track, others = self._track(encoded), self._tracks
        nearest = (others.mean(1) - track.mean(0)).norm(dim=1).argsort()[:N_COMPARED]
        distance = min(transport_cost(track, others[index]) for index in nearest)
        ending = encoded[-1, : encoder.n_ratio_inputs].tolist() if terminal else []
        return Played(now, length, ending, distance, total_reward)

    @property
    def is_ready(self) -> bool:
        return bool(self._comparison.encoder.fitted)

    @property
    def _demonstrated_ends(self) -> np.ndarray:
        terminals = self._demonstrations.terminals
        return np.array([len(steps) / self.horizon if terminals[steps[-1]] else 1 for steps in self._episodes]).clip(
            0, 1
        )

    @property
    def has_goal(self) -> bool:
        """Whether the demonstrations end by themselves, so that an outcome says if the task was done."""
        return bool(np.median(self._demonstrated_ends) < 1)

    def costs(self, record: list[Played]) -> np.ndarray:
        """Return a row for each episode: its outcome's cost, and its distance."""
        outcomes = [-played.total_reward for played in record] if self.by_reward else self._mistimed(record)
        return np.column_stack([outcomes, [played.distance for played in record]])

    def _mistimed(self, record: list[Played]) -> np.ndarray:
        # Worked out afresh, since the simulator may yet show that the demonstrations end by themselves.
        ends = np.array([played.length / self.horizon if played.ending else 1 for played in record]).clip(0, 1)
        unlike = np.ones((len(record), len(self._episodes)))
        if rows := [row for row, played in enumerate(record) if played.ending]:
            demonstrated = self._seen(self._last_states, terminal=True)
            played = self._seen(demonstrated.new_tensor([record[row].ending for row in rows]), terminal=True)
            unlike[rows] = (th.cdist(played, demonstrated) / FARTHEST).clamp(max=1).cpu().numpy()
        return mistimed_share(ends, self._demonstrated_ends, unlike)

    def refresh(self) -> None:
        """Encode the demonstrations again, for a normaliser whose statistics have moved."""
        for name in ("_tracks", "_last_states"):
            self.__dict__.pop(name, None)

    @cached_property
    def _tracks(self) -> Tensor:
        samples = (steps[: self.horizon : self.stride] for steps in self._episodes)
        return th.stack([self._track(self._comparison.encode(rows).encoded) for rows in samples])

    @cached_property
    def _last_states(self) -> Tensor:
        return self._comparison.encode(np.array([steps[-1] for steps in self._episodes])).encoded

    def _track(self, encoded: Tensor) -> Tensor:
        # The first steps say more of the start than of the policy, so they count for less.
        progress = th.linspace(0, 1, min(N_POINTS, self.horizon), device=encoded.device).sqrt()
        return self._seen(encoded[(progress * (len(encoded) - 1)).round().long()], terminal=False)

    def _seen(self, encoded: Tensor, terminal: bool) -> Tensor:
        flags = encoded.new_full((len(encoded),), terminal, dtype=th.bool)
        return self._comparison.ratio_model.view(encoded, flags) / self._comparison.encoder.input_map.size
