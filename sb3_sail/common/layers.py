"""Small network parts that the policy, the ratio model and the heads share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

MIN_SPREAD = 1e-2
MAX_DEVIATIONS = 5.0
# A terminal flag enters a network as this many standard deviations, so that it stands out among the inputs.
TERMINAL_INPUT = 3.0
# A small network's activations on this many rows stay in the processor's cache.
BLOCK_ROWS = 1024


class _IdentityByDefault(nn.Module):
    """A module that starts as the identity, and returns to it on loading weights that were trained without it."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        self._identity = buffers
        for name, value in buffers.items():
            self.register_buffer(name, value.clone())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, value in self._identity.items():
            state_dict.setdefault(prefix + name, value)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Standardizer(_IdentityByDefault):
    """Shifts and scales inputs to zero mean and unit spread on the data it was fitted to, and clips outliers.

    :param rescale: If false, it only shifts them.
    """

    mean: Tensor
    spread: Tensor
    limit: Tensor

    def __init__(self, shape: tuple[int, ...], rescale: bool = True) -> None:
        super().__init__(mean=th.zeros(shape), spread=th.ones(shape), limit=th.tensor(th.inf))
        self.rescale = rescale

    def fit(self, inputs: Tensor) -> None:
        self.mean.copy_(inputs.mean(0))
        if not self.rescale:
            return
        spread = inputs.std(0, correction=0)
        # The data say nothing about the scale of a constant column, such as a goal, so it keeps its own.
        constant = (inputs == inputs[0]).all(0)
        self.spread.copy_(th.where(constant, 1.0, spread.clamp_min(MIN_SPREAD)))
        self.limit.fill_(MAX_DEVIATIONS)

    def forward(self, inputs: Tensor) -> Tensor:
        centred = inputs - self.mean
        return (centred / self.spread).clamp(-self.limit, self.limit) if self.rescale else centred


class Rescaler(_IdentityByDefault):
    """Maps [-1, 1] to the interval from ``low`` to ``high``.

    ``bounded`` says whether deterministic actions allow for clipping to that interval. It is false for the weights of
    SB3's policies, which go on acting as they did.
    """

    center: Tensor
    half_range: Tensor
    bounded: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__(center=th.zeros_like(low), half_range=th.ones_like(low), bounded=th.tensor(False))
        self.bounded.fill_(True)
        self.center.copy_((high + low) / 2)
        self.half_range.copy_((high - low) / 2)

    def forward(self, inputs: Tensor) -> Tensor:
        return th.addcmul(self.center, inputs, self.half_range)


def mlp(n_inputs: int, n_outputs: int, net_arch: Iterable[int]) -> nn.Sequential:
    return nn.Sequential(*create_mlp(n_inputs, n_outputs, list(net_arch)))


def in_blocks(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """Apply a function that treats each row alone to a long table, a block of rows at a time."""
    return th.cat([function(*block) for block in zip(*(column.split(BLOCK_ROWS) for column in columns), strict=True)])


def with_terminal_flag(states: Tensor, terminal: Tensor) -> Tensor:
    return th.cat([states, TERMINAL_INPUT * terminal[..., None]], -1)


def descend(optimizer: th.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
