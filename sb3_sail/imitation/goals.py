"""Finding the inputs that hold an episode's goal, and how the others follow it."""

from collections.abc import Sequence

import torch as th
from torch import Tensor

MIN_EPISODES = 4
# An input follows the goal if that foretells this share of the variance of where it ends, in an episode left out.
MIN_EXPLAINED = 0.8
# In standard deviations. Less is rounding.
MIN_CHANGE = 1e-3


def goal_slopes(episodes: Sequence[Tensor]) -> Tensor:
    """Return the matrix ``B`` for which ``state - state @ B`` ends in the same place whatever the goal.

    A goal is any input that stays put within each episode, and differs between them. It follows itself, and vanishes.
    """
    endings = th.stack([episode[-1] for episode in episodes]).cpu().double()
    slopes = endings.new_zeros(endings.shape[1], endings.shape[1])
    stays = th.stack([(episode - episode[0]).abs().amax(0) for episode in episodes]).amax(0).cpu() < MIN_CHANGE
    endings = endings - endings.mean(0)
    goals = (stays & (endings.abs().amax(0) > MIN_CHANGE)).nonzero()[:, 0].tolist()
    if len(episodes) < MIN_EPISODES or not goals:
        return slopes.to(episodes[0])

    least_error = (1 - MIN_EXPLAINED) * endings.square().mean(0)
    # A few episodes can show that an input follows one coordinate of the goal, and only more that it follows all.
    for causes in [[goal] for goal in goals] + [goals] * (len(goals) + MIN_EPISODES <= len(episodes)):
        inverse = th.linalg.pinv(endings[:, causes], rtol=MIN_CHANGE)
        leverage = (endings[:, causes] @ inverse).diagonal() + 1 / len(episodes)
        fitted = th.zeros_like(slopes)
        fitted[causes] = inverse @ endings
        error = ((endings - endings @ fitted) / (1 - leverage[:, None]).clamp_min(MIN_CHANGE)).square().mean(0)
        slopes, least_error = fitted.where(error < least_error, slopes), error.minimum(least_error)
    return slopes.to(episodes[0])
