"""What the ratio model sees of a state. It must not tell the two kinds apart by what does not matter."""

from collections.abc import Sequence

import torch as th
from torch import Tensor, nn

from sb3_sail.common.arguments import require_range
from sb3_sail.imitation.goals import goal_slopes

# More inputs than this share the weight of so many. Distances, and with them the ratio's sharpness, grow with it.
MAX_TOTAL_WEIGHT = 24.0
MIN_CORRELATION = 0.3
# The spread of demonstrated endings is taken to be at least this, in standard deviations of all demonstrated states.
MIN_ENDING_SPREAD = 0.2
# An ending is like them within this many times the distance of the oddest one from the others.
ENDING_REACH = 3.0
MIN_ENDINGS = 3


class StateView(nn.Module):
    """Maps encoded states to the ratio model's inputs. Until it is fitted, it only selects them.

    :param n_inputs: Given by the algorithm. The other arguments come from ``ratio_kwargs``.
    :param inputs: The only columns to show. The algorithm also takes the keys of a Dict observation.
    :param follow_goals: Whether to hide an episode's goal, and measure from it the inputs that follow it.
    :param steadiness: Each input is weighed by this power of its correlation from one step to the next.
    :param merge_endings: Whether all terminal states like the demonstrated ones look the same.
    """

    weights: Tensor
    has_goal: Tensor
    goal_slopes: Tensor
    ending: Tensor
    ending_axes: Tensor  # They map the endings that count as demonstrated into the unit ball.
    merges_endings: Tensor
    shown: Tensor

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
        self._follow_goals, self._steadiness, self._merge_endings = follow_goals, steadiness, merge_endings
        shown = th.ones(n_inputs) if inputs is None else th.zeros(n_inputs).index_fill(0, th.tensor(inputs), 1)
        self.register_buffer("shown", shown, persistent=False)
        self.register_buffer("weights", th.ones(n_inputs))
        self.register_buffer("goal_slopes", th.zeros(n_inputs, n_inputs))
        self.register_buffer("has_goal", th.tensor(False))
        self.register_buffer("ending", th.zeros(n_inputs))
        self.register_buffer("ending_axes", th.zeros(n_inputs, n_inputs))
        self.register_buffer("merges_endings", th.tensor(False))

    @property
    def size(self) -> float:
        """The length of a step of one standard deviation in every input."""
        return float((self.weights * self.shown).norm())

    def forward(self, encoded: Tensor, terminal: Tensor) -> Tensor:
        states = encoded[..., : len(self.weights)]
        states = (states - states @ self.goal_slopes if self.has_goal else states) * (self.weights * self.shown)
        if self.merges_endings:
            endings = states[terminal]
            is_alike = ((endings - self.ending) @ self.ending_axes).norm(dim=1, keepdim=True) < 1
            states[terminal] = self.ending.where(is_alike, endings)
        return states

    def fit(self, episodes: Sequence[Tensor], endings: Tensor) -> None:
        """Adapt to the encodings of demonstrated episodes, of which there may be none, and of terminal states."""
        episodes = [episode[:, : len(self.weights)] for episode in episodes]
        if self._follow_goals and episodes:
            self.goal_slopes.copy_(goal_slopes(episodes))
            self.has_goal.copy_(self.goal_slopes.any())
        if self._steadiness and episodes:
            self._fit_weights(episodes)
        if self._merge_endings and len(endings) >= MIN_ENDINGS:
            self._fit_endings(endings)

    def _fit_weights(self, episodes: list[Tensor]) -> None:
        """An input that jumps about, such as a contact force, echoes the exploration noise more than the behaviour."""
        states, jumps = th.cat(episodes), th.cat([episode.diff(dim=0) for episode in episodes])
        variance = states.var(0, correction=0)
        varies = (variance > 1e-6) & (self.shown > 0)
        weights = (1 - jumps.square().mean(0) / (2 * variance)).clamp(MIN_CORRELATION, 1).where(
            varies, 1.0
        ) ** self._steadiness
        if len(jumps) and varies.any():
            total = min(float(varies.sum()), MAX_TOTAL_WEIGHT)
            self.weights.copy_(weights * total**0.5 / weights[varies].norm())

    def _fit_endings(self, endings: Tensor) -> None:
        """Learn how far demonstrated endings vary, so that success at a new goal does not look like a new ending."""
        endings = self(endings, endings.new_zeros(len(endings), dtype=th.bool))
        rows = th.arange(len(endings), device=endings.device)
        left_out = ((endings[row], endings[rows != row]) for row in range(len(endings)))
        oddest = max(float(((one - rest.mean(0)) @ _axes(rest)).norm()) for one, rest in left_out)
        self.ending.copy_(endings.mean(0))
        self.ending_axes.copy_(_axes(endings) / (ENDING_REACH * max(oddest, 1.0)))
        self.merges_endings.fill_(True)


def _axes(points: Tensor) -> Tensor:
    """Return a matrix that turns offsets from the points' mean into ones whose length is the Mahalanobis distance."""
    centred = (points - points.mean(0)).cpu()
    covariance = centred.T @ centred / len(points) + MIN_ENDING_SPREAD**2 * th.eye(points.shape[1], device="cpu")
    return th.linalg.cholesky(covariance).inverse().T.to(points)
