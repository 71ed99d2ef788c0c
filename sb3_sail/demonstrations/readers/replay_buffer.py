"""SB3's replay buffers: a ring of steps for each environment, with Box actions scaled to [-1, 1]."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_sail.demonstrations.episode import Episode, take_rows
from sb3_sail.demonstrations.splitting import find_jumps, split_steps


def read_replay_buffer(buffer: Any) -> list[Episode]:
    """The episodes of the first environment from the oldest on, then those of the second, and so on."""
    rows = np.roll(np.arange(buffer.buffer_size), -buffer.pos) if buffer.full else np.arange(buffer.pos)
    if buffer.optimize_memory_usage and buffer.full:
        rows = rows[1:]  # The newest step's next observation has overwritten the oldest observation.
    return [episode for env in range(buffer.n_envs) for episode in _read_environment(buffer, (rows, env))]


def _read_environment(buffer: Any, steps: tuple[np.ndarray, int]) -> list[Episode]:
    observations = take_rows(buffer.observations, steps)
    timeouts = buffer.timeouts[steps] != 0
    terminals = (buffer.dones[steps] != 0) & ~timeouts
    next_observations = None
    if not buffer.optimize_memory_usage:
        next_observations = take_rows(buffer.next_observations, steps)
        # A second call of `learn` resets the environment and leaves no mark.
        timeouts |= find_jumps(observations, next_observations)
    return split_steps(
        observations,
        _unscaled(buffer.actions[steps], buffer.action_space),
        rewards=buffer.rewards[steps],
        next_observations=next_observations,
        terminals=terminals,
        timeouts=timeouts,
    )


def _unscaled(actions: np.ndarray, space: Any) -> np.ndarray:
    actions = actions.reshape(len(actions), *space.shape)
    if not isinstance(space, spaces.Box):
        return actions
    return space.low + 0.5 * (actions + 1) * (space.high - space.low)
