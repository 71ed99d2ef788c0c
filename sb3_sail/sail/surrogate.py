"""Losses whose gradient is the head's read-out, and which let one read-out serve several epochs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import torch as th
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

    def evaluate(self, rows: Tensor, log_prob: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the terms of the loss, and figures for the log, given these steps' present log-likelihoods."""
        importance = self.steps.importance[rows]
        log_change = log_prob - self.steps.log_prob[rows]
        with th.no_grad():
            # An old action that had become very unlikely can gain so much that the exponential would overflow.
            change = log_change.clamp(max=20).expm1()
            figures = {
                "train/approx_kl": (importance * (change - log_change)).mean(),
                "train/clip_fraction": (change.abs() > self._clip_range).float().mean(),
                "train/entropy_loss": (importance * log_prob).mean(),
            }
        losses = self._weighted_losses(rows, log_change, importance) if self._weights else {}
        losses |= {name: self._follow(vector, figures["train/approx_kl"]) for name, vector in self._vectors.items()}
        return losses, figures | {f"sail/{name}_loss": losses[name] for name in self._weights | self._vectors}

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

    @property
    def has_only_weights(self) -> bool:
        return bool(self._weights) and not self._vectors

    @cached_property
    def _total_weights(self) -> Tensor:
        return th.stack(list(self._weights.values())).sum(0)

    @cached_property
    def _stiffness(self) -> Tensor:
        size = self._total_weights.square().mean().sqrt()
        return size / (CHANGE_PER_CLIP_RANGE * max(self._clip_range, MIN_CLIP_RANGE))

    def slope(self, rows: Tensor, log_prob: Tensor) -> Tensor:
        """Return the derivative of the weighted terms' sum in each of these steps' log-likelihoods."""
        columns = (self.steps.log_prob, self._total_weights, self.steps.importance)
        old_log_prob, weights, importance = (column.index_select(0, rows) for column in columns)
        return (log_prob - old_log_prob).mul_(self._stiffness).sub_(weights).mul_(importance).div_(len(rows))

    def _weighted_losses(self, rows: Tensor, log_change: Tensor, importance: Tensor) -> dict[str, Tensor]:
        share = importance / len(rows) * log_change
        losses = {name: -weights[rows] @ share for name, weights in self._weights.items()}
        return losses | {"distance": self._stiffness / 2 * (share @ log_change)}


SURROGATES: dict[str, type[Surrogate]] = {"clipped": ClippedSurrogate, "least-squares": LeastSquaresSurrogate}
