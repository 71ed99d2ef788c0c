"""Losses whose gradient is the head's read-out, and which let a batch be used for several epochs."""

from collections.abc import Iterable

import torch as th
from torch import Tensor


def approximate_kl(log_change: Tensor) -> Tensor:
    """Estimate the KL divergence from the old policy as PPO does, from ``log(pi / pi_old)`` of the old actions."""
    return (log_change.expm1() - log_change).mean()


def clipped_loss(weights: Tensor, log_change: Tensor, clip_range: float) -> Tensor:
    """Return PPO's clipped surrogate (Schulman et al., 2017), with the head's weights in place of advantages."""
    change = log_change.exp()
    return -th.min(weights * change, weights * change.clamp(1 - clip_range, 1 + clip_range)).mean()


def linear_loss(vector: Tensor, parameters: Iterable[Tensor], log_change: Tensor, clip_range: float) -> Tensor:
    """Return a loss that follows a fixed gradient until the policy has moved about as far as clipping would allow."""
    within_reach = approximate_kl(log_change.detach()) < clip_range**2 / 2
    position = th.cat([parameter.flatten() for parameter in parameters])
    return -(within_reach * vector) @ (position - position.detach())
