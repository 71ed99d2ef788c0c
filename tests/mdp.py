"""Small random MDPs, and exact gradients got by differentiating their state distributions."""

from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch as th
from torch.autograd.functional import jacobian


class Steps(NamedTuple):
    state: th.Tensor
    action: th.Tensor
    reached: th.Tensor


@dataclass
class MDP:
    """Episodes start in state 0. If `episodic`, they end on reaching the last state."""

    transitions: th.Tensor  # (state, action, next state)
    rewards: th.Tensor  # (state, action)
    logits: th.Tensor  # (state, action)
    episodic: bool

    @classmethod
    def random(cls, seed, n_states=6, n_actions=3, episodic=False):
        generator = th.Generator().manual_seed(seed)
        transitions, rewards, logits = (
            th.randn(n_states, n_actions, *tail, generator=generator, dtype=th.float64)
            for tail in ((n_states,), (), ())
        )
        if episodic:
            transitions[:, :, 0] = -th.inf
        return cls((2 * transitions).softmax(-1), rewards, 0.7 * logits, episodic)

    @property
    def n_states(self):
        return len(self.logits)

    def chain(self, logits):
        return th.einsum("sa,sat->st", logits.softmax(1), self.transitions)

    def stationary(self, logits):
        """Of the chain in which an episode's last step leads straight to the next start."""
        chain = self.chain(logits)
        if self.episodic:
            chain = chain @ th.eye(self.n_states).double()[[*range(self.n_states - 1), 0]]
        return th.linalg.solve((th.eye(self.n_states) - chain + 1).T, th.ones(self.n_states).double())

    def log_distribution_gradient(self):
        """Shape (state, state * action). A terminal state is never in the chain, and is left out."""
        live = slice(self.n_states - self.episodic)
        return jacobian(lambda logits: self.stationary(logits)[live].log(), self.logits).flatten(1)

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


class MDPEnv(gym.Env):
    def __init__(self, mdp):
        self.mdp = mdp
        self.observation_space = gym.spaces.Discrete(mdp.n_states)
        self.action_space = gym.spaces.Discrete(mdp.logits.shape[1])
        self._outcomes, self._rewards = mdp.transitions.cumsum(-1).numpy(), mdp.rewards.numpy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action):
        reward = self._rewards[self.state, action]
        self.state = int(self._outcomes[self.state, action].searchsorted(self.np_random.random()))
        return self.state, reward, self.mdp.episodic and self.state == self.mdp.n_states - 1, False, {}


def relative_error(estimate, exact):
    return float((estimate.double() - exact).norm() / exact.norm())
