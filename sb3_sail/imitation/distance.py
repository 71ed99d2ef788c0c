"""How far an episode is from the demonstrations: the measure by which the best policy is kept."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch as th
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from sb3_sail.common.observations import to_tensors
from sb3_sail.imitation.reference import Reference

N_POINTS = 256
# No two states are further apart than this, in standard deviations. Standing still is at about 1.3 from a gait.
FARTHEST = 2.0
# The cost of a step at which one episode is over and the other is not. When it ends says more than how it looks.
MISTIMED = 3 * FARTHEST
# An episode is compared with the few demonstrations whose mean state is nearest.
N_COMPARED = 3


class Track(NamedTuple):
    """An episode as a fixed number of states. If it terminated, it rests in its last state until the horizon."""

    states: Tensor
    resting: Tensor


def transport_cost(first: Track, second: Track) -> float:
    """Return the mean distance between paired states, under the best pairing: the Wasserstein distance."""
    costs = th.cdist(first.states, second.states).clamp(max=FARTHEST)
    table = costs.masked_fill(first.resting[:, None] != second.resting, MISTIMED).cpu().numpy()
    return float(table[linear_sum_assignment(table)].mean())


class EpisodeDistance:
    """The transport cost from an episode to the nearest demonstration, in what the ratio model sees of a state."""

    def __init__(self, reference: Reference, horizon: int) -> None:
        self._reference, self.horizon = reference, horizon
        self.stride = math.ceil(self.horizon / N_POINTS)  # Steps between the observations that it needs.

    def __call__(self, observations: Any, length: int, terminated: bool) -> float:
        """Return the distance of an episode, given its observations at even times. Without demonstrations it is 0."""
        if self._reference.demonstrations is None:
            return 0.0
        encoder = self._reference.encoder
        encoded = encoder(to_tensors(observations, encoder.space, encoder.device))
        track, (others, means) = self._track(encoded, length, terminated), self._demonstrated
        nearest = (means - track.states.mean(0)).norm(dim=1).argsort()[:N_COMPARED]
        return min(transport_cost(track, others[index]) for index in nearest)

    def refresh(self) -> None:
        """Encode the demonstrations again, for a normaliser whose statistics have moved."""
        self.__dict__.pop("_demonstrated", None)

    @cached_property
    def _demonstrated(self) -> tuple[list[Track], Tensor]:
        assert self._reference.demonstrations is not None
        tracks = []
        for episode in self._reference.episodes():
            steps = episode[: self.horizon]
            encoded = self._reference.encode(np.append(steps[: -1 : self.stride], steps[-1])).encoded
            tracks.append(self._track(encoded, len(steps), bool(self._reference.demonstrations.terminals[steps[-1]])))
        return tracks, th.stack([track.states.mean(0) for track in tracks])

    def _track(self, encoded: Tensor, length: int, terminated: bool) -> Track:
        times = th.linspace(0, 1, min(N_POINTS, self.horizon), device=encoded.device)
        # The first steps say more of the start than of the policy. But each step that a fall forfeits counts alike.
        progress = times * self.horizon / length if terminated else times.sqrt()
        rows, resting = (progress.clamp(max=1) * (len(encoded) - 1)).round().long(), (progress >= 1) & terminated
        view = self._reference.ratio_model.view
        return Track(view(encoded[rows], resting) / view.size, resting)
