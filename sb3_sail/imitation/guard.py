"""The guard: it lets the clone and the running average play without noise, and says which of them the user gets."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_sail.common.clock import Clock
from sb3_sail.common.nested import take
from sb3_sail.common.steps import Step
from sb3_sail.imitation.distance import EpisodeMeasure, Played
from sb3_sail.imitation.features import Features
from sb3_sail.imitation.versions import Versions

# The share of all steps that it takes while the user has the clone, and while the user has the average.
SHARES = (0.25, 0.08)
MIN_EPISODES, MAX_EPISODES = 2, 64
RECENT_SHARE = 0.25  # The average is judged on its episodes of this last share of all steps.
# Added to each standard error. A smaller gain says nothing of skill, so a clone with less to gain stays.
RESOLUTION = 0.03
N_SETTLED, SETTLED_SHARE = 5, 0.05


def lead(clones: np.ndarray, averages: np.ndarray) -> float:
    """Return by how many standard errors the average's costs lie below the clone's."""
    variance = sum(costs.var(ddof=1) / len(costs) for costs in (clones, averages))
    return float((clones.mean() - averages.mean()) / math.sqrt(variance + RESOLUTION**2))


def prefers_average(clones: np.ndarray, averages: np.ndarray, has_goal: bool, has_average: bool) -> bool:
    """Decide on two tables with a row for each episode: its outcome's cost, and its distance in style."""
    by_outcome, by_style = (lead(clones[:, column], averages[:, column]) for column in range(2))
    # The average must win its place by a standard error, and loses it only by one.
    return (by_outcome if has_goal or abs(by_outcome) > 1 else by_style) > (-1 if has_average else 1)


@dataclass
class _Episode:
    player: str
    observations: list[Any] = field(default_factory=list)
    length: int = 0
    total_reward: float = 0.0


