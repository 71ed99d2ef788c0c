"""Forward TD on the ratio: the transpose of the backward recursion, which can learn from old experience."""

from copy import deepcopy

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

from sb3_sail.common.layers import descend
from sb3_sail.common.soap import Soap

WIDTH = 128
LEARNING_RATE = 1e-3


def n_step_targets(gain: Tensor, valid: Tensor, terminal: Tensor, value_after: Tensor, gamma: float) -> Tensor:
    """Return each run's discounted gains, plus the value of the state where it stops unless that is terminal.

    :param gain: Shape (steps, batch, terms).
    :param valid: Whether a step belongs to its run, shape (steps, batch).
    :param terminal: Whether a step reached a terminal state, in the same shape.
    :param value_after: The value after each run's last valid step, shape (batch, terms).
    """
    discounts = valid * gamma ** th.arange(len(gain), device=gain.device)[:, None]
    goes_on = gamma ** valid.sum(0) * ~(terminal & valid).any(0)
    return (discounts[..., None] * gain).sum(0) + goes_on[:, None] * value_after


class Critic(nn.Module):
    """Action values on encoded states, one for each term of the objective, with a slowly following copy.

    :param n_actions: The number of Discrete actions, or the size of a Box action, which is scaled to [-1, 1].
    """

    def __init__(self, n_inputs: int, n_actions: int, n_terms: int, discrete: bool) -> None:
        super().__init__()
        self._discrete, self._n_terms = discrete, n_terms
        sizes = (n_inputs, n_actions * n_terms) if discrete else (n_inputs + n_actions, n_terms)
        # Layer normalisation bounds what the values can extrapolate to at actions that were never tried.
        self.network = nn.Sequential(*create_mlp(*sizes, [WIDTH, WIDTH], post_linear_modules=[nn.LayerNorm]))
        self.target = deepcopy(self.network).requires_grad_(False)
        self.optimizer = Soap(self.network.parameters(), LEARNING_RATE)

    def action_values(self, states: Tensor, target: bool = False) -> Tensor:
        """Return the value of every Discrete action, shape (n, actions, terms)."""
        return (self.target if target else self.network)(states).unflatten(1, (-1, self._n_terms))

    def forward(self, states: Tensor, actions: Tensor, target: bool = False) -> Tensor:
        """Return the values of these actions, shape (n, terms)."""
        if self._discrete:
            return self.action_values(states, target)[th.arange(len(states), device=states.device), actions]
        return (self.target if target else self.network)(th.cat([states, actions], 1))

    def update(self, states: Tensor, actions: Tensor, targets: Tensor, tau: float) -> Tensor:
        """Take one step towards the targets, and return the squared TD error."""
        loss = (self(states, actions) - targets).square().sum() / len(states)
        if not loss.isfinite():
            raise FloatingPointError("The critic's targets hold NaN or infinity. The policy was left as it was.")
        descend(self.optimizer, loss)
        with th.no_grad():
            th._foreach_lerp_(list(self.target.parameters()), list(self.network.parameters()), tau)
        return loss.detach()
