"""What the ratio model sees of a state. It must not tell the two kinds apart by what does not matter."""

from collections.abc import Sequence

import torch as th
from torch import Tensor, nn

from sb3_sail.common.arguments import require_range
from sb3_sail.imitation.goals import find_goals, goal_slopes, wandering_origins

# More inputs than this share the weight of so many. Distances, and with them the ratio's sharpness, grow with it.
MAX_TOTAL_WEIGHT = 24.0
MIN_CORRELATION, MAX_LAG = 0.3, 10
# The spread of demonstrated endings is taken to be at least this, in standard deviations of all demonstrated states.
MIN_ENDING_SPREAD = 0.2
# An ending is like them within this many times the distance of the oddest one from the others.
ENDING_REACH = 3.0
MIN_ENDINGS = 3
# It has room for so many coordinates of a goal, and so many endings.
MAX_RANK = 32


class StateView(nn.Module):
    """Maps encoded states to the ratio model's inputs. Until it is fitted, it only selects them.

    :param n_inputs: Given by the algorithm. The other arguments come from ``ratio_kwargs``.
    :param inputs: The only columns to show. The algorithm also takes the keys of a Dict observation.
    :param follow_goals: Whether to hide an episode's goal, and measure from it the inputs that follow it.
    :param steadiness: Each input is weighed by this power of its correlation with itself a step, or a few, later.
    :param merge_endings: Whether all terminal states like the demonstrated ones look the same.
    """

    weights: Tensor
    goals: Tensor
    goal_slopes: Tensor
    ending: Tensor
    ending_axes: Tensor
    ending_reach: Tensor  # At 0, no endings are merged.
    mask: Tensor  # 1 for each input that the user chose.

    def __init__(
        self,
        n_inputs: int,
        inputs: Sequence[int] | None = None,
        follow_goals: bool = False,
        steadiness: float = 0.0,
        merge_endings: bool = False,
    ) -> None:
        super().__init__()
        require_range("ratio_kwargs['steadiness']", steadiness, 0)
        self.follow_goals, self._steadiness, self._merge_endings = follow_goals, steadiness, merge_endings
        mask = th.ones(n_inputs) if inputs is None else th.zeros(n_inputs).index_fill(0, th.tensor(inputs), 1)
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("weights", th.ones(n_inputs))
        self.register_buffer("goals", th.zeros(MAX_RANK, dtype=th.long))
        self.register_buffer("goal_slopes", th.zeros(MAX_RANK, n_inputs))
        self.register_buffer("ending", th.zeros(n_inputs))
        self.register_buffer("ending_axes", th.zeros(MAX_RANK, n_inputs))
        self.register_buffer("ending_reach", th.tensor(0.0))

    @property
    def size(self) -> float:
        """The length of a step of one standard deviation in every input."""
        return float((self.weights * self.mask).norm())

    def forward(self, encoded: Tensor, terminal: Tensor) -> Tensor:
        states = encoded[..., : len(self.weights)]
        if self.follow_goals:
            states = states - states[..., self.goals] @ self.goal_slopes
        states = states * (self.weights * self.mask)
        if self.ending_reach > 0:
            endings = states[terminal]
            is_alike = _oddness(endings - self.ending, self.ending_axes)[:, None] < self.ending_reach
            states[terminal] = self.ending.where(is_alike, endings)
        return states

    def fit(self, episodes: Sequence[Tensor], endings: Tensor, partners: Tensor | None = None) -> None:
        """Adapt to the encodings of demonstrated episodes, of which there may be none, and of terminal states.

        :param partners: The encoder's.
        """
        episodes = [episode[:, : len(self.weights)] * self.mask for episode in episodes]
        if self.follow_goals and episodes and (goals := find_goals(episodes)[:MAX_RANK]):
            self.goals[: len(goals)] = self.goals.new_tensor(goals)
            self.goal_slopes[: len(goals)] = goal_slopes(th.stack([episode[-1] for episode in episodes]), goals)
        if self._steadiness and episodes:
            self._fit_weights(episodes)
        if partners is not None and episodes:
            self.weights[wandering_origins(episodes, partners)] = 0
        if self._merge_endings and len(endings) >= MIN_ENDINGS:
            self._fit_endings(endings[:MAX_RANK])

    def _fit_weights(self, episodes: list[Tensor]) -> None:
        """An input that jumps about, such as a contact force, echoes the exploration noise more than the behaviour."""
        variance = th.cat(episodes).var(0, correction=0)
        varies = variance > 1e-6
        # At a coarse time step, a regular gait jumps too, but comes back.
        jumps = [th.cat([episode[lag:] - episode[:-lag] for episode in episodes]) for lag in range(1, MAX_LAG + 1)]
        least = th.stack([each.square().mean(0).nan_to_num(th.inf) for each in jumps]).amin(0)
        weights = (1 - least / (2 * variance)).clamp(MIN_CORRELATION, 1).where(varies, 1.0) ** self._steadiness
        if varies.any():
            total = min(float(varies.sum()), MAX_TOTAL_WEIGHT)
            self.weights.copy_(weights * total**0.5 / weights[varies].norm())

    def _fit_endings(self, endings: Tensor) -> None:
        """Learn how far demonstrated endings vary, so that success at a new goal does not look like a new ending."""
        endings = self(endings, endings.new_zeros(len(endings), dtype=th.bool))
        rows = th.arange(len(endings), device=endings.device)
        left_out = ((endings[row], endings[rows != row]) for row in range(len(endings)))
        oddest = max(float(_oddness(one - rest.mean(0), _axes(rest))) for one, rest in left_out)
        axes = _axes(endings)
        self.ending_axes[: len(axes)] = axes
        self.ending.copy_(endings.mean(0))
        self.ending_reach.fill_(ENDING_REACH * max(oddest, 1.0))


def _axes(points: Tensor) -> Tensor:
    """Return the points' principal axes, each shortened by the share of its variance that is not theirs."""
    _, sizes, axes = th.linalg.svd((points - points.mean(0)).cpu() / len(points) ** 0.5, full_matrices=False)
    return (axes * (sizes / (sizes.square() + MIN_ENDING_SPREAD**2).sqrt())[:, None]).to(points)


def _oddness(offsets: Tensor, axes: Tensor) -> Tensor:
    """Return the Mahalanobis length of offsets, under the covariance of ``_axes``' points plus the least spread."""
    return (offsets.square().sum(-1) - (offsets @ axes.T).square().sum(-1)).relu().sqrt() / MIN_ENDING_SPREAD
