"""Small network parts that the policy, the ratio model and the heads share."""

from collections.abc import Callable, Iterable

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

# A column whose spread is less than this share of its size differs only by rounding.
ROUNDING = 1e-6
MAX_DEVIATIONS = 5.0
NARROW_SHARE = 0.2
# Bounds farther apart than this stand in for infinity, which SB3 refuses. Scaled by them, float32 cannot tell 0 from 1.
UNBOUNDED_WIDTH = 1e7
# A terminal flag enters a network as this many standard deviations, so that it stands out among the inputs.
TERMINAL_INPUT = 3.0
# A small network's activations on this many rows stay in the processor's cache.
BLOCK_ROWS = 1024


class Standardizer(nn.Module):
    """Shifts and scales inputs to zero mean and unit spread on the data it was fitted to, and holds outliers in.

    :param rescale: If false, it only shifts them.
    :param tail: Beyond the limit, outputs grow by this times a logarithm. At 0 they are clipped.
    """

    mean: Tensor
    spread: Tensor
    limit: Tensor
    tail: Tensor

    def __init__(
        self, shape: tuple[int, ...], rescale: bool = True, min_spread: float = 0.0, tail: float = 0.0
    ) -> None:
        super().__init__()
        self.rescale, self._min_spread = rescale, min_spread
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("spread", th.ones(shape))
        self.register_buffer("limit", th.tensor(th.inf))
        self.register_buffer("tail", th.tensor(tail))

    def identity(self) -> dict[str, Tensor]:
        """Return the state in which it changes nothing."""
        return Standardizer(self.mean.shape).state_dict()

    def fit(self, inputs: Tensor) -> None:
        self.mean.copy_(inputs.mean(0))
        if not self.rescale:
            return
        spread, size = inputs.std(0, correction=0), self.mean.abs()
        varies = spread > ROUNDING * size
        # The data say nothing of the scale of a constant column, such as a goal. Its size or the others' stands in.
        usual = spread[varies].median() if varies.any() else 1.0
        self.spread.copy_(spread.clamp_min(self._min_spread).where(varies, size.where(size > 0, usual)))
        self.limit.fill_(MAX_DEVIATIONS)

    def forward(self, inputs: Tensor) -> Tensor:
        centred = inputs - self.mean
        if not self.rescale:
            return centred
        scaled = centred / self.spread
        within = scaled.clamp(-self.limit, self.limit)
        return within.addcmul(self.tail * within.sign(), (scaled - within).abs().log1p())


def is_unbounded(low: Tensor, high: Tensor) -> Tensor:
    return high - low > UNBOUNDED_WIDTH


def nominal_range(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre and half the width of these bounds. Unbounded actions get a unit range, as near 0 as fits."""
    unbounded, near_zero = is_unbounded(low, high), th.zeros_like(low).clamp(low + 1, high - 1)
    return th.where(unbounded, near_zero, (high + low) / 2), th.where(unbounded, 1.0, (high - low) / 2)


class Rescaler(nn.Module):
    """Maps [-1, 1] to the range that actions are measured in: their bounds, unless those are far too wide.

    ``bounded`` says whether deterministic actions allow for clipping to the bounds. It is false for the weights of
    SB3's policies, which go on acting as they did.
    """

    center: Tensor
    half_range: Tensor
    bounded: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.is_fitted = False
        center, half_range = nominal_range(low, high)
        self.register_buffer("center", center)
        self.register_buffer("half_range", half_range)
        self.register_buffer("bounded", th.tensor(True))
        self.register_buffer("low", low, persistent=False)
        self.register_buffer("high", high, persistent=False)

    def identity(self) -> dict[str, Tensor]:
        """Return the state in which it changes nothing."""
        return {"center": th.zeros_like(self.low), "half_range": th.ones_like(self.low), "bounded": th.tensor(False)}

    def fit(self, actions: Tensor) -> None:
        """Take these actions' range wherever they use only a small share of the present one, or have no bounds."""
        low, high = actions.aminmax(dim=0)
        share = ((high - low) / 2 / self.half_range).nan_to_num()
        share = share.where(share > 0, share.max())  # A constant action says nothing of its scale.
        is_narrow, unbounded = (share > 0) & (share < NARROW_SHARE), is_unbounded(self.low, self.high)
        self.center.copy_(th.where(is_narrow | unbounded, (high + low) / 2, self.center))
        self.half_range.mul_(th.where(is_narrow | unbounded & (share > 0), share, 1.0))
        self.is_fitted = True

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