class Guard:
    """Borrows environments as their episodes begin. ``evaluating`` says which it has."""

    measure: EpisodeMeasure

    def __init__(self, versions: Versions, clock: Clock) -> None:
        self._versions, self._clock = versions, clock
        self.records: dict[str, list[Played]] = {"clone": [], "average": []}
        self.evaluating = np.zeros(clock.n_envs, dtype=bool)
        self.is_on = self._has_news = False
        self._episodes: dict[int, _Episode] = {}
        self._n_begun, self._conditions = 0, (0, False)
        self._credit = 0.0 if clock.n_envs > 1 else -1.0  # Steps that it may take. A lone environment learns first.
        self._has_ended, self._n_steps = np.zeros_like(self.evaluating), 0  # Since the environments were reset.

    def forget(self) -> None:
        """Drop the records, and the episodes under way: they are of other weights, or of another task."""
        self.records = {"clone": [], "average": []}
        self._drop_episodes()

    def _drop_episodes(self) -> None:
        self._episodes, self.evaluating[:] = {}, False

    def prepare(self, measure: EpisodeMeasure | None, features: Features) -> None:
        """Get ready for a call of ``learn``. Without a measure it is off."""
        self.is_on = measure is not None
        self._players = {player: features.reader(getattr(self._versions, player)) for player in self.records}
        if measure is None:
            self._drop_episodes()
            return
        if self._conditions != (measure.horizon, measure.by_reward):
            self.forget()
        self.measure, self._conditions = measure, (measure.horizon, measure.by_reward)

    def interrupt(self, resets: bool) -> None:
        """Give up the episodes under way, since the environments are reset, or took a step that went unseen."""
        for env, episode in list(self._episodes.items()):
            # Short calls that each reset the environments would never see an episode end, so it counts as it is.
            if resets and episode.length == self._n_steps > 0:
                self._finish(env, terminal=False)
        self._drop_episodes()
        if resets:
            self._has_ended[:], self._n_steps = False, 0

    @th.no_grad()
    def act(self, observations: PyTorchObs, first: np.ndarray, drawn: Tensor) -> Tensor:
        """Put its players' actions in the place of the drawn ones."""
        if not (self.is_on and self.measure.is_ready):
            return drawn
        # Where no episode has ever ended, a new one may not begin before the run is over.
        begins = first | (~self._has_ended & (self._n_steps % self.measure.horizon == 0))
        n_slots = math.ceil(self._share * len(first)) if self._credit >= 0 else 0
        for env in np.flatnonzero(begins & ~self.evaluating)[: max(n_slots - len(self._episodes), 0)].tolist():
            self._episodes[env], self.evaluating[env] = _Episode(self._next_player()), True
        for player in self.records:
            if rows := [env for env, episode in self._episodes.items() if episode.player == player]:
                drawn[rows] = self._players[player].get_distribution(take(observations, rows)).mode()
        return drawn

    @property
    def _share(self) -> float:
        return SHARES[self._versions.gives_average]

    def _next_player(self) -> str:
        counts = Counter(episode.player for episode in self._episodes.values())
        counts.update({player: len(record) for player, record in self.records.items()})
        # While the user has the clone it keeps playing now and then, so that luck or an earlier task wears off.
        is_due, self._n_begun = not self._versions.gives_average and self._n_begun % 4 == 0, self._n_begun + 1
        return "clone" if is_due or counts["clone"] < min(counts["average"], MAX_EPISODES) else "average"

    def observe(self, step: Step) -> None:
        self._n_steps += 1
        self._has_ended |= step.done
        if self.is_on:
            self._credit = min(self._credit + self._share * len(step.done) - len(self._episodes), 0.0)
        for env, episode in list(self._episodes.items()):
            episode.length += 1
            episode.total_reward += float(step.rewards[env])
            is_over = step.done[env] or episode.length == self.measure.horizon
            if is_over or (episode.length - 1) % self.measure.stride == 0:
                episode.observations.append(take(step.after, [env]))
            if is_over:
                self._finish(env, bool(step.terminal[env]))

    def _finish(self, env: int, terminal: bool) -> None:
        episode, self.evaluating[env], self._has_news = self._episodes.pop(env), False, True
        record, now = self.records[episode.player], self._clock.steps
        record.append(self.measure(episode.observations, episode.length, terminal, episode.total_reward, now))
        n_recent = sum(played.ended_at >= (1 - RECENT_SHARE) * now or episode.player == "clone" for played in record)
        del record[: -min(max(n_recent, N_SETTLED), MAX_EPISODES)]

    @property
    def _has_evidence(self) -> bool:
        return min(map(len, self.records.values())) >= MIN_EPISODES

    @property
    def reason(self) -> str:
        """Why the user has the clone."""
        return (
            "no later one has played better"
            if self._has_evidence
            else "too few episodes have ended to tell if a later one is better"
        )

    def verdict(self, logger: Logger, rescaled: bool) -> bool:
        """Return whether the user should get the average.

        :param rescaled: Whether a normaliser may have changed the observations' scale.
        """
        if not self.is_on:
            return True
        if not (self._has_news and self._has_evidence):
            return self._versions.gives_average
        if rescaled:
            self.measure.refresh()
        clones, averages = (self.measure.costs(self.records[player]) for player in ("clone", "average"))
        for name, costs in (("clone", clones), ("candidate", averages)):
            logger.record(f"sail/{name}_outcome", costs[:, 0].mean())
            logger.record(f"sail/{name}_distance", costs[:, 1].mean())
        self._has_news = False
        return prefers_average(clones, averages, self.measure.has_goal, self._versions.gives_average)

    def has_settled(self) -> bool:
        """Whether the average's last episodes differ far less from each other than from the clone's."""
        if not (self._versions.gives_average and self.records["clone"] and len(self.records["average"]) >= N_SETTLED):
            return False
        clones, averages = (self.measure.costs(self.records[player]).sum(1) for player in ("clone", "average"))
        return bool(np.ptp(averages) < SETTLED_SHARE * (clones.mean() - averages.mean()))

    def state_dict(self) -> dict[str, Any]:
        records = {player: list(map(tuple, record)) for player, record in self.records.items()}
        return records | {"credit": self._credit, "conditions": self._conditions}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        self.forget()
        self._credit, self._conditions = state["credit"], state["conditions"]
        self.records = {player: [Played(*played) for played in state[player]] for player in self.records}
