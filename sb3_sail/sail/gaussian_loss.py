"""``PolicyLoss`` in closed form, for the default policy on vectors and Box actions.

Autograd spends longer on the loss's many small operations than on the network.
"""

from collections.abc import Iterator
from typing import Any

import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import Tensor

from sb3_sail.common.distributions import ClippedGaussian
from sb3_sail.imitation.cloning import BATCH_SIZE, LIKELIHOOD_STD, MARGIN_IN_STDS, ActionTerm, ActionUnits
from sb3_sail.sail.plain_actor import PlainActor, gaussian_log_prob
from sb3_sail.sail.policy_loss import Named, PolicyLoss
from sb3_sail.sail.surrogate import LeastSquaresSurrogate, Surrogate

SHOWN_BATCHES_AT_ONCE = 16


class GaussianLoss(PolicyLoss):
    """Gives the gradients and figures of ``PolicyLoss``, where ``suits`` holds. It keeps no ``history``."""

    objective: LeastSquaresSurrogate

    @staticmethod
    def suits(policy: ActorCriticPolicy, objective: Surrogate) -> bool:
        has_slope = isinstance(objective, LeastSquaresSurrogate) and objective.has_only_weights
        return has_slope and PlainActor.suits(policy) and all(p.requires_grad for p in policy.parameters())

    def __init__(self, *args: Any, ent_coef: float, bounds_coef: float) -> None:
        super().__init__(*args)
        self._ent_coef = ent_coef
        self._units = ActionUnits(self.policy)
        self._overshoot_scale = 2 * bounds_coef / self._units.half_range.square()
        self._action_scale = self.action_coef / LIKELIHOOD_STD**2 / BATCH_SIZE / self._units.half_range.square()
        self._actor = PlainActor(self.policy)
        self._features = self._actor.features(self.objective.steps.observations)
        self._samples = None if self.action_term is None else _shown_batches(self.action_term, self._actor)
        self._rows: list[Tensor] = []
        self._visited: list[tuple[Tensor, Tensor, Tensor]] = []  # Means, the log of the noise, and actions.
        self._shown: list[tuple[Tensor, Tensor, Tensor]] = []

    @th.no_grad()
    def backward(self, rows: Tensor) -> None:
        log_std = self.policy.log_std.clone()
        features, actions = self._features.index_select(0, rows), self.objective.steps.actions.index_select(0, rows)
        if self._samples is not None:
            shown_features, shown_actions = next(self._samples)
            features = th.cat([features, shown_features])
        means, std = self._actor.means(features), log_std.exp()
        mean, shown_mean = means[: len(rows)], means[len(rows) :]

        slope, log_std_slope = self._surrogate_slopes(rows, (actions - mean).div_(std), log_std)
        slope = slope.div_(std).add_(self._overshoot_slope(mean, std))
        self._rows.append(rows)
        self._visited.append((mean, log_std.expand_as(mean), actions))
        if self._samples is not None:
            slope = th.cat([slope, self._action_slope(shown_mean, std, shown_actions)])
            self._shown.append((shown_mean, log_std.expand_as(shown_mean), shown_actions))
        self._actor.backward(slope, log_std_slope.sub_(self._ent_coef))

    def _surrogate_slopes(self, rows: Tensor, z: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slopes in the means, times the noise, and in the log of the noise. ``z`` is in units of noise."""
        squares = z.square()
        slope = self.objective.slope(rows, gaussian_log_prob(squares, log_std))
        return slope[:, None] * z, slope @ squares.sub_(1)

    def _overshoot_slope(self, mean: Tensor, std: Tensor) -> Tensor:
        offset, reach = mean - self._units.center, self._units.half_range.add(std, alpha=MARGIN_IN_STDS)
        return (offset - offset.clamp(-reach, reach)).mul_(self._overshoot_scale / mean.numel())

    def _action_slope(self, mean: Tensor, std: Tensor, actions: Tensor) -> Tensor:
        assert isinstance(self.policy.action_dist, ClippedGaussian)
        mode, mode_slope = self.policy.action_dist.mode_and_slope(mean, std)
        return (mode - actions).mul_(mode_slope).mul_(self._action_scale)

    @th.no_grad()
    def figures(self) -> Named:
        mean, log_std, actions = map(th.cat, zip(*self._visited, *self._shown, strict=True))
        return self._evaluate(th.cat(self._rows), self.policy.action_dist.proba_distribution(mean, log_std), actions)[1]


def _shown_batches(action_term: ActionTerm, actor: PlainActor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield samples of demonstrated steps, as features and actions."""
    while True:
        observations, actions = action_term.sample(SHOWN_BATCHES_AT_ONCE)
        yield from zip(actor.features(observations).split(BATCH_SIZE), actions.split(BATCH_SIZE), strict=True)
