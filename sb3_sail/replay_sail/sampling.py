"""Runs of consecutive steps from SB3's replay buffers.

SB3's own n-step buffer sums the environment's rewards and drops the states between, whose ratios are needed here.
"""

from typing import NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from sb3_sail.common.nested import take
from sb3_sail.common.observations import random_rows, to_tensors


class Runs(NamedTuple):
    """A batch of runs. The last four fields have the shape (steps, batch)."""

    observations: PyTorchObs  # Where each run starts.
    actions: np.ndarray  # The first of each, as the buffer holds it.
    reached: PyTorchObs  # After every step, flattened from (steps, batch).
    terminal: Tensor
    rewards: Tensor
    valid: Tensor  # False past the end of an episode or of the data.


class Minibatch(NamedTuple):
    """What one update learns from."""

    observations: PyTorchObs
    states: Tensor  # The observations, encoded.
    actions: Tensor
    targets: Tensor


def sample_runs(
    buffer: ReplayBuffer, batch_size: int, n_steps: int, normalizer: VecNormalize | None, newest: int | None = None
) -> Runs:
    """Draw runs of up to ``n_steps`` steps.

    :param newest: Start only among this many of the latest transitions.
    """
    # With `optimize_memory_usage`, the oldest step's observation has been overwritten.
    n_rows = max(1, buffer.size() - (buffer.full and buffer.optimize_memory_usage))
    if newest is not None:
        n_rows = min(n_rows, max(1, newest // buffer.n_envs))
    age, envs = random_rows(n_rows, batch_size), random_rows(buffer.n_envs, batch_size)
    offsets = np.arange(n_steps)[:, None]
    rows = (buffer.pos - 1 - age + np.minimum(offsets, age)) % buffer.buffer_size

    done = buffer.dones[rows, envs] > 0
    valid = (offsets <= age) & (done.cumsum(0) - done == 0)
    terminal = done & (buffer.timeouts[rows, envs] == 0)
    if buffer.optimize_memory_usage:
        # An episode's last observation was overwritten by the next one's first, so the one before stands in.
        reached = take(buffer.observations, ((rows + ~done) % buffer.buffer_size, envs))
    else:
        reached = take(buffer.next_observations, (rows, envs))
    start, reached = (
        to_tensors(buffer._normalize_obs(observations, normalizer), buffer.observation_space, buffer.device)
        for observations in (take(buffer.observations, (rows[0], envs)), reached)
    )
    rewards = buffer._normalize_reward(buffer.rewards[rows, envs], normalizer)
    return Runs(start, buffer.actions[rows[0], envs], reached, *map(buffer.to_torch, (terminal, rewards, valid)))


def cut_off_last_step(buffer: ReplayBuffer) -> None:
    """Mark the newest steps as cut off, so that no run goes on across a reset."""
    if buffer.size():
        newest = buffer.pos - 1
        buffer.timeouts[newest, buffer.dones[newest] == 0] = 1
        buffer.dones[newest] = 1
