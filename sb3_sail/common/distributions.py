"""SB3's two commonest distributions, without torch's check of every value.

The check costs as much as a small network's forward pass, and ``torch.export`` cannot trace it.
The algorithms check observations and gradients themselves.
"""

import math

import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution, Distribution
from torch import Tensor
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

from sb3_sail.common.layers import Rescaler


def clipped_mean(mean: Tensor, std: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the mean of a Gaussian's samples, once they are clipped to the bounds."""
    z = th.stack([low - mean, mean - high]) / std
    # How far samples pass each bound on average is z * cdf(z) + pdf(z), and GELU is the first term.
    below, above = F.gelu(z).add((-0.5 * z.square()).exp(), alpha=1 / math.sqrt(2 * math.pi))
    return mean.addcmul(std, below - above)


class UncheckedGaussian(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> "UncheckedGaussian":
        self._mean, self._log_std, self._std = mean_actions, log_std, log_std.exp()
        self.distribution = Normal(mean_actions, self._std, validate_args=False)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        # torch's takes twice the operations, and each costs more than its arithmetic.
        constant = self._log_std.sum(-1) + self.action_dim * math.log(2 * math.pi) / 2
        return -0.5 * ((actions - self._mean) / self._std).square().sum(-1) - constant


class ClippedGaussian(UncheckedGaussian):
    """A Gaussian whose deterministic action is the mean of what the environment gets, after clipping.

    Near a bound, clipping weakens the noisy actions that the policy learned under. The Gaussian's own mean pushes
    harder than they ever did, and that is enough to topple a walker.
    """

    def __init__(self, rescaler: Rescaler) -> None:
        super().__init__(len(rescaler.center))
        self._rescaler = rescaler

    def mode(self) -> Tensor:
        mean, std = self._mean, self._std.detach()
        return th.where(self._rescaler.bounded, clipped_mean(mean, std, self._rescaler.low, self._rescaler.high), mean)


class UncheckedCategorical(CategoricalDistribution):
    def proba_distribution(self, action_logits: Tensor) -> "UncheckedCategorical":
        self.distribution = Categorical(logits=action_logits, validate_args=False)
        return self


def unchecked(distribution: Distribution) -> Distribution:
    """Return the same distribution without the check, where there is such a one."""
    if type(distribution) is DiagGaussianDistribution:
        return UncheckedGaussian(distribution.action_dim)
    if type(distribution) is CategoricalDistribution:
        return UncheckedCategorical(distribution.action_dim)
    return distribution
