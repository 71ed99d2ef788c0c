"""More exact values of small random MDPs, and samples from them."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch.autograd.functional import jacobian

from sb3_sail.envs.tabular import TabularMDP


class Steps(NamedTuple):
    state: th.Tensor
    action: th.Tensor
    reached: th.Tensor


class MDP(TabularMDP):
    def visits(self, logits):
        """Expected visits to each non-terminal state in one episode."""
        live = self.chain(logits)[:-1, :-1]
        return th.linalg.inv(th.eye(len(live)) - live)[0]

    def episodic_gradient(self, gamma, state_values=None):
        """The gradient, per step, of the discounted sum to come of the rewards, or of the values of the states reached.

        Each state counts by how often it is visited, as in every on-policy method. The terminal state is absorbing.
        """

        def gain_and_chain(logits):
            chain = self.chain(logits)[:-1]
            if state_values is None:
                return (logits.softmax(1) * self.rewards).sum(1)[:-1], chain[:, :-1]
            return chain @ th.cat([state_values[:-1], state_values[-1:] / (1 - gamma)]), chain[:, :-1]

        gain, chain = gain_and_chain(self.logits)
        to_come = th.linalg.solve(th.eye(len(chain)) - gamma * chain, gain)
        share = self.visits(self.logits) / self.visits(self.logits).sum()

        def improvement(logits):
            gain, chain = gain_and_chain(logits)
            return share @ (gain + gamma * chain @ to_come)

        return jacobian(improvement, self.logits).flatten()

    def scores(self, steps):
        scores = th.zeros(len(steps.state), *self.logits.shape, dtype=th.float64)
        rows = th.arange(len(scores))
        scores[rows, steps.state] = -self.logits.softmax(1)[steps.state]
        scores[rows, steps.state, steps.action] += 1
        return scores.flatten(1)

    def every_step(self):
        """All steps, with their stationary probabilities."""
        steps = Steps(*th.cartesian_prod(*map(th.arange, self.transitions.shape)).T)
        joint = self.stationary(self.logits)[:, None, None] * self.logits.softmax(1)[..., None] * self.transitions
        return steps, joint.flatten()

    def sample(self, n_steps, seed=0):
        rng = np.random.default_rng(seed)
        outcomes = (self.logits.softmax(1)[..., None] * self.transitions).flatten(1).cumsum(1).numpy()
        state, rows = 0, []
        for draw in rng.random(n_steps):
            action, reached = divmod(int(np.searchsorted(outcomes[state], draw)), self.n_states)
            rows.append((state, action, reached))
            state = 0 if self.episodic and reached == self.n_states - 1 else reached
        return Steps(*th.tensor(rows).T)


def relative_error(estimate, exact):
    return float((estimate.double() - exact).norm() / exact.norm())
