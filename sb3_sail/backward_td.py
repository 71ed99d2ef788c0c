"""Backward temporal differences (Schroecker and Isbell, 2017), as pure functions on tensors.

The gradient of the log state distribution obeys ``g(s') = E[score(s, a) + gamma * g(s) | s']``.
A head represents it as ``g(s) = omega.T @ phi(s)``. Throughout, for ``n`` transitions ``(s, a, s')``,
``k`` features and ``p`` policy parameters:

- ``before`` (n, k) is ``phi(s)``, and zero where ``s`` starts an episode, since nothing led there;
- ``after`` (n, k) is ``phi(s')``;
- ``scores`` (n, p) is the gradient of ``log pi(a | s)``;
- ``traces`` (n, k) is the output of :func:`backward_traces`, flattened. With lambda = 0 it is ``after``.
"""

import math
from functools import reduce

import torch as th
from torch import Tensor

MAX_RIDGE = 1e-3
# At gamma = 1 the matrix is singular, and a smaller ridge would magnify single-precision rounding into the result.
MIN_RIDGE = 1e-5
# Features are single precision, so smaller singular values than this, relative to the largest, are rounding.
RANK_TOLERANCE = 1e-7
BLOCK_ROWS = 1024


def discounted_sums(values: Tensor, decay: Tensor) -> Tensor:
    """Return ``y`` with ``y[t] = values[t] + decay[t] * y[t + 1]``, and nothing after the last step.

    :param values: Shape (time, environments, k).
    :param decay: Shape (time, environments).
    """
    assert values.shape[:2] == decay.shape and values.ndim == 3
    n_steps = len(values)
    # Sum within blocks, then carry across them: two loops of sqrt(time) steps, however few the environments.
    length = math.isqrt(n_steps - 1) + 1
    padding = -n_steps % length
    sums, reach = (
        th.cat([x, x.new_zeros(padding, *x.shape[1:])]).unflatten(0, (-1, length)) for x in (values, decay[..., None])
    )
    for t in reversed(range(length - 1)):
        sums[:, t].addcmul_(reach[:, t], sums[:, t + 1])
        reach[:, t] *= reach[:, t + 1]
    for block in reversed(range(len(sums) - 1)):
        sums[block].addcmul_(reach[block], sums[block + 1, 0])
    return sums.flatten(0, 1)[:n_steps]


def absorbing_mass(terminal: Tensor, decay: float) -> Tensor:
    """Return how many steps each state stands for: one, or all later ones if it is terminal.

    :param terminal: Booleans, all false if ``decay`` is 1.
    :param decay: The weight of a step relative to the one before.
    """
    return th.where(terminal, 1 / (1 - decay) if decay < 1 else 1.0, 1.0)


def backward_traces(after: Tensor, terminal: Tensor, done: Tensor, decay: float) -> Tensor:
    """Return the eligibility traces of the time-reversed chain: the mean features of what follows a transition.

    Taking the mean, not the sum, makes up for traces that a time limit or the end of the data cut short.

    :param after: Shape (time, environments, k).
    :param terminal: Whether ``s'`` is absorbing, shape (time, environments).
    :param done: Whether the next row does not go on from ``s'``, shape (time, environments).
    :param decay: gamma times lambda.
    """
    mass = absorbing_mass(terminal, decay).to(after.dtype)[..., None]
    carry = decay * (~done).to(after.dtype)
    return discounted_sums(mass * after, carry).div_(discounted_sums(mass, carry))


def lambda_returns(gain: Tensor, value_after: Tensor, done: Tensor, gamma: float, trace_decay: float) -> Tensor:
    """Return forward TD(lambda) targets for the discounted sum of ``gain``.

    :param gain: What each transition earns, shape (time, environments, k).
    :param value_after: The current estimate at ``s'``, zero if that is terminal, in the same shape.
    :param done: As in :func:`backward_traces`.
    """
    carry = trace_decay * (~done).to(gain.dtype)
    carry[-1] = 0
    return discounted_sums(gain + gamma * (1 - carry[..., None]) * value_after, gamma * carry)


