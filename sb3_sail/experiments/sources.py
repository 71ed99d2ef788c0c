"""Where a run's demonstrations come from."""

import os
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_sail.demonstrations import Demonstrations
from sb3_sail.demonstrations.readers.options import DEFAULT_MAX_BYTES
from sb3_sail.experiments.errors import UsageError

if TYPE_CHECKING:
    from sb3_sail.experiments.tasks import Task


@dataclass(frozen=True)
class DemonstrationSource:
    """A recipe for demonstrations: what ``Demonstrations.load`` takes, and how much of the result to keep."""

    locations: tuple[str, ...]
    episodes: int | None = None
    max_bytes: float = DEFAULT_MAX_BYTES
    columns: dict[str, Any] = field(default_factory=dict)
    states_only: bool = False
    mask: str | None = None
    observation_keys: list[str] = field(default_factory=list)
    endings: Any = None
    shift: int = 0
    stride: int = 1

    def load(self, trusted: bool = False, task: "Task | None" = None) -> Demonstrations:
        """The episodes, as the task's time limit cuts them."""
        source = self.locations[0] if len(self.locations) == 1 else list(self.locations)
        demonstrations = Demonstrations.load(
            source,
            trusted,
            max_bytes=self.max_bytes,
            columns=self.columns,
            mask=self.mask,
            observation_keys=self.observation_keys,
            endings=self.endings,
            shift=self.shift,
            stride=self.stride,
        )
        if task is not None and any(episode.unsplit for episode in demonstrations):
            from sb3_sail.demonstrations.fitting import time_limit_of  # Imports torch.

            with closing(task.make_vec_env(1, seed=0)) as env:
                demonstrations = demonstrations.split_at(time_limit_of(env))
        if self.states_only:
            demonstrations = demonstrations.without_actions()
        if self.episodes is None:
            return demonstrations
        if not 1 <= self.episodes <= len(demonstrations):
            raise UsageError(
                f"--episodes is {self.episodes}, but {', '.join(self.locations)} holds {len(demonstrations)}"
            )
        return demonstrations[: self.episodes]

    def absolute(self) -> "DemonstrationSource":
        """The same source, with paths that hold in any working folder."""
        locations = tuple(os.path.abspath(name) if os.path.exists(name) else name for name in self.locations)
        return replace(self, locations=locations)


def episode_returns(demonstrations: Demonstrations) -> list[float] | None:
    """The return of each episode, or None if rewards were not stored."""
    rewards = [episode.rewards for episode in demonstrations if episode.rewards is not None]
    if len(rewards) < len(demonstrations):
        return None
    return [float(np.sum(episode_rewards, dtype=np.float64)) for episode_rewards in rewards]
