"""Two ways to the fixed point of backward TD on given features."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_sail import backward_td
from sb3_sail.heads.scores import MAX_PARALLEL_GRADIENTS, Scores

FIRST_TD_STEP = 0.25
# The step halves after this many transitions per feature, and goes on falling as 1 / t.
TD_STEP_HALF_LIFE = 10


class Problem(NamedTuple):
    """A window's transitions in feature space, as ``backward_td`` takes them. The newest batch comes last."""

    before: Tensor
    after: Tensor
    traces: Tensor
    projected_scores: Tensor
    gamma: float


class Gradient(NamedTuple):
    """A gradient in one of two forms. The other is ``None``."""

    weights: Tensor | None = None  # One per transition: the gradient is the mean of weight times score.
    vector: Tensor | None = None  # One entry per policy parameter.

    @property
    def size(self) -> float:
        """The root mean square of the weights, or the vector's norm."""
        return float(self.vector.norm() if self.weights is None else self.weights.square().mean().sqrt())  # type: ignore[union-attr]

    def times(self, factor: float) -> "Gradient":
        return Gradient(*(None if values is None else factor * values for values in self))


class Solver(nn.Module, ABC):
    @abstractmethod
    def update(self, problem: Problem, scores: Scores) -> float:
        """Learn from the window, and return the size of the TD error relative to that of the scores."""

    @abstractmethod
    def values(self, queries: Tensor, scores: Scores) -> Tensor:
        """Return ``queries @ omega``, shape (m, parameters)."""

    @abstractmethod
    def gradient(self, query: Tensor, direct: Tensor, scores: Scores) -> Gradient:
        """Return ``query @ omega``, plus the mean of the scores times ``direct``, which has one entry a transition."""


class LeastSquaresSolver(Solver):
    """Solves for the fixed point, and reads it out as weights on the scores, so that ``omega`` is never stored."""

    def update(self, problem: Problem, scores: Scores) -> float:
        before, after, self._traces, projected, gamma = problem
        matrix = backward_td.td_matrix(self._traces, before, after, gamma)
        if not matrix.isfinite().all():
            raise FloatingPointError("The head's features hold NaN or infinity. The policy was not updated.")
        self._inverse = backward_td.minimum_norm_inverse(matrix, backward_td.ridge_for(matrix, len(after)))
        omega = backward_td.fixed_point(self._inverse, self._traces, projected)
        newest = slice(-len(scores), None)
        errors = backward_td.td_errors(omega, projected[newest], before[newest], after[newest], gamma)
        return float(errors.square().mean().sqrt())

    def values(self, queries: Tensor, scores: Scores) -> Tensor:
        # Older batches shaped the solve, but their scores belong to older policies.
        weights = backward_td.score_weights(self._inverse, self._traces[-len(scores) :], queries)
        return scores.weighted_sums(weights) / len(scores)

    def gradient(self, query: Tensor, direct: Tensor, scores: Scores) -> Gradient:
        return Gradient(weights=direct + backward_td.score_weights(self._inverse, self._traces, query[None])[:, 0])


class TemporalDifferenceSolver(Solver):
    """The appendix's own update, on a stored ``omega`` that carries over from batch to batch.

    The step starts again with each batch, since the fixed point moves with the policy.
    """

    omega: Tensor

    def __init__(self, n_features: int, n_parameters: int) -> None:
        super().__init__()
        self.register_buffer("omega", th.zeros(n_features, n_parameters))

    def update(self, problem: Problem, scores: Scores) -> float:
        n = len(scores)
        before, after, traces = problem.before[-n:], problem.after[-n:], problem.traces[-n:]
        half_life = TD_STEP_HALF_LIFE * len(self.omega)
        steps = FIRST_TD_STEP * half_life / (half_life + th.arange(n, device=after.device))
        steps = steps / after.square().sum(1).max().clamp_min(1e-8)
        error_size = score_size = 0.0
        for start in range(0, n, MAX_PARALLEL_GRADIENTS):
            rows = slice(start, start + MAX_PARALLEL_GRADIENTS)
            each = scores.weighted_sums(th.eye(len(after[rows]), device=after.device), start)
            errors = backward_td.td_sweep(
                self.omega, each, before[rows], after[rows], traces[rows], steps[rows], problem.gamma
            )
            error_size += float(errors.square().sum())
            score_size += float(each.square().sum())
        return (error_size / max(score_size, 1e-16)) ** 0.5

    def values(self, queries: Tensor, scores: Scores) -> Tensor:
        return queries @ self.omega

    def gradient(self, query: Tensor, direct: Tensor, scores: Scores) -> Gradient:
        vector = query @ self.omega
        if direct.any():
            vector += scores.weighted_sums(direct[-len(scores) :, None])[0] / len(scores)
        return Gradient(vector=vector)
