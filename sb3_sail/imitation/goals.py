"""Finding the inputs that hold an episode's goal, those that follow it, and those that only tell episodes apart."""

from collections.abc import Sequence

import numpy as np
from scipy.special import fdtrc

from sb3_sail.imitation.landmarks import FALSE_ALARMS, STILL

# An input follows the goal if that explains this share of the variance of where it ends.
MIN_EXPLAINED = 0.8


def _variances(episodes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each input's variance within episodes, and between their means."""
    return np.mean([each.var(0) for each in episodes], 0), np.var([each.mean(0) for each in episodes], 0)


def find_goals(episodes: Sequence[np.ndarray]) -> list[int]:
    """Return the standardised inputs that differ between episodes, and stay put within each but for noise."""
    within, between = _variances(episodes)
    return np.flatnonzero((within < (STILL / 2) ** 2 * between) & (between > 1e-6)).tolist()


def find_labels(episodes: Sequence[np.ndarray], origins: list[int]) -> np.ndarray:
    """Return which inputs end anywhere, and either say mostly which episode it is, or are only origins of gaps."""
    within, between = _variances(episodes)
    is_label = between > within
    is_label[origins] = True
    return is_label & (np.var([each[-1] for each in episodes], 0) > (within + between) / 10)


@np.errstate(divide="ignore", invalid="ignore")
def goal_slopes(endings: np.ndarray, goals: list[int]) -> np.ndarray:
    """Return the matrix ``B`` for which ``state - state[goals] @ B`` ends in the same place whatever the goal."""
    centred = (endings - endings.mean(0)).astype(float)
    slopes, variances = np.zeros((len(goals), centred.shape[1])), np.square(centred).sum(0)
    # A few episodes can show that an input follows one coordinate of the goal, and only more that it follows all.
    choices = [[row] for row in range(len(goals))] + [list(range(len(goals)))] * (len(goals) < len(endings) - 1)
    least_chance = np.full(centred.shape[1], 10 * FALSE_ALARMS / (len(choices) * centred.shape[1]))
    for rows in choices:
        causes, fitted, n_free = centred[:, goals][:, rows], np.zeros_like(slopes), len(endings) - 1 - len(rows)
        fitted[rows] = np.linalg.pinv(causes, 1e-3) @ centred
        missed = np.square(centred - causes @ fitted[rows]).sum(0) / variances
        chance = fdtrc(len(rows), n_free, (1 - missed) / len(rows) / (missed / n_free))
        is_better = (chance < least_chance) & (missed < 1 - MIN_EXPLAINED) & (variances > STILL**2 * len(endings))
        slopes, least_chance = np.where(is_better, fitted, slopes), np.where(is_better, chance, least_chance)
    slopes[:, goals] = 0
    return slopes
