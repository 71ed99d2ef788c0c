"""What every head does, given its features: solve, centre and read out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_sail import backward_td
from sb3_sail.common.arguments import require_choice
from sb3_sail.common.layers import in_blocks
from sb3_sail.heads.scores import Scores
from sb3_sail.heads.solvers import Gradient, LeastSquaresSolver, Problem, Solver
from sb3_sail.heads.transitions import States, Transitions


@dataclass(frozen=True)
class HeadContext:
    """What the algorithm tells a head when it builds it."""

    observation_space: spaces.Space
    n_inputs: int  # The size of an encoded state.
    n_parameters: int  # Of the actor.
    device: th.device


class Head(nn.Module, ABC):
    """Represents ``g(s)``, the gradient of the log state distribution, as a linear function of features.

    A subclass defines ``features``, and may define ``embed`` and ``learn_features``. If it has an ``optimizer``
    attribute, that is saved with the model.

    :param context: Given by the algorithm. The other arguments come from ``head_kwargs``.
    :param readout: ``"ratio"`` averages ``g`` over the visited states, weighted by the ratio of demonstrated to
        visited states. ``"demonstrations"`` averages it over the demonstrated states, as the paper does, which is
        right only where the policy visits them.
    """

    transitions_per_update = 40  # Sets the `n_updates` that `learn_features` is asked for.

    def __init__(self, context: HeadContext, readout: str = "ratio") -> None:
        super().__init__()
        require_choice("head_kwargs['readout']", readout, ("ratio", "demonstrations"))
        self.readout = readout
        self.solver: Solver = LeastSquaresSolver()

    def embed(self, observations: PyTorchObs, encoded: Tensor) -> Tensor:
        """Return the part of the features that never changes. It is computed once a state, as ``States.embedded``."""
        return encoded

    @abstractmethod
    def features(self, states: States) -> Tensor:
        """Return ``phi(s)``, shape (n, k)."""

    def learn_features(self, window: Transitions, n_updates: int, gamma: float, trace_decay: float) -> None:
        """Improve the features, before each solve."""

    def feature_scale(self, features: Tensor) -> Tensor:
        """Return what to divide each feature by, so that the ridge weighs on all alike."""
        squares = in_blocks(lambda block: block.square().sum(0, keepdim=True), features)
        return (squares.sum(0) / len(features)).sqrt().clamp_min(1e-2)

    @th.no_grad()
    def solve(self, window: Transitions, scores: Scores, gamma: float, trace_decay: float) -> float:
        """Fit the head to the window, whose newest batch has these scores, and return the relative TD error."""
        table = self.features(window.states)
        self._scale = self.feature_scale(table)
        table, rows = table / self._scale, window.rows
        traces = backward_td.backward_traces(table[window.after], window.terminal, window.done, gamma * trace_decay)

        def explored(column: Tensor) -> Tensor:
            return column.flatten(0, 1).index_select(0, rows)

        # For the read-outs: each explored step's features before and after it, and what they are weighed by.
        after_rows = explored(window.after)
        self._before, self._after = table.index_select(0, explored(window.before)), table.index_select(0, after_rows)
        self._reward, self._ratio = explored(window.reward), window.states.ratio[after_rows]
        self._mass = backward_td.absorbing_mass(window.states.terminal[after_rows], gamma)
        self._continues = ~explored(window.first)
        self._scores, self._gamma = scores, gamma
        # The fixed point is g plus a constant, and g has zero mean over the visited states.
        # `sum` adds pairwise. A matrix product may add in order, and the solve would magnify its rounding.
        sums = in_blocks(lambda mass, block: (mass * block).sum(0, keepdim=True), self._mass[:, None], self._after)
        self._center = sums.sum(0) / self._mass.sum()
        predecessors = self._before * self._continues[:, None]
        problem = Problem(predecessors, self._after, explored(traces), explored(window.projected_scores), gamma)
        return self.solver.update(problem, scores)

    @th.no_grad()
    def gradient_at(self, states: States) -> Tensor:
        """Return ``g(s)``, shape (n, parameters)."""
        return self.solver.values(self.features(states) / self._scale - self._center, self._scores)

    @th.no_grad()
    def state_gradient(self, demonstrated: Callable[[], States]) -> Gradient:
        """Return the gradient of the demonstrated states' mean log-likelihood. Only one read-out asks for them."""
        if self.readout == "ratio":
            query = self._centered_mean(self._after, self._mass * self._ratio)
        else:
            states = demonstrated()
            mass = backward_td.absorbing_mass(states.terminal, self._gamma)
            query = self._centered_mean(self.features(states) / self._scale, mass)
        return self.solver.gradient(query, th.zeros_like(self._mass), self._scores)

    @th.no_grad()
    def reward_gradient(self) -> Gradient:
        """Return the policy gradient, ``E[r * (score + gamma * g(s))]`` (Morimura et al., 2010)."""
        query = self._gamma * self._centered_mean(self._before, self._reward * self._continues)
        return self.solver.gradient(query, self._reward, self._scores)

    def without_baseline(self, weights: Tensor, n_steps: int) -> Tensor:
        """Return the window's last ``n_steps`` weights, less what the state before predicts."""
        return backward_td.subtract_baseline(weights, self._before)[-n_steps:]

    def _centered_mean(self, features: Tensor, weights: Tensor) -> Tensor:
        sums = in_blocks(lambda part, block: part[None] @ (block - self._center), weights, features)
        return sums.sum(0) / len(weights)
