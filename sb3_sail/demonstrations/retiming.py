"""Mending an episode that was logged out of step with its environment, or at a higher rate."""

from dataclasses import replace

import numpy as np

from sb3_sail.common.nested import take
from sb3_sail.demonstrations.episode import Episode, count_rows


def shifted(episode: Episode, n: int) -> Episode:
    """Give observation t the action and the reward of row t + n. The steps that are left without them are dropped."""
    if n == 0 or episode.actions is None:
        return episode
    n_steps = max(episode.n_steps - abs(n), 0)
    steps = slice(n, None) if n > 0 else slice(n_steps)
    return replace(
        episode,
        observations=take(episode.observations, slice(n_steps + 1) if n > 0 else slice(-n, None)),
        actions=episode.actions[steps],
        rewards=None if episode.rewards is None else episode.rewards[steps],
        n_steps=n_steps,
        shift=episode.shift + n,
    )


def strided(episode: Episode, k: int) -> Episode:
    """
    Make one step of every k. The last observation is always kept, so that an ending is not lost.

    Rewards are summed. Actions are averaged, but of whole numbers, which may be discrete, the first is taken.
    """
    if k == 1:
        return episode
    starts = np.arange(0, episode.n_steps, k)
    actions = episode.actions
    if actions is not None and (actions % 1).any():
        counts = np.diff(starts, append=episode.n_steps)
        actions = (np.add.reduceat(actions, starts, dtype=float).T / counts).T.astype(actions.dtype)
    elif actions is not None:
        actions = actions[starts]
    return replace(
        episode,
        observations=take(episode.observations, np.union1d(starts, count_rows(episode.observations) - 1)),
        actions=actions,
        rewards=None if episode.rewards is None else np.add.reduceat(episode.rewards, starts, dtype=float),
        n_steps=len(starts),
    )
