"""Finding the inputs that give a landmark's place, such as an object's or a goal's, and the inputs that go there.

A demonstrator steers by the gap between a gripper and an object. From a few episodes a network cannot tell that from
steering by where each of them happened to be, so cloning is shown the gap.
"""

from collections.abc import Sequence

import torch as th
from torch import Tensor

MIN_EPISODES = 4
# Episodes are compared at so many even shares of their length.
N_PHASES = 5
# Until the first phase, a landmark moves by less than this share of its spread between episodes.
MAX_DRIFT = 0.2
# At some phase, the gap to a landmark has less than this share of the variance that chance would give it.
MAX_MISS = 0.05
# Two inputs whose gap never has more than this share are one thing, seen twice or a step apart.
MIN_PARTING = 0.02


def find_partners(episodes: Sequence[Tensor]) -> dict[int, int]:
    """Return, for each input that meets an earlier one, the one it meets best. Of each pair, one is a landmark.

    :param episodes: The inputs in their own units, each of shape (steps, inputs).
    """
    if len(episodes) < MIN_EPISODES:
        return {}
    phases = th.stack([each[th.linspace(0, len(each) - 1, 1 + N_PHASES).round().long()] for each in episodes])
    drift = (phases[:, 1] - phases[:, 0]).square().mean(0).sqrt()
    is_landmark = drift < MAX_DRIFT * phases[:, 0].std(0)
    pairs = []
    for landmark in is_landmark.nonzero()[:, 0].tolist():
        misses = _misses(phases, landmark)
        for other in (misses < MAX_MISS).nonzero()[:, 0].tolist():
            pairs.append((float(misses[other]), max(landmark, other), min(landmark, other)))
    return {later: earlier for _, later, earlier in sorted(pairs, reverse=True)}


def _misses(phases: Tensor, landmark: int) -> Tensor:
    """Return by how much each input misses the landmark at its best phase. ``phases`` is (episodes, phases, inputs)."""
    gaps = phases - phases[..., [landmark]]
    shares = gaps.var(0) / (phases.var(0) + phases[..., [landmark]].var(0))
    # A gap that also closes is better evidence, as when a goal has a wide tolerance.
    sizes = gaps.square().mean(0).sqrt()
    misses = (shares * sizes / sizes.amax(0)).nan_to_num(1.0).amin(0)
    return misses.where((shares > MIN_PARTING).any(0), 1.0)


def gap_matrix(episodes: Sequence[Tensor]) -> Tensor:
    """Return ``M`` such that ``standardised @ M`` has each input's scaled gap to its partner in its place."""
    inputs = th.cat(list(episodes))
    spread, matrix = inputs.std(0), th.eye(inputs.shape[1], device=inputs.device)
    for later, earlier in find_partners(episodes).items():
        gap = (inputs[:, later] - inputs[:, earlier]).std()
        matrix[later, later], matrix[earlier, later] = spread[later] / gap, -spread[earlier] / gap
    return matrix
