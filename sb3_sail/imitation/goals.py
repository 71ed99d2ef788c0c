"""Finding the inputs that hold an episode's goal, and how the others follow it."""

from collections.abc import Sequence

import torch as th
from torch import Tensor

MIN_EPISODES = 4
# An input follows the goal if that foretells this share of the variance of where it ends, in an episode left out.
MIN_EXPLAINED = 0.8
# In standard deviations. Less is rounding.
MIN_CHANGE = 1e-3
MIN_WANDER = 0.3


def find_goals(episodes: Sequence[Tensor]) -> list[int]:
    """Return the inputs that stay put within each episode and differ between them, if there are enough to tell."""
    changes = th.stack([(episode - episode[0]).abs().amax(0) for episode in episodes]).amax(0)
    starts = th.stack([episode[0] for episode in episodes])
    is_goal = (changes < MIN_CHANGE) & ((starts - starts[0]).abs().amax(0) > MIN_CHANGE)
    return is_goal.nonzero()[:, 0].tolist() if len(episodes) >= MIN_EPISODES else []


def wandering_origins(episodes: Sequence[Tensor], partners: Tensor) -> list[int]:
    """Return the inputs that others are measured from, if they end somewhere else each time. Only the gaps matter."""
    origins = [origin for origin in partners.unique().tolist() if origin >= 0 and partners[origin] < 0]
    return [origin for origin in origins if th.stack([each[-1, origin] for each in episodes]).std() > MIN_WANDER]


def goal_slopes(endings: Tensor, goals: list[int]) -> Tensor:
    """Return the matrix ``B`` for which ``state - state[goals] @ B`` ends in the same place whatever the goal.

    A goal follows itself, and so vanishes.
    """
    centred = (endings - endings.mean(0)).cpu().double()
    slopes, least_error = (
        centred.new_zeros(len(goals), centred.shape[1]),
        (1 - MIN_EXPLAINED) * centred.square().mean(0),
    )
    # A few episodes can show that an input follows one coordinate of the goal, and only more that it follows all.
    choices = [[row] for row in range(len(goals))]
    if len(endings) >= len(goals) + MIN_EPISODES:
        choices.append(list(range(len(goals))))
    for rows in choices:
        causes, fitted = centred[:, goals][:, rows], th.zeros_like(slopes)
        inverse = th.linalg.pinv(causes, rtol=MIN_CHANGE)
        fitted[rows] = inverse @ centred
        leverage = (causes @ inverse).diagonal()[:, None] + 1 / len(endings)
        error = ((centred - causes @ fitted[rows]) / (1 - leverage).clamp_min(MIN_CHANGE)).square().mean(0)
        slopes, least_error = fitted.where(error < least_error, slopes), error.minimum(least_error)
    return slopes.to(endings)
