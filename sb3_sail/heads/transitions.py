"""What a head learns from: transitions between states, over a window of the last few batches."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_sail.imitation.ratio import EncodedStates


class States(NamedTuple):
    """A table of states, one a row."""

    encoded: Tensor  # By the state encoder.
    embedded: Tensor  # By the head's `embed`.
    terminal: Tensor
    ratio: Tensor  # Of demonstrated to visited states, as last estimated.

    def for_ratio(self, rows: Tensor | slice = slice(None)) -> EncodedStates:
        return EncodedStates(self.encoded[rows], self.terminal[rows])


def join_states(tables: Iterable[States]) -> States:
    return States(*map(th.cat, zip(*tables, strict=True)))


class Transitions(NamedTuple):
    """Steps ``(s, a, s')``. All but ``states`` have the leading shape (time, environments)."""

    states: States
    before: Tensor  # The row of s in `states`.
    after: Tensor  # The row of s'.
    first: Tensor  # Nothing led to s.
    done: Tensor  # The next step does not go on from s'.
    reward: Tensor
    explored: Tensor  # The learner took this step. Nothing learns from the others, which were played to be judged.
    projected_scores: Tensor

    @property
    def rows(self) -> Tensor:
        """The explored steps, as indices into the flattened fields."""
        return self.explored.flatten().nonzero()[:, 0]

    @property
    def terminal(self) -> Tensor:
        return self.states.terminal[self.after]

    @property
    def visited(self) -> EncodedStates:
        return self.states.for_ratio(self.after[self.explored])


class Window:
    """The last few batches, joined in time."""

    def __init__(self, n_batches: int) -> None:
        self._batches: deque[Transitions] = deque(maxlen=n_batches)

    def add(self, batch: Transitions) -> Transitions:
        """Add the newest batch, and return the whole window."""
        if self._batches:
            # A reset or an interrupted rollout leaves a gap, which no trace may cross.
            last = self._batches[-1]
            left, resumed = last.states.encoded[last.after[-1]], batch.states.encoded[batch.before[0]]
            last.done[-1] |= ~th.isclose(left, resumed, atol=1e-3).all(1) | ~batch.explored[0]
        self._batches.append(batch)

        shifted, offset = [], 0
        for part in self._batches:
            shifted.append(part._replace(before=part.before + offset, after=part.after + offset))
            offset += len(part.states.terminal)
        tables, *columns = zip(*shifted, strict=True)
        return Transitions(join_states(tables), *map(th.cat, columns))
