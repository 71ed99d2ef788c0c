"""Lending environments to the keeper's candidate, which plays whole episodes there without noise."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_sail.common.observations import map_observations, take
from sb3_sail.demonstrations.episode import stack_rows
from sb3_sail.demonstrations.fitting import time_limit_of
from sb3_sail.imitation.distance import EpisodeDistance
from sb3_sail.imitation.horizon import cut_off, full_horizon
from sb3_sail.imitation.keeper import Keeper
from sb3_sail.imitation.reference import Reference

# A round has at least so many episodes. It takes more while it has cost less than a few steps, or a share of all.
MIN_EPISODES, MAX_EPISODES = 4, 64
CHEAP_STEPS, CHEAP_SHARE = 500, 0.015
# Short calls that each reset the environments never see an episode end. After so many, they judge what they can see.
SHORT_CALLS = 3
# Of a run with so many steps, or with very many environments, a user expects more than the clone.
LONG_RUN, ROUNDS_TO_LEARN = 50_000, 3


@dataclass
class _Episode:
    observations: list[Any]
    length: int = 0
    total_reward: float = 0.0


class Trials:
    """Runs one round of episodes at a time, and writes each into the candidate's record.

    :param pace: What each step counts for in the model's age.
    :param share: Of all steps, about this share goes to judging.
    :param on_round_end: Called when the record is complete.
    """

    distance: EpisodeDistance

    def __init__(
        self,
        keeper: Keeper,
        reference: Reference,
        n_envs: int,
        pace: float,
        share: float,
        on_round_end: Callable[[], None],
    ):
        self._keeper, self._reference, self._share, self._on_round_end = keeper, reference, share, on_round_end
        self._pace = pace
        self._episodes: dict[int, _Episode] = {}
        self._ages = np.zeros(n_envs, dtype=int)  # Of each environment's present episode.
        self._has_seen_an_end = self._is_on = self._with_reward = False
        self._time_limit: int | None = None
        self._call_limit = math.inf
        self._task: tuple[Any, ...] = ()
        self._doubts_records = False
        self.lent = np.zeros(n_envs, dtype=bool)

    def prepare(self, env: VecEnv, n_steps: int, resets: bool, is_on: bool, with_reward: bool) -> None:
        """Get ready for a call of ``learn`` that takes so many steps, and may reset the environments first."""
        keeper, steps_each = self._keeper, math.ceil(n_steps / env.num_envs)
        if self._task != (task := (env, self._reference.demonstrations)):
            # Nothing tells another task from the same one, made or loaded anew.
            self._task, self._doubts_records = task, bool(keeper.records["clone"])
        self._is_on, self._with_reward = bool(is_on), bool(with_reward)  # NumPy's could be saved, but not loaded.
        self._time_limit, self._call_limit = time_limit_of(env), math.inf
        horizon = self._horizon()
        if steps_each and not keeper.steps:
            self._warn_if_too_short(steps_each, horizon)
        if steps_each:
            keeper.short_calls = keeper.short_calls + 1 if resets and steps_each < horizon else 0
        if keeper.short_calls >= SHORT_CALLS:
            self._call_limit = min(steps_each or horizon, keeper.conditions.get("horizon", horizon))
        if resets:
            self._ages[:] = 0
        if self._set_conditions() or resets:
            self.abandon()

    def _warn_if_too_short(self, steps_each: int, horizon: int) -> None:
        n_envs = len(self.lent)
        is_serious = self._pace < 1 or steps_each * n_envs >= LONG_RUN
        if is_serious and steps_each < ROUNDS_TO_LEARN * horizon:
            warnings.warn(
                f"Each of the {n_envs:,} environments gets only {steps_each:,} steps, too few to learn and to judge "
                f"the result. Use fewer environments, or at least {ROUNDS_TO_LEARN * horizon * n_envs:,} steps.",
                stacklevel=6,
            )

    @property
    def _cut_off(self) -> int:
        return cut_off(len(self.lent), self._pace, self._keeper.last_round_at)

    def _horizon(self) -> int:
        return int(min(full_horizon(self._reference, self._time_limit), self._cut_off, self._call_limit))

    def _set_conditions(self) -> bool:
        """Set up the measure, and return whether it differs from the one that the keeper's records are in."""
        demonstrations = self._reference.demonstrations
        self.distance = EpisodeDistance(self._reference, self._horizon())
        conditions = {
            "horizon": self.distance.horizon,
            "demonstrated_steps": 0 if demonstrations is None else demonstrations.n_steps,
            "with_reward": self._with_reward,
            "is_on": self._is_on,
        }
        if have_changed := conditions != self._keeper.conditions:
            self._start_records(conditions)
        return have_changed

    def _start_records(self, conditions: dict[str, int]) -> None:
        self._keeper.judge_under(conditions, self._share)
        self._doubts_records = False

    def _end_round(self) -> None:
        self._on_round_end()
        keeper = self._keeper
        if self._doubts_records and keeper.candidate_at not in (0, keeper.kept_at):
            self._start_records(keeper.conditions)  # Those of an easier task would turn every candidate down.
        if self._horizon() != self.distance.horizon:
            self._set_conditions()

    def abandon(self) -> None:
        """Give up the episodes under way. Their round ends if it has enough others."""
        self._episodes, self.lent[:] = {}, False
        if self._is_on and self._n_begun and not self._needs_episodes():
            self._end_round()

    @th.no_grad()
    def act(self, policy: ActorCriticPolicy, observations: Any, tensors: PyTorchObs, drawn: Tensor) -> Tensor:
        """Borrow environments whose episodes begin, and put the candidate's actions in the place of the drawn ones."""
        if not (self._is_on and (self._reference.encoder.fitted or self._reference.demonstrations is None)):
            return drawn
        if self._has_room():
            self._borrow(observations)
        if not self._episodes:
            return drawn
        rows = th.tensor(list(self._episodes), device=drawn.device)
        with self._keeper.candidate.worn():
            drawn[rows] = policy.get_distribution(take(tensors, rows)).mode()
        return drawn

    def _borrow(self, observations: Any) -> None:
        # Where no episode has ever ended, a new one may not begin before the run is over.
        may_be_endless = not self._has_seen_an_end and (self._time_limit or math.inf) > 2 * self._cut_off
        begins = self._ages % self.distance.horizon == 0 if may_be_endless else self._ages == 0
        for env in np.flatnonzero(begins & ~self.lent).tolist():
            if not self._has_room():
                break
            if not self._n_begun:
                self._keeper.nominate()
            self._episodes[env], self.lent[env] = _Episode([_copy(observations, env)]), True

    @property
    def _n_begun(self) -> int:
        return len(self._keeper.records["candidate"]) + len(self._episodes)

    def _has_room(self) -> bool:
        keeper, n_envs = self._keeper, len(self.lent)
        # Half of the environments go on exploring. A lone one takes turns.
        slots = n_envs // 2 if n_envs > 1 else int(2 * keeper.judged_steps < keeper.steps)
        if len(self._episodes) >= min(slots, max(MIN_EPISODES, math.ceil(self._share * n_envs))):
            return False
        return self._needs_episodes() if self._n_begun else keeper.judged_steps <= self._share * keeper.steps

    def _needs_episodes(self) -> bool:
        is_cheap = self._keeper.round_steps < max(CHEAP_STEPS, CHEAP_SHARE * self._keeper.steps)
        return self._n_begun < (MAX_EPISODES if is_cheap else MIN_EPISODES)

    def observe(self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """After a step, note where it led, and judge the episodes that ended."""
        self._ages = np.where(dones, 0, self._ages + 1)
        self._has_seen_an_end |= bool(dones.any())
        self._keeper.judged_steps += len(self._episodes)
        self._keeper.round_steps += len(self._episodes)
        for env, episode in list(self._episodes.items()):
            episode.length += 1
            episode.total_reward += float(rewards[env])
            if dones[env]:
                episode.observations.append(infos[env].get("terminal_observation", episode.observations[-1]))
            elif episode.length % self.distance.stride == 0:
                episode.observations.append(_copy(observations, env))
            if dones[env] or episode.length == self.distance.horizon:
                self._finish(env, terminated=bool(dones[env]) and not infos[env].get("TimeLimit.truncated", False))

    def _finish(self, env: int, terminated: bool) -> None:
        episode, self.lent[env] = self._episodes.pop(env), False
        distance = self.distance(map_observations(stack_rows, *episode.observations), episode.length, terminated)
        self._keeper.records["candidate"].append((distance, episode.total_reward))
        if not self._episodes and not self._needs_episodes():
            self._end_round()


def _copy(observations: Any, env: int) -> Any:
    return map_observations(np.array, take(observations, env))
