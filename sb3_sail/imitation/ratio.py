"""The ratio of demonstrated to visited states, which moves the head's read-out to where the head has data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from stable_baselines3.common.utils import update_learning_rate
from torch import Tensor, nn
from torch.nn import functional as F

from sb3_sail.common.arguments import require_range
from sb3_sail.common.layers import descend, in_blocks, mlp, with_terminal_flag
from sb3_sail.imitation.input_map import InputMap
from sb3_sail.imitation.merged_endings import MergedEndings

BATCH_SIZE = 128
MAX_RATIO = 5.0
MOMENTS_RATE = 0.05
# A terminal state is absorbing and stands for many steps. Without this weight it would be too rare to learn.
TERMINAL_WEIGHT = 21.0
# Where there are states of random play, they make up this share of those that the demonstrated ones are told from.
RANDOM_SHARE = 0.8
MAX_COMPARED = 2048


class EncodedStates(NamedTuple):
    encoded: Tensor
    terminal: Tensor

    def take(self, rows: Tensor) -> "EncodedStates":
        return EncodedStates(self.encoded[rows], self.terminal[rows])

    def sample(self, n: int) -> "EncodedStates":
        return self.take(th.randint(len(self.encoded), (n,), device=self.encoded.device))


class RatioModel(nn.Module):
    """Logistic regression of demonstrated against visited states, whose logit is ``log(rho / d)``.

    :param input_map: Given by the algorithm. The other arguments come from ``ratio_kwargs``.
    :param gradient_penalty: The higher, the smoother the logit.
    :param effective_share: The ratio is flattened until its effective sample size is this share of the visited states.
    :param ceiling: If given, the ratio is cut off here, and does not level off at 5.
    :param merge_endings: Whether all terminal states like the demonstrated ones look the same.
    :param net_arch: The sizes of the hidden layers.
    :param learning_rate: Adam's step size.
    """

    temperature: Tensor
    log_mean: Tensor

    def __init__(
        self,
        input_map: InputMap,
        gradient_penalty: float,
        effective_share: float = 0.35,
        ceiling: float | None = None,
        merge_endings: bool = False,
        net_arch: Sequence[int] = (128, 128),
        learning_rate: float = 1e-3,
    ) -> None:
        super().__init__()
        require_range("ratio_kwargs['gradient_penalty']", gradient_penalty, 0)
        require_range("ratio_kwargs['effective_share']", effective_share, 0, 1)
        require_range("ratio_kwargs['learning_rate']", learning_rate, 0)
        if ceiling is not None:
            require_range("ratio_kwargs['ceiling']", ceiling, 0, exclusive=True)
        self._gradient_penalty = gradient_penalty
        self._n_inputs, self._effective_share, self._ceiling = len(input_map.weights), effective_share, ceiling
        self._merge_endings, self._learning_rate = merge_endings, learning_rate
        self._map = input_map.forward  # The encoder owns the map, and saves it.
        self.endings = MergedEndings(self._n_inputs)
        self.register_buffer("temperature", th.tensor(1.0))
        self.register_buffer("log_mean", th.tensor(0.0))
        self.network = mlp(self._n_inputs + 1, 1, net_arch)
        self.optimizer = th.optim.Adam(self.parameters(), learning_rate, fused=True)

    def forward(self, states: EncodedStates) -> Tensor:
        """Return the log ratio."""
        return self.network(self._inputs(states))[..., 0]

    def view(self, encoded: Tensor, terminal: Tensor) -> Tensor:
        """Return what it sees of these states."""
        return self.endings(self._map(encoded), terminal)

    def fit_endings(self, encoded: Tensor) -> None:
        if self._merge_endings:
            self.endings.fit(self._map(encoded))

    def _inputs(self, states: EncodedStates) -> Tensor:
        return with_terminal_flag(self.view(*states), states.terminal)

    @th.no_grad()
    def ratio(self, states: EncodedStates) -> Tensor:
        """Return the ratio, levelling off at ``MAX_RATIO`` so that a few states cannot make up the whole gradient."""
        logits = in_blocks(self.network, self._inputs(states))[..., 0] / self.temperature - self.log_mean
        if self._ceiling is None:
            return MAX_RATIO * th.sigmoid(logits - math.log(MAX_RATIO))
        return logits.exp().clamp(max=self._ceiling)

    def update(self, visited: EncodedStates, demonstrated: EncodedStates, random: EncodedStates | None = None) -> None:
        """Take one step on a sample of each kind of state.

        :param random: States of random play. With them, ``d`` is a mixture of their density and the visited one.
        """
        visited, demonstrated = visited.sample(BATCH_SIZE), demonstrated.sample(BATCH_SIZE)
        visited_or_random = visited if random is None else self._mixed(visited, random)
        inputs = th.stack([self._inputs(visited_or_random), self._inputs(demonstrated)])
        logits = self.network(inputs)[..., 0]
        weights = th.where(th.stack([visited_or_random.terminal, demonstrated.terminal]), TERMINAL_WEIGHT, 1.0)
        cross_entropy = (weights * F.softplus(th.stack([logits[0], -logits[1]]))).sum() / BATCH_SIZE
        update_learning_rate(self.optimizer, self._learning_rate)  # `load` may have brought another.
        descend(self.optimizer, cross_entropy + self._gradient_penalty * self._squared_slope(*inputs))
        with th.no_grad():
            self._track_moments(logits[0] if random is None else self(visited))

    def _squared_slope(self, visited_or_random: Tensor, demonstrated: Tensor) -> Tensor:
        """Limiting the slope between the two kinds keeps the ratio informative far from the demonstrations."""
        between = th.lerp(visited_or_random, demonstrated, th.rand_like(demonstrated[:, :1])).requires_grad_()
        (slope,) = th.autograd.grad(self.network(between).sum(), between, create_graph=True)
        return slope[:, :-1].square().sum() / len(between)  # The terminal flag is free.

    def _mixed(self, visited: EncodedStates, random: EncodedStates) -> EncodedStates:
        random = random.sample(len(visited.terminal))
        is_random = th.rand_like(random.encoded[:, 0]) < RANDOM_SHARE
        encoded = random.encoded[:, : self._n_inputs].where(is_random[:, None], visited.encoded[:, : self._n_inputs])
        return EncodedStates(encoded, random.terminal.where(is_random, visited.terminal))

    def _track_moments(self, visited_logits: Tensor) -> None:
        effective_share = 1 / (visited_logits / self.temperature).softmax(0).square().sum() / BATCH_SIZE
        self.temperature.mul_((MOMENTS_RATE * (self._effective_share - effective_share)).exp()).clamp_(min=1)
        self.log_mean.lerp_((visited_logits / self.temperature).logsumexp(0) - math.log(BATCH_SIZE), MOMENTS_RATE)

    @th.no_grad()
    def accuracy(self, visited: EncodedStates, demonstrated: EncodedStates) -> float:
        """Return the balanced accuracy: 0.5 where the two kinds of state look alike, 1 where they never do."""
        return float((self(visited) < 0).float().mean() + (self(demonstrated) > 0).float().mean()) / 2


def demonstration_distance(visited: Tensor, demonstrated: Tensor) -> float:
    """Return the mean distance from a state to the nearest one of the other kind, per square root of a dimension.

    It runs both ways, so straying from the demonstrations counts, and so does missing a part of them.
    """
    distances = th.cdist(visited[:: math.ceil(len(visited) / MAX_COMPARED)], demonstrated)
    return float(distances.amin(0).mean() + distances.amin(1).mean()) / 2 / visited.shape[1] ** 0.5