def td_matrix(traces: Tensor, before: Tensor, after: Tensor, gamma: float) -> Tensor:
    """Return the (k, k) matrix ``A`` of the projected fixed point ``A @ omega = traces.T @ scores / n``.

    It is in double precision, on the CPU.
    """
    assert traces.shape == before.shape == after.shape
    # One long product may add its terms in order, and the solve would magnify the rounding.
    blocks = zip(*(part.split(BLOCK_ROWS) for part in (traces, before, after)), strict=True)
    products = (z.T @ reached.sub(left, alpha=gamma) for z, left, reached in blocks)
    return reduce(th.add, (product.cpu().double() for product in products)) / len(traces)


def ridge_for(matrix: Tensor, n_transitions: int) -> float:
    """Return a ridge that steadies a solve from few data, and fades, with its bias, where they are plentiful."""
    rank = int(th.linalg.matrix_rank(matrix, rtol=10 * RANK_TOLERANCE))
    return min(MAX_RIDGE, max(MIN_RIDGE, 16 * (rank / n_transitions) ** 2))


def minimum_norm_inverse(matrix: Tensor, ridge: float = 0.0) -> Tensor:
    """Return the pseudo-inverse of ``matrix + ridge * I``.

    At gamma = 1 the system is singular wherever the features span a constant, so a plain solve will not do.
    """
    return th.linalg.pinv(matrix + ridge * th.eye(len(matrix), dtype=matrix.dtype, device="cpu"), rtol=RANK_TOLERANCE)


def fixed_point(inverse: Tensor, traces: Tensor, scores: Tensor) -> Tensor:
    """Return the least-squares head ``omega``, shape (k, p).

    :param inverse: The inverse of :func:`td_matrix`.
    """
    return (inverse @ (scores.T @ traces).T.to(inverse) / len(traces)).to(traces)


def score_weights(inverse: Tensor, traces: Tensor, queries: Tensor) -> Tensor:
    """Return ``w``, shape (n, m), such that ``w.T @ scores / n`` is ``queries @ omega``, without forming ``omega``.

    :param inverse: The inverse of :func:`td_matrix`.
    :param queries: Where to read the head, in feature space, shape (m, k).
    """
    return traces @ (queries.to(inverse) @ inverse).T.to(traces)


def td_errors(omega: Tensor, scores: Tensor, before: Tensor, after: Tensor, gamma: float) -> Tensor:
    """Return ``score + gamma * g(s) - g(s')`` for each transition, shape (n, p)."""
    return scores - after.sub(before, alpha=gamma) @ omega


def td_sweep(
    omega: Tensor, scores: Tensor, before: Tensor, after: Tensor, traces: Tensor, steps: Tensor, gamma: float
) -> Tensor:
    """Apply the appendix's update, ``omega += step * trace * td_error``, to each transition in turn, in place.

    Each error depends linearly on those before it, so one triangular solve gives what the loop would.

    :param steps: The step size of each transition, shape (n,).
    :return: The error that each update saw, shape (n, p).
    """
    moves = steps[:, None] * traces
    coupling = after.sub(before, alpha=gamma) @ moves.T
    stale_errors = td_errors(omega, scores, before, after, gamma)
    errors = th.linalg.solve_triangular(coupling, stale_errors, upper=False, unitriangular=True)
    omega.addmm_(moves.T, errors)
    return errors


def subtract_baseline(weights: Tensor, features: Tensor) -> Tensor:
    """Remove the part of ``weights`` (n,) that ``features`` (n, k) of ``s`` predict.

    A score has zero mean given its state, so this lowers the gradient's variance and leaves its mean.
    """
    n = len(weights)
    weights = weights - weights.mean()
    gram = (features.T @ features / n).cpu().double()
    gram.diagonal().add_(MAX_RIDGE)
    coefficients = th.linalg.solve(gram, (features.T @ weights / n).to(gram))
    return weights - features @ coefficients.to(features)
