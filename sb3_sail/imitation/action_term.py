"""The action term of the objective: the likelihood of the demonstrated actions."""

import warnings

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor
from torch.nn import functional as F

from sb3_sail.common.distributions import ClippedGaussian
from sb3_sail.common.layers import is_unbounded, nominal_range
from sb3_sail.common.observations import random_rows
from sb3_sail.imitation.features import Features
from sb3_sail.policies import action_bounds, flat_bounds, rounded_for

BATCH_SIZE = 128
# The noise at which Box actions are scored, as a share of half their range.
LIKELIHOOD_STD = 0.2
# To act at a bound in spite of its noise, a policy must aim beyond it.
MARGIN_IN_STDS = 1.5


def actions_to_tensor(actions: np.ndarray, policy: ActorCriticPolicy) -> Tensor:
    """Return a batch of actions in the shape and type that the policy's distribution takes."""
    if isinstance(policy.action_space, spaces.Discrete):
        return th.tensor(actions.reshape(-1), dtype=th.long, device=policy.device)
    size = int(np.prod(policy.action_space.shape or ()))
    return th.tensor(actions.reshape(-1, size), dtype=th.float32, device=policy.device)


def as_drawn(actions: np.ndarray, policy: ActorCriticPolicy) -> Tensor:
    """Return a batch of the environment's actions as the policy's distribution would have drawn them."""
    return actions_to_tensor(policy.scale_action(actions) if policy.squash_output else actions, policy)


def for_environment(drawn: Tensor, policy: ActorCriticPolicy) -> np.ndarray:
    """Return a batch of actions drawn from the policy's distribution as the environment takes them."""
    space = policy.action_space
    actions = drawn.cpu().numpy().reshape(-1, *space.shape)  # type: ignore[misc]
    if isinstance(space, spaces.Box):
        actions = (policy.unscale_action(actions) if policy.squash_output else actions).clip(space.low, space.high)
    return rounded_for(space, actions)


def buffer_range(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and half the width of the actions that a replay buffer stores as -1 to 1."""
    center, half_range = nominal_range(*flat_bounds(space))
    return center.numpy().reshape(space.shape), half_range.numpy().reshape(space.shape)


class ActionUnits:
    """Measures a policy's Box actions in units in which their range is from -1 to 1."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        low, high = action_bounds(policy)
        center, half_range = nominal = nominal_range(low, high)
        rescaler = getattr(policy, "rescaler", None)
        if rescaler is not None and rescaler.bounded:
            center, half_range = rescaler.center.clone(), rescaler.half_range
        self.center, self.half_range = center, half_range.where(half_range > 0, 1.0)
        has_scale = getattr(rescaler, "is_fitted", False) or not half_range.equal(nominal[1])
        if is_unbounded(low, high).any() and not has_scale:
            warnings.warn(
                f"The bounds of {policy.action_space} are too wide to say how large actions are, so those are taken "
                "to be about 1 in size. If they are not, give the action space its real bounds.",
                stacklevel=1,
            )

    def scale(self, actions: Tensor) -> Tensor:
        return (actions - self.center) / self.half_range

    def overshoot(self, distribution: Distribution) -> Tensor:
        """Return each row's penalty on means so far out that nearly every action is clipped, and nothing pulls back."""
        if isinstance(distribution, ClippedGaussian):
            mean, limit = distribution.mean, self.half_range.add(distribution.std.detach(), alpha=MARGIN_IN_STDS)
        else:
            mean, limit = distribution.mode(), self.half_range
        return (F.relu((mean - self.center).abs() - limit) / self.half_range).square().mean(1)


class ActionTerm:
    """Draws demonstrated steps, and scores a policy's distribution against them."""

    def __init__(self, features: Features) -> None:
        policy, demonstrations, self._features = features.policy, features.demonstrations, features
        assert demonstrations is not None and demonstrations.actions is not None
        self._units = ActionUnits(policy) if isinstance(policy.action_space, spaces.Box) else None
        self._actions, self._rows = as_drawn(demonstrations.actions, policy), demonstrations.useful_steps

    def __len__(self) -> int:
        return len(self._rows)

    def sample(self) -> tuple[PyTorchObs, Tensor]:
        rows = self._rows[random_rows(len(self._rows), BATCH_SIZE)]
        return self._features.demonstrated(rows), self._actions[rows]

    def loss(self, policy: ActorCriticPolicy) -> Tensor:
        """Return the mean loss on a fresh sample."""
        observations, actions = self.sample()
        return self.losses(policy.get_distribution(observations), actions).mean()

    def losses(self, distribution: Distribution, actions: Tensor) -> Tensor:
        """Return each action's negative log-likelihood, up to a constant.

        Box actions are scored at a fixed noise: a deterministic expert would drive a learned one to zero.
        """
        if self._units is None:
            return -distribution.log_prob(actions)
        return 0.5 * ((distribution.mode() - actions) / (LIKELIHOOD_STD * self._units.half_range)).square().sum(1)
