"""Losses whose gradient is the head's read-out, and which let one read-out serve several epochs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import torch as th
from stable_baselines3.common.distributions import Distribution
from torch import Tensor

from sb3_sail.heads.solvers import Gradient
from sb3_sail.sail.steps import Steps

# A step of typical weight asks for this many times `clip_range` as its change in log-likelihood. Most of a weight is
# noise, so the fit grants only a small part of that.
CHANGE_PER_CLIP_RANGE = 12.5
MIN_CLIP_RANGE = 1e-4


class Surrogate(ABC):
    """The state and reward terms of one update.

    :param gradients: Those terms, by name.
    :param clip_range: Sets how far the policy may move.
    """

    reuses_batches: ClassVar[bool]

    def __init__(
        self, steps: Steps, gradients: dict[str, Gradient], parameters: Sequence[Tensor], clip_range: float
    ) -> None:
        self.steps = steps
        self._weights = {name: term.weights for name, term in gradients.items() if term.weights is not None}
        self._vectors = {name: term.vector for name, term in gradients.items() if term.vector is not None}
        self._parameters, self._clip_range = parameters, clip_range
        self._seen: list[tuple[Tensor, Tensor]] = []

    def terms(self, rows: Tensor, distribution: Distribution, actions: Tensor) -> dict[str, Tensor]:
        """Return the terms of the loss on these steps, which are the first rows of the distribution and the actions."""
        return self.evaluate(rows, distribution.log_prob(actions)[: len(rows)])

    def evaluate(self, rows: Tensor, log_prob: Tensor) -> dict[str, Tensor]:
        """Return the same, given these steps' present log-likelihoods."""
        log_change = log_prob - self.steps.log_prob[rows]
        self._seen.append((rows, log_change.detach()))
        losses = self._weighted_losses(rows, log_change, self.steps.importance[rows]) if self._weights else {}
        return losses | {name: self._follow(vector, self.divergence()) for name, vector in self._vectors.items()}

    def divergence(self) -> Tensor:
        """Return how far the policy had moved at the last evaluation."""
        return self._divergence(*self._seen[-1])

    def figures(self) -> dict[str, Tensor]:
        """Return PPO's figures for the log, over all evaluations."""
        rows, log_change = map(th.cat, zip(*self._seen, strict=True))
        return {
            "train/approx_kl": self._divergence(rows, log_change),
            "train/clip_fraction": (log_change.expm1().abs() > self._clip_range).float().mean(),
            "train/entropy_loss": (self.steps.importance[rows] * (self.steps.log_prob[rows] + log_change)).mean(),
        }

    def _divergence(self, rows: Tensor, log_change: Tensor) -> Tensor:
        # An old action that had become very unlikely can gain so much that the exponential would overflow.
        return (self.steps.importance[rows] * (log_change.clamp(max=20).expm1() - log_change)).mean()

    @abstractmethod
    def _weighted_losses(self, rows: Tensor, log_change: Tensor, importance: Tensor) -> dict[str, Tensor]:
        """Return the losses of the terms that come as one weight a step."""

    def _follow(self, vector: Tensor, divergence: Tensor) -> Tensor:
        """Return a loss with a fixed gradient, until the policy has moved about as far as clipping would allow."""
        within_reach = divergence < self._clip_range**2 / 2
        position = th.cat([parameter.flatten() for parameter in self._parameters])
        return -(within_reach * vector) @ (position - position.detach())


class ClippedSurrogate(Surrogate):
    """PPO's (Schulman et al., 2017), with the head's weights in place of advantages."""

    reuses_batches = False

    def _weighted_losses(self, rows: Tensor, log_change: Tensor, importance: Tensor) -> dict[str, Tensor]:
        change = log_change.exp()
        changes = th.stack([change, change.clamp(1 - self._clip_range, 1 + self._clip_range)])
        return {name: -(weights[rows] * changes).min(0).values.mean() for name, weights in self._weights.items()}


class LeastSquaresSurrogate(Surrogate):
    """Fits each step's change in log-likelihood to a multiple of its weight.

    The best fit is a step along the natural gradient (Kakade, 2001). Unlike clipping, it pulls back a step that has
    moved too far, so a large network cannot wander on the weights' noise.
    """

    reuses_batches = True

    @cached_property
    def _stiffness(self) -> Tensor:
        size = th.stack(list(self._weights.values())).sum(0).square().mean().sqrt()
        return size / (CHANGE_PER_CLIP_RANGE * max(self._clip_range, MIN_CLIP_RANGE))

    def _weighted_losses(self, rows: Tensor, log_change: Tensor, importance: Tensor) -> dict[str, Tensor]:
        share = importance / len(rows) * log_change
        losses = {name: -weights[rows] @ share for name, weights in self._weights.items()}
        return losses | {"distance": self._stiffness / 2 * (share @ log_change)}


SURROGATES: dict[str, type[Surrogate]] = {"clipped": ClippedSurrogate, "least-squares": LeastSquaresSurrogate}
