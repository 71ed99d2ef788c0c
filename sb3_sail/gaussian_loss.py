"""``PolicyLoss`` in closed form, for the default policy on Box actions.

Autograd spends longer on the loss's many small operations than on the network, so here it sees only the network.
"""

import math
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from sb3_sail.cloning import LIKELIHOOD_STD, MARGIN_IN_STDS, ActionUnits
from sb3_sail.distributions import ClippedGaussian
from sb3_sail.policies import SailCnnPolicy, SailMultiInputPolicy, SailPolicy
from sb3_sail.policy_loss import Named, PolicyLoss
from sb3_sail.surrogate import LeastSquaresSurrogate, Surrogate

LOG_SQRT_TAU = math.log(math.tau) / 2


class GaussianLoss(PolicyLoss):
    """Gives the gradients and figures of ``PolicyLoss``, where ``suits`` holds. It keeps no ``history``."""

    objective: LeastSquaresSurrogate

    @staticmethod
    def suits(policy: ActorCriticPolicy, objective: Surrogate) -> bool:
        # A subclass may make its distribution in another way.
        is_own = type(policy) in (SailPolicy, SailCnnPolicy, SailMultiInputPolicy)
        is_plain = is_own and isinstance(policy.action_dist, ClippedGaussian)
        has_slope = isinstance(objective, LeastSquaresSurrogate) and objective.has_only_weights
        return is_plain and has_slope and all(parameter.requires_grad for parameter in policy.parameters())

    def __init__(self, *args: Any, ent_coef: float, bounds_coef: float) -> None:
        super().__init__(*args)
        self._ent_coef, self._bounds_coef = ent_coef, bounds_coef
        self._units = ActionUnits(self.policy)
        self._rows: list[Tensor] = []
        self._visited: list[Tensor] = []
        self._shown: list[Tensor] = []

    def backward(self, rows: Tensor) -> None:
        distribution, actions = self._minibatch(rows)
        assert isinstance(distribution, ClippedGaussian)
        n, mean, log_std = len(rows), distribution.distribution.mean, self.policy.log_std
        with th.no_grad():
            std = log_std.exp()
            slope, log_std_slope = self._surrogate_slopes(rows, (actions[:n] - mean[:n]).div_(std), log_std)
            slope = slope.div_(std).add_(self._overshoot_slope(mean[:n], std), alpha=self._bounds_coef)
            if self.action_term is not None:
                slope = th.cat([slope, self._action_slope(distribution, mean[n:], std, actions[n:])])
            self._rows.append(rows)
            seen = th.stack([mean, log_std.expand_as(mean), actions], 1)
            self._visited.append(seen[:n])
            self._shown.append(seen[n:])
        th.autograd.backward([mean, log_std], [slope, log_std_slope.sub_(self._ent_coef)])

    def _surrogate_slopes(self, rows: Tensor, z: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slopes in the means, times the noise, and in the log of the noise. ``z`` is in units of noise."""
        squares = z.square()
        log_prob = th.add(-LOG_SQRT_TAU - log_std, squares, alpha=-0.5).sum(1)
        slope = self.objective.slope(rows, log_prob)
        return slope[:, None] * z, slope @ squares.sub_(1)

    def _overshoot_slope(self, mean: Tensor, std: Tensor) -> Tensor:
        offset, half_range = mean - self._units.center, self._units.half_range
        reach = half_range.add(std, alpha=MARGIN_IN_STDS)
        return (offset - offset.clamp(-reach, reach)).mul_(2 / mean.numel() / half_range.square())

    def _action_slope(self, distribution: ClippedGaussian, mean: Tensor, std: Tensor, actions: Tensor) -> Tensor:
        mode, mode_slope = distribution.mode_and_slope(mean, std)
        scale = self.action_coef / LIKELIHOOD_STD**2 / len(mean) / self._units.half_range.square()
        return (mode - actions).mul_(mode_slope).mul_(scale)

    @th.no_grad()
    def figures(self) -> Named:
        mean, log_std, actions = th.cat(self._visited + self._shown).unbind(1)
        return self._evaluate(th.cat(self._rows), self.policy.action_dist.proba_distribution(mean, log_std), actions)[1]
