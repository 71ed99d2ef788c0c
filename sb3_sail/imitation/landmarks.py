"""Finding the inputs that give a landmark's place, such as an object's or a goal's, and the inputs that go there.

A demonstrator steers by the gap between a gripper and an object. From a few episodes a network cannot tell that from
steering by where each of them happened to be, so it is shown the gap.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import fdtr

# Something counts as found if unrelated inputs would show it, in any of the comparisons made, less often than this.
FALSE_ALARMS = 0.001
# A place's coordinates stand side by side. So the inputs next to a pair are one comparison, and not one of many.
FALSE_ALARMS_BESIDE = 0.05
N_PHASES = 5  # Episodes are compared at so many even shares of their length.
# An input lies still, or two are one thing seen twice, if it moves by less than this share of its spread.
STILL = 0.2


def find_partners(episodes: Sequence[np.ndarray]) -> dict[int, int]:
    """Return, for each input that meets an earlier one, the one it meets best. Of each pair, one is a landmark.

    :param episodes: The inputs in their own units, each of shape (steps, inputs).
    """
    phases = np.stack([each[np.linspace(0, len(each) - 1, 1 + N_PHASES).round().astype(int)] for each in episodes])
    phases = phases.astype(float)
    drift, spread = np.median(np.abs(phases[:, 1] - phases[:, 0]), 0), phases[:, 0].std(0, ddof=1)
    is_rounding = spread <= 1e-6 * np.abs(phases).max((0, 1))
    landmarks = np.flatnonzero((drift < STILL / 2 * spread) & ~is_rounding).tolist()
    chances = {}
    for landmark in landmarks:
        of_each = _chances_of_meeting(phases, landmark)
        for other in np.flatnonzero(of_each < FALSE_ALARMS_BESIDE).tolist():
            chances[max(landmark, other), min(landmark, other)] = of_each[other]
    pairs = {pair for pair, chance in chances.items() if chance * phases[0].size * len(landmarks) < FALSE_ALARMS}
    while beside := {(later + by, earlier + by) for later, earlier in pairs for by in (-1, 1)} & chances.keys() - pairs:
        pairs |= beside
    return dict(sorted(pairs, key=lambda pair: (chances[pair], pair), reverse=True))


@np.errstate(divide="ignore", invalid="ignore")
def _chances_of_meeting(phases: np.ndarray, landmark: int) -> np.ndarray:
    """Return how likely each input would be to come so near the landmark, at its best phase, if they were unrelated.

    The difference of unrelated inputs varies as much as their sum does, so the ratio follows the F distribution.
    ``phases`` has the shape (episodes, phases, inputs).
    """
    n, gaps = len(phases), phases - phases[..., [landmark]]
    by_chance, squares = (phases + phases[..., [landmark]]).var(0, ddof=1), np.square(gaps).mean(0)
    ratios = gaps.var(0, ddof=1) / by_chance
    # The gap may be the same each time, as above an object, or be small, as at a goal with a wide tolerance.
    chances = 2 * np.minimum(fdtr(n - 1, n - 1, ratios), fdtr(n, n - 1, squares / by_chance))
    chances = np.nan_to_num(chances * (squares / squares.max(0)) ** 0.5, nan=1).min(0)  # And it closes.
    return np.where((ratios > STILL**2 / 2).any(0), chances, 1)
