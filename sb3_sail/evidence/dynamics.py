"""Two quick models of how a simulator's inputs change in one step, fitted to a few thousand of its steps."""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor

N_FOURIER_FEATURES = 256
RIDGES = (1e-4, 1e-2, 1.0, 1e2)
TERMS_PER_LAW, MAX_SYMBOLS = 3, 30
# A model speaks only of inputs whose change it gets right to within this share, on steps that it was not fitted to.
MAX_FORECAST_ERROR, MAX_LAW_ERROR = 0.7, 0.25
MAX_ACTION_WEIGHT = 0.02  # Of a law that has nothing to do with actions, in standard deviations.


class Moves(NamedTuple):
    """Flat steps, one a row."""

    before: Tensor
    actions: Tensor  # It has no columns where they are unknown.
    change: Tensor


class Dynamics:
    """Predicts each input's change in two ways.

    The *forecast* is a regression on the state and the action, and so depends on the body. A *law* is a short linear
    formula that may use other inputs' changes, such as "position changes by the time step times the mean velocity".
    Laws hold far from the steps that they were fitted to, and for other bodies too.
    """

    def __init__(self, moves: Moves) -> None:
        self._means = [part.mean(0) for part in moves]
        spreads = ((part - part.mean(0)).square().mean(0).sqrt() for part in moves)
        self._spreads = [spread.where(spread > 0, math.inf) for spread in spreads]
        scaled, generator = self._scaled(moves), th.Generator().manual_seed(0)
        n_causes, n_inputs = scaled.before.shape[1] + scaled.actions.shape[1], scaled.change.shape[1]
        sharpness = th.logspace(-2, 1, N_FOURIER_FEATURES, base=2) / math.sqrt(n_causes)
        self._frequencies = (sharpness * th.randn(n_causes, len(sharpness), generator=generator)).double()
        self._phases = math.tau * th.rand(len(sharpness), generator=generator).double()
        self._visited = scaled.before
        # Symbols have no rate and no units, and among many of them some would follow a law by chance.
        self._is_continuous = moves.change.sort(0).values.diff(dim=0).count_nonzero(0) > MAX_SYMBOLS

        features, terms, change = self._features(scaled), th.cat(scaled[::-1], 1), scaled.change
        fitted, held_out = slice(3 * len(change) // 4), slice(3 * len(change) // 4, None)
        candidates = th.stack(_ridge_fits(features[fitted], change[fitted]))
        errors, best = (features[held_out] @ candidates - change[held_out]).abs().mean(1).min(0)
        self._forecast, self._forecast_errors = candidates[best, :, th.arange(n_inputs)].T, errors
        self._laws = _sparse_fits(terms[fitted], n_inputs)
        self._law_errors = (terms[held_out] @ self._laws - change[held_out]).abs().mean(0)
        self._sizes = change[held_out].abs().mean(0)
        self._is_forecast = errors < MAX_FORECAST_ERROR * self._sizes

    def unexplained(self, moves: Moves) -> tuple[Tensor, Tensor]:
        """Return the share of each input's change that the forecast misses, and that the laws do.

        It is measured on the quarter of these steps that lies nearest to the simulator's.
        """
        scaled = self._scaled(moves)
        distances = th.cdist(scaled.before.float(), self._visited.float()).amin(1)
        scaled = Moves(*(part[distances.argsort()[: max(64, len(distances) // 4)]] for part in scaled))

        def shares(predicted: Tensor, usual: Tensor, known: Tensor) -> Tensor:
            # At rest, a model's usual error would be all of the change.
            sizes = [predicted.abs().mean(0), scaled.change.abs().mean(0), (5 * usual).clamp(max=self._sizes / 2)]
            errors = (predicted - scaled.change).abs().mean(0) / th.stack(sizes).amax(0).clamp_min(self._sizes / 20)
            return errors[known & self._is_continuous]

        is_law = self._law_errors < MAX_LAW_ERROR * self._sizes
        if not moves.actions.shape[1]:  # The states may be another body's, on which forces act differently.
            is_law &= self._laws[len(is_law) :][: scaled.actions.shape[1]].abs().sum(0) < MAX_ACTION_WEIGHT
        return (
            shares(self._features(scaled) @ self._forecast, self._forecast_errors, self._is_forecast),
            shares(th.cat(scaled[::-1], 1) @ self._laws, self._law_errors, is_law),
        )

    def preference(self, moves: Moves, other_actions: Tensor) -> float:
        """Return by how many standard errors other actions explain these consecutive steps better than their own."""
        known = self._is_forecast
        readings = self._scaled(moves), self._scaled(moves._replace(actions=other_actions))
        # The forecast's bias changes slowly along an episode, so differences in time are free of it.
        own, other = ((self._features(x) @ self._forecast - x.change)[:, known].diff(dim=0) for x in readings)
        # Each step counts for little where both miss by much, so that a few collisions cannot decide.
        misses = ((own + other) / 2).square()
        variance = misses + misses.mean(0) + (self._sizes[known] / 1000).square()
        gains = ((own.square() - other.square()) / variance).sum(1)
        evidence = ((own - other).square() / variance).sum(1)
        # This is 1 if the other actions were taken. Far more is the work of a state that the forecast cannot see.
        slope = gains.sum() / evidence.sum()
        return float(gains.sum() / (gains - slope * evidence).norm()) if slope < 2 else 0.0

    def _scaled(self, moves: Moves) -> Moves:
        if not moves.actions.shape[1]:
            moves = moves._replace(actions=self._means[1].expand(len(moves.before), -1))
        return Moves(*((x - mean) / spread for x, mean, spread in zip(moves, self._means, self._spreads, strict=True)))

    def _features(self, scaled: Moves) -> Tensor:
        causes = th.cat([scaled.before, scaled.actions], 1)
        return th.cat([(causes @ self._frequencies + self._phases).cos(), causes, causes.new_ones(len(causes), 1)], 1)


def _ridge_fits(features: Tensor, targets: Tensor) -> list[Tensor]:
    """Return the weights under each of several penalties on the Fourier features. The last fit is nearly linear."""
    gram, moments, penalties = features.T @ features, features.T @ targets, th.full_like(features[0], 1e-3)
    fits = []
    for ridge in RIDGES:
        penalties[:N_FOURIER_FEATURES] = ridge
        fits.append(th.linalg.solve(gram + penalties.diag(), moments))
    return fits


def _sparse_fits(terms: Tensor, n_targets: int) -> Tensor:
    """Explain each of the first columns by a few of the others, chosen greedily (orthogonal matching pursuit)."""
    covariance = terms.T @ terms / len(terms)
    weights, chosen = th.zeros_like(covariance[:n_targets]), terms.new_zeros(n_targets, 0, dtype=th.long)
    for n_terms in range(1, 1 + TERMS_PER_LAW):
        relevance = (covariance[:n_targets] - weights @ covariance).abs()
        relevance.diagonal().fill_(-1)
        chosen = th.cat([chosen, relevance.argmax(1, keepdim=True)], 1)
        gram = covariance[chosen[:, :, None], chosen[:, None]] + 1e-4 * terms.new_ones(n_terms).diag()
        solved = th.linalg.solve(gram, covariance[:n_targets].gather(1, chosen)[..., None])[..., 0]
        weights = th.zeros_like(weights).scatter_add(1, chosen, solved)
    return weights.T
