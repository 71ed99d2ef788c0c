"""SB3's two commonest distributions, without torch's check of every value.

The check costs as much as a small network's forward pass, and ``torch.export`` cannot trace it.
The algorithms check observations and gradients themselves.
"""

from stable_baselines3.common.distributions import CategoricalDistribution, DiagGaussianDistribution, Distribution
from torch import Tensor
from torch.distributions import Categorical, Normal


class UncheckedGaussian(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> "UncheckedGaussian":
        self.distribution = Normal(mean_actions, log_std.exp(), validate_args=False)
        return self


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
