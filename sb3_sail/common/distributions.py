"""SB3's two commonest distributions, without torch's check of every value.

The check costs as much as a small network's forward pass, and ``torch.export`` cannot trace it.
The algorithms check observations and gradients themselves.
"""

import math
from functools import cached_property

import torch as th
from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution, Distribution
from torch import Tensor
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

from sb3_sail.common.layers import Rescaler

LOG_ROOT_TAU = math.log(math.tau) / 2
# A bound this many standard deviations away clips nothing. The distance to a farther one may overflow.
OUT_OF_REACH = 20.0


def clipped_mean(mean: Tensor, std: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the mean of a Gaussian's samples, once they are clipped to the bounds."""
    z = (th.stack([low - mean, mean - high]) / std).clamp_min(-OUT_OF_REACH)
    # How far samples pass each bound on average is z * cdf(z) + pdf(z), and GELU is the first term.
    below, above = F.gelu(z).add((-0.5 * z.square()).exp(), alpha=1 / math.sqrt(2 * math.pi))
    return mean.addcmul(std, below - above)


class UncheckedGaussian(DiagGaussianDistribution):
    """It takes half the operations of torch's. On a small batch, each costs more than its arithmetic."""

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> "UncheckedGaussian":
        self.mean, self.std, self._log_std = mean_actions, log_std.exp(), log_std
        self.__dict__.pop("distribution", None)
        return self

    @cached_property
    def distribution(self) -> Normal:  # type: ignore[override]
        return Normal(self.mean, self.std, validate_args=False)

    def sample(self) -> Tensor:
        return self.mean.addcmul(self.std, th.randn_like(self.mean))

    def log_prob(self, actions: Tensor) -> Tensor:
        return -0.5 * ((actions - self.mean) / self.std).square().sum(-1) - (self._log_std + LOG_ROOT_TAU).sum(-1)


class ClippedGaussian(UncheckedGaussian):
    """A Gaussian whose deterministic action is the mean of what the environment gets, after clipping.

    Near a bound, clipping weakens the noisy actions that the policy learned under. The Gaussian's own mean pushes
    harder than they ever did, and that is enough to topple a walker.
    """

    def __init__(self, rescaler: Rescaler) -> None:
        super().__init__(len(rescaler.center))
        self._rescaler = rescaler

    def mode(self) -> Tensor:
        rescaler = self._rescaler
        return clipped_mean(self.mean, self.std.detach(), rescaler.low, rescaler.high).where(
            rescaler.bounded, self.mean
        )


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
