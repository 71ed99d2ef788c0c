"""How many steps of an episode are judged. Among very many environments, a whole one would take most of a run."""

import math

from sb3_sail.imitation.reference import Reference

# An episode is judged on at most this many times the longest demonstration's steps, or on so many if there is none.
PATIENCE, DEFAULT_HORIZON = 3, 1000
# It is cut off after this much learning, in steps as the default schedules count them. As the run goes on the
# cut-off doubles, and stays under this share of each environment's steps.
LONGEST_ROUND, LONGEST_SHARE = 40_000, 0.25
MIN_CUT_OFF = 160  # Steps. A clone follows the demonstration for a while, so on fewer it is hard to beat.


def full_horizon(reference: Reference, time_limit: int | None) -> int:
    """Return the steps after which an episode has shown all that it will."""
    if reference.demonstrations is None:
        return time_limit or DEFAULT_HORIZON
    patience = PATIENCE * max(map(len, reference.episodes()))
    return min(patience, time_limit or patience)


def cut_off(n_envs: int, pace: float, steps_taken: int) -> int:
    """Return the most steps that a round can wait for, when each step counts for ``pace`` in the model's age."""
    first = max(MIN_CUT_OFF, math.ceil(LONGEST_ROUND / (n_envs * pace)))
    growth = LONGEST_SHARE * steps_taken / n_envs / first
    return first * 2 ** int(math.log2(max(growth, 1)))
