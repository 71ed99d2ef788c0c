"""What the policy learns from: the steps of the last few batches, weighted as if today's policy had taken them."""

from collections import deque
from typing import NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_sail.common.observations import concatenate
from sb3_sail.heads.scores import Scores

MAX_IMPORTANCE = 2.0


class Steps(NamedTuple):
    observations: PyTorchObs
    actions: Tensor
    log_prob: Tensor  # Under the policy as it was before this update.
    importance: Tensor  # That likelihood over the one it had when it was taken, capped, with a mean of 1.


class RecentSteps:
    """One batch seldom holds an episode's start, and a policy that learns from that batch alone forgets how to start.

    :param n_batches: How many batches to keep, the newest included.
    """

    def __init__(self, n_batches: int) -> None:
        self._older: deque[tuple[PyTorchObs, Tensor, Tensor]] = deque(maxlen=n_batches - 1)

    @th.no_grad()
    def add(self, scores: Scores) -> Steps:
        """Add the newest batch, and return the steps of all, oldest first."""
        newest = (scores.observations, scores.actions, scores.old_log_prob)
        if not self._older:
            steps = Steps(*newest, th.ones_like(scores.old_log_prob))
        else:
            observations, actions, then = zip(*self._older, newest, strict=True)
            older = [scores.policy.get_distribution(seen).log_prob(taken) for seen, taken, _ in self._older]
            now = th.cat([*older, scores.old_log_prob])
            importance = (now - th.cat(then)).exp().clamp(max=MAX_IMPORTANCE)
            steps = Steps(concatenate(*observations), th.cat(actions), now, importance / importance.mean())
        self._older.append(newest)
        return steps
