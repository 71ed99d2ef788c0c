"""Small random MDPs, in which the gradient that the heads estimate can be worked out exactly."""

from dataclasses import dataclass
from typing import Any, TypeVar

import gymnasium as gym
import torch as th
from torch import Tensor
from torch.autograd.functional import jacobian

SelfMDP = TypeVar("SelfMDP", bound="TabularMDP")


@dataclass
class TabularMDP:
    """An MDP with a softmax policy. Episodes start in state 0. If ``episodic``, they end on reaching the last state."""

    transitions: Tensor  # (state, action, next state)
    rewards: Tensor  # (state, action)
    logits: Tensor  # (state, action)
    episodic: bool

    @classmethod
    def random(cls: type[SelfMDP], seed: int, n_states: int = 6, n_actions: int = 3, episodic: bool = False) -> SelfMDP:
        generator = th.Generator().manual_seed(seed)
        transitions, rewards, logits = (
            th.randn(n_states, n_actions, *tail, generator=generator, dtype=th.float64)
            for tail in ((n_states,), (), ())
        )
        if episodic:
            transitions[:, :, 0] = -th.inf
        return cls((2 * transitions).softmax(-1), rewards, 0.7 * logits, episodic)

    @property
    def n_states(self) -> int:
        return len(self.logits)

    def chain(self, logits: Tensor) -> Tensor:
        """Return the probability of each next state under the policy, shape (state, next state)."""
        return th.einsum("sa,sat->st", logits.softmax(1), self.transitions)

    def stationary(self, logits: Tensor) -> Tensor:
        """Return the stationary distribution, where an episode's last step leads straight to the next start."""
        chain = self.chain(logits)
        if self.episodic:
            chain = chain @ th.eye(self.n_states).double()[[*range(self.n_states - 1), 0]]
        return th.linalg.solve((th.eye(self.n_states) - chain + 1).T, th.ones(self.n_states).double())

    def log_distribution_gradient(self) -> Tensor:
        """Return ``g``, shape (state, state * action). A terminal state is never in the chain, and is left out."""
        live = slice(self.n_states - self.episodic)
        return jacobian(lambda logits: self.stationary(logits)[live].log(), self.logits).flatten(1)


class TabularEnv(gym.Env[int, int]):
    """A :class:`TabularMDP` as an environment."""

    def __init__(self, mdp: TabularMDP) -> None:
        self.mdp = mdp
        self.observation_space = gym.spaces.Discrete(mdp.n_states)  # type: ignore[assignment]
        self.action_space = gym.spaces.Discrete(mdp.logits.shape[1])  # type: ignore[assignment]
        self._outcomes, self._rewards = mdp.transitions.cumsum(-1).numpy(), mdp.rewards.numpy()
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        reward = self._rewards[self.state, action]
        self.state = int(self._outcomes[self.state, action].searchsorted(self.np_random.random()))
        return self.state, reward, self.mdp.episodic and self.state == self.mdp.n_states - 1, False, {}
