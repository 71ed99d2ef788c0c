"""From SB3's rollout buffer to transitions. The buffer does not say where a step that ended an episode led."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_sail.common.nested import map_arrays, take
from sb3_sail.common.observations import to_tensors
from sb3_sail.common.steps import Step


class Rollout(NamedTuple):
    """A table of observations, whose first rows are the buffer's in time-major order, and the steps between them."""

    observations: PyTorchObs
    terminal: Tensor
    # As in `Transitions`:
    before: Tensor
    after: Tensor
    first: Tensor
    done: Tensor
    reward: Tensor
    explored: Tensor


class StepNotes:
    """Notes during a rollout what the buffer lacks: the true last observations, and which steps the learner took.

    :param absorbing: If false, as at gamma = 1, an episode's end is an ordinary step to the next start state.
    """

    def __init__(self, absorbing: bool) -> None:
        self._absorbing = absorbing
        self._steps: list[tuple[int, int]] = []
        self._observations: list[Any] = []
        self._terminal: list[bool] = []
        self.explored: list[np.ndarray] = []
        self.seen: list[PyTorchObs] = []  # As the policy saw them, so that they cross to the device only once.

    def note(self, time: int, step: Step) -> None:
        for env in np.flatnonzero(step.done).tolist() if self._absorbing else ():
            self._steps.append((time, env))
            self._observations.append(take(step.after, [env]))
            self._terminal.append(bool(step.terminal[env]))

    def read(self, buffer: RolloutBuffer, last_obs: Any, rewards: np.ndarray) -> Rollout:
        """Join the full buffer, the observations that follow it, and the episodes' ends."""
        n_envs, n_steps = buffer.n_envs, buffer.buffer_size * buffer.n_envs
        parts = [last_obs, *self._observations]
        tensors = [*self.seen, *(to_tensors(part, buffer.observation_space, buffer.device) for part in parts)]
        observations = map_arrays(lambda *rows: th.cat([row.to(rows[0].dtype) for row in rows]), *tensors)

        before = np.arange(n_steps).reshape(-1, n_envs)
        after, done = before + n_envs, np.zeros_like(before, dtype=bool)
        for row, step in enumerate(self._steps, n_steps + n_envs):
            after[step], done[step] = row, True
        explored = np.array(self.explored)
        done[:-1] |= ~explored[1:]
        terminal = np.array([False] * (n_steps + n_envs) + self._terminal)
        first = (buffer.episode_starts > 0) & self._absorbing
        columns = (
            th.as_tensor(x, device=buffer.device) for x in (terminal, before, after, first, done, rewards, explored)
        )
        return Rollout(observations, *columns)
