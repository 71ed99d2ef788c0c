"""Making all terminal states that are like the demonstrated ones look the same, so that any goal is a good one."""

import torch as th
from torch import Tensor, nn

# The spread of demonstrated endings is taken to be at least this, in standard deviations of all demonstrated states.
MIN_SPREAD = 0.2
# An ending is like them within this many times the distance of the oddest one from the others.
REACH = 3.0
MIN_ENDINGS, MAX_ENDINGS = 3, 32


class MergedEndings(nn.Module):
    center: Tensor
    axes: Tensor
    reach: Tensor  # At 0, no endings are merged.

    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.register_buffer("center", th.zeros(n_inputs))
        self.register_buffer("axes", th.zeros(MAX_ENDINGS, n_inputs))
        self.register_buffer("reach", th.tensor(0.0))

    def forward(self, states: Tensor, terminal: Tensor) -> Tensor:
        """Change the states in place."""
        if self.reach > 0:
            endings = states[terminal]
            is_alike = _oddness(endings - self.center, self.axes)[:, None] < self.reach
            states[terminal] = self.center.where(is_alike, endings)
        return states

    def fit(self, endings: Tensor) -> None:
        """Learn how far the demonstrated endings vary."""
        for buffer in self.buffers():
            buffer.zero_()
        if len(endings := endings[:MAX_ENDINGS]) < MIN_ENDINGS:
            return
        rows = th.arange(len(endings), device=endings.device)
        left_out = ((endings[row], endings[rows != row]) for row in range(len(endings)))
        oddest = max(float(_oddness(one - rest.mean(0), _axes(rest))) for one, rest in left_out)
        axes = _axes(endings)
        self.axes[: len(axes)] = axes
        self.center.copy_(endings.mean(0))
        self.reach.fill_(REACH * max(oddest, 1.0))


def _axes(points: Tensor) -> Tensor:
    """Return the points' principal axes, each shortened by the share of its variance that is not theirs."""
    _, sizes, axes = th.linalg.svd((points - points.mean(0)).cpu() / len(points) ** 0.5, full_matrices=False)
    return (axes * (sizes / (sizes.square() + MIN_SPREAD**2).sqrt())[:, None]).to(points)


def _oddness(offsets: Tensor, axes: Tensor) -> Tensor:
    """Return the Mahalanobis length of offsets, under the covariance of ``_axes``' points plus the least spread."""
    return (offsets.square().sum(-1) - (offsets @ axes.T).square().sum(-1)).relu().sqrt() / MIN_SPREAD
