"""From rollouts to the gradients of the state and reward terms, by way of the head."""

import math

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_sail.common.clock import Clock
from sb3_sail.heads import Head
from sb3_sail.heads.scores import Scores
from sb3_sail.heads.solvers import Gradient
from sb3_sail.heads.transitions import States, Transitions, Window
from sb3_sail.imitation.comparison import Comparison
from sb3_sail.imitation.ratio import EncodedStates
from sb3_sail.sail.rollouts import Rollout

TRANSITIONS_PER_RATIO_UPDATE = 128


class GradientEstimator:
    """Keeps a window of recent transitions, on which it trains the ratio model and the head."""

    def __init__(self, head: Head, comparison: Comparison, n_batches: int, clock: Clock) -> None:
        self._head, self._comparison, self._clock = head, comparison, clock
        self._batches = Window(n_batches)
        self.is_solved = False

    def add(self, rollout: Rollout, encoded: Tensor, scores: Scores) -> None:
        """Add a rollout, given its observations' encodings and its steps' scores."""
        states = self._states(rollout.observations, encoded, rollout.terminal)
        projections = scores.projections()
        projected = projections.new_zeros(*rollout.explored.shape, projections.shape[1])
        projected[rollout.explored] = projections
        self.batch = Transitions(
            states,
            before=rollout.before,
            after=rollout.after,
            first=rollout.first,
            done=rollout.done,
            reward=rollout.reward,
            explored=rollout.explored,
            projected_scores=projected,
        )
        self._window, self._scores = self._batches.add(self.batch), scores

    def update_ratio(self, demonstrated: EncodedStates, random: EncodedStates | None) -> None:
        """Teach the ratio model, and put its estimates in the window."""
        visited = self._window.visited
        for _ in range(math.ceil(self._clock.step_weight * len(self._scores) / TRANSITIONS_PER_RATIO_UPDATE)):
            self._comparison.ratio_model.update(visited, demonstrated, random)
        self._with_ratio(self._window.states)

    def update_head(self, gamma: float, trace_decay: float) -> float:
        """Improve the head's features, solve for its output layer, and return the relative TD error."""
        n_updates = math.ceil(self._clock.step_weight * len(self._scores) / self._head.transitions_per_update)
        self._head.learn_features(self._window, n_updates, gamma, trace_decay)
        error = self._head.solve(self._window, self._scores, gamma, trace_decay)
        self.is_solved = True
        return error

    def read_out(self, term: str, importance: Tensor) -> Gradient:
        """Return the ``"state"`` or ``"reward"`` term's gradient, for the last steps, which have this importance."""
        gradient = (
            self._head.state_gradient(self._demonstrated_states) if term == "state" else self._head.reward_gradient()
        )
        if gradient.weights is None:
            return gradient
        weights = self._head.without_baseline(gradient.weights, len(importance))
        return Gradient(weights=weights - (importance * weights).mean())

    def gradient_at(self, observations: PyTorchObs) -> Tensor:
        """Return the gradient of the log state distribution, shape (n, parameters)."""
        encoded = self._comparison.encoder(observations)
        states = self._states(observations, encoded, encoded.new_zeros(len(encoded), dtype=th.bool))
        return self._head.gradient_at(self._with_ratio(states))

    def _demonstrated_states(self) -> States:
        observations, terminal = self._comparison.observations()
        return self._with_ratio(self._states(observations, self._comparison.encoder(observations), terminal))

    def _states(self, observations: PyTorchObs, encoded: Tensor, terminal: Tensor) -> States:
        return States(encoded, self._head.embed(observations, encoded), terminal, encoded.new_ones(len(encoded)))

    def _with_ratio(self, states: States) -> States:
        if self._comparison.demonstrations is not None:
            states.ratio.copy_(self._comparison.ratio_model.ratio(states.for_ratio()))
        return states
