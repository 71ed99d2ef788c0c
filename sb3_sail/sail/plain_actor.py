"""The default policy on vectors and Box actions, without distribution objects or autograd."""

import math

import torch as th
from gymnasium.spaces import Box
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_sail.common.backprop import backprop_through, has_hooks
from sb3_sail.common.distributions import ClippedGaussian
from sb3_sail.common.observations import has_images
from sb3_sail.policies import SailMultiInputPolicy, SailPolicy

LOG_SQRT_TAU = math.log(math.tau) / 2


class PlainActor:
    """A view of a policy that it ``suits``, which shares its parameters. Call it with gradients off."""

    @staticmethod
    def suits(policy: ActorCriticPolicy) -> bool:
        # A subclass or a hook may make the distribution, or its gradient, in another way.
        is_own = type(policy) in (SailPolicy, SailMultiInputPolicy) and not has_hooks(policy)
        flattens = type(policy.pi_features_extractor) in (FlattenExtractor, CombinedExtractor)
        has_fixed_features = flattens and not has_images(policy.observation_space)
        return is_own and has_fixed_features and isinstance(policy.action_dist, ClippedGaussian)

    def __init__(self, policy: ActorCriticPolicy) -> None:
        assert isinstance(policy, SailPolicy) and policy.rescaler is not None
        self._policy, self._log_std = policy, policy.log_std
        self._box_standardizer = policy.standardizer.parts[0] if isinstance(policy.observation_space, Box) else None
        self._center, self._half_range = policy.rescaler.center, policy.rescaler.half_range
        self._network = backprop_through([*policy.mlp_extractor.policy_net, policy.action_net])

    def features(self, observations: PyTorchObs) -> Tensor:
        if self._box_standardizer is not None and isinstance(observations, Tensor):  # The same, in half the time.
            return self._box_standardizer(observations.float()).flatten(1)
        return self._policy.actor_features(observations)

    def means(self, features: Tensor) -> Tensor:
        return self._center.addcmul(self._network.forward(features), self._half_range)

    def backward(self, slope: Tensor, log_std_slope: Tensor) -> None:
        """Set each parameter's ``grad``, given the loss's slopes in the last means and in the log of the noise."""
        self._network.backward(slope * self._half_range)
        self._log_std.grad = log_std_slope

    def draw(self, observations: PyTorchObs) -> tuple[Tensor, Tensor]:
        """Return an action for each observation, and its log-likelihood."""
        means = self.means(self.features(observations))
        noise = th.randn_like(means)
        return means.addcmul_(noise, self._log_std.exp()), gaussian_log_prob(noise.square(), self._log_std)


def gaussian_log_prob(squares: Tensor, log_std: Tensor) -> Tensor:
    """Return each row's log-likelihood, given its squared deviations in units of the noise."""
    return th.add(log_std, squares, alpha=0.5).add_(LOG_SQRT_TAU).sum(1).neg_()
