"""What the demonstrations say of the inputs: which meet, which hold a goal, and which only tell episodes apart."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_sail.common.arguments import require_range
from sb3_sail.imitation.goals import find_goals, find_labels, goal_slopes
from sb3_sail.imitation.landmarks import find_partners

MIN_EPISODES = 4
MAX_GOALS = 32
# More inputs than this share the weight of so many. Distances, and with them the ratio's sharpness, grow with it.
MAX_TOTAL_WEIGHT = 24.0
MIN_CORRELATION, MAX_LAG = 0.3, 10


class InputMap(nn.Module):
    """Says how cloning and the ratio model see the inputs. Print it to read what was found.

    :param names: Given by the algorithm. The other arguments come from ``ratio_kwargs``.
    :param inputs: The only inputs to compare: columns, keys of a Dict, or names such as ``"tip[0]"``.
    :param follow_goals: Whether to look for goals, and for inputs that meet. If false, each input stands as it is.
    :param pairs: Pairs of inputs, each to be seen as the first minus the second, in place of those it would find.
    :param steadiness: Each input is weighed by this power of its correlation with itself a step, or a few, later.
    """

    partners: Tensor  # For each input, the one that it is measured from, or -1.
    goals: Tensor
    goal_slopes: Tensor
    weights: Tensor
    unread: Tensor  # True for each input that the clone had no use for, and that the policy then ignores.
    mask: Tensor  # 1 for each input that the user chose.

    def __init__(
        self,
        names: list[str],
        inputs: Sequence[str | int] | None = None,
        follow_goals: bool = False,
        pairs: Sequence[Sequence[str | int]] | None = None,
        steadiness: float = 0.0,
    ) -> None:
        super().__init__()
        require_range("ratio_kwargs['steadiness']", steadiness, 0)
        self.names, self._follow_goals, self._steadiness = names, follow_goals, steadiness
        self._pairs = None if pairs is None else dict(match for pair in pairs for match in self._matched(pair))
        chosen = range(len(names)) if inputs is None else self.columns_of(inputs)
        self.register_buffer("mask", th.zeros(len(names)).index_fill(0, th.tensor(chosen), 1), persistent=False)
        self.register_buffer("partners", th.full((len(names),), -1))
        self.register_buffer("goals", th.zeros(MAX_GOALS, dtype=th.long))
        self.register_buffer("goal_slopes", th.zeros(MAX_GOALS, len(names)))
        self.register_buffer("weights", th.ones(len(names)))
        self.register_buffer("unread", th.zeros(len(names), dtype=th.bool))

    def columns_of(self, inputs: Sequence[str | int], argument: str = "inputs") -> list[int]:
        """Return the columns that these numbers, keys or names stand for."""
        by_name: dict[str | int, list[int]] = {}
        for column, name in enumerate(self.names):
            for alias in (column, name, name.rpartition("[")[0]):
                by_name.setdefault(alias, []).append(column)
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        if not inputs or any(name not in by_name for name in inputs):
            keys = list(dict.fromkeys(name.rpartition("[")[0] for name in self.names))
            raise ValueError(
                f"`ratio_kwargs[{argument!r}]` must list columns from 0 to {len(self.names) - 1}"
                f"{f' or keys among {keys}' if len(keys) > 1 else ''}, not {inputs}."
            )
        return [column for name in inputs for column in by_name[name]]

    def _matched(self, pair: Sequence[str | int]) -> Iterator[tuple[int, int]]:
        sides = [self.columns_of([name], "pairs") for name in pair] if isinstance(pair, list | tuple) else []
        if len(sides) != 2 or len(sides[0]) != len(sides[1]) or sides[0] == sides[1]:
            raise ValueError(f"`ratio_kwargs['pairs']` must hold pairs of different inputs of one size, not {pair!r}.")
        return zip(*sides, strict=True)

    def gaps(self, inputs: Tensor) -> Tensor:
        """Return the inputs with each one that has a partner measured from it."""
        has_partner = self.partners >= 0
        return inputs - inputs[:, self.partners] * has_partner if has_partner.any() else inputs

    def forward(self, encoded: Tensor) -> Tensor:
        """Return what the ratio model sees of standardised gaps."""
        states = encoded[..., : len(self.weights)]
        if self._follow_goals:
            states = states - states[..., self.goals] @ self.goal_slopes
        return states * (self.weights * self.mask)

    @property
    def size(self) -> float:
        """The length of a step of one standard deviation in every input."""
        return float((self.weights * self.mask).norm())

    @property
    def suspects(self) -> Tensor:
        """Which inputs are hidden beside gaps that say what matters. A clone could learn episodes by heart on them."""
        return (self.weights == 0) & (self.mask > 0) & (self.partners >= 0).any()

    def fit_gaps(self, episodes: Sequence[Tensor]) -> None:
        """Pair up the inputs that meet in these episodes, which are in their own units."""
        pairs = self._pairs
        if pairs is None and self._follow_goals and len(episodes) >= MIN_EPISODES:
            columns = self.mask.nonzero()[:, 0].tolist()
            found = find_partners([episode[:, columns].cpu().numpy() for episode in episodes])
            pairs = {columns[later]: columns[earlier] for later, earlier in found.items()}
        self.partners.fill_(-1)
        for column, partner in (pairs or {}).items():
            self.partners[column] = partner

    def fit_view(self, episodes: Sequence[Tensor]) -> None:
        """Weigh these episodes' standardised gaps, and hide those by which a network could learn them by heart."""
        tables = [(episode * self.mask).cpu().numpy() for episode in episodes]
        self.goal_slopes.zero_()
        self.weights.fill_(1)
        if self._steadiness and tables:
            self.weights.copy_(th.from_numpy(_steadiness_weights(tables, self._steadiness)))
        if not self._follow_goals or len(tables) < MIN_EPISODES:
            return
        if goals := find_goals(tables)[:MAX_GOALS]:
            self.goals[: len(goals)] = self.goals.new_tensor(goals)
            self.goal_slopes[: len(goals)] = th.from_numpy(goal_slopes(np.array([x[-1] for x in tables]), goals))
            self.weights[goals] = 0
        # Without any sign of a goal, an input that ends anywhere may be the very task, in clips that were cut short.
        if (is_relative := (self.partners >= 0) | self.goal_slopes.any(0)).any():
            labels = find_labels(tables, self.partners[self.partners >= 0].tolist())
            self.weights[th.from_numpy(labels).to(is_relative) & ~is_relative] = 0

    def describe(self) -> list[str]:
        """Return a sentence for each kind of thing that was found."""
        names, lines = np.array(self.names), []
        if gaps := [f"{names[i]} - {names[j]}" for i, j in enumerate(self.partners.tolist()) if j >= 0]:
            lines.append(f"Seen as gaps: {', '.join(gaps)}.")
        follows = self.goal_slopes.any(0) & (self.weights > 0)
        if follows.any():
            goals = names[self.goals[self.goal_slopes[:, follows].any(1)].tolist()]
            lines.append(f"Measured from the goal in {', '.join(goals)}: {', '.join(names[follows.cpu().numpy()])}.")
        if (hidden := self.weights * self.mask == 0).any():
            lines.append(f"Not compared with the demonstrations: {', '.join(names[hidden.cpu().numpy()])}.")
        if self.unread.any():
            lines.append(f"Ignored by the policy too: {', '.join(names[self.unread.cpu().numpy()])}.")
        return lines

    def __str__(self) -> str:
        return "\n".join(self.describe()) or "Every input is compared with the demonstrations as it is."


def _steadiness_weights(episodes: Sequence[np.ndarray], power: float) -> np.ndarray:
    """An input that jumps about, such as a contact force, echoes the exploration noise more than the behaviour."""
    n_steps = sum(map(len, episodes))
    mean = sum(episode.sum(0) for episode in episodes) / n_steps
    variance = np.sum([np.square(episode - mean).sum(0) for episode in episodes], 0) / n_steps
    varies, least = variance > 1e-6, np.full_like(variance, np.inf)
    # At a coarse time step, a regular gait jumps too, but comes back.
    for lag in range(1, min(1 + MAX_LAG, max(map(len, episodes)))):
        jumps = sum(np.square(episode[lag:] - episode[:-lag]).sum(0) for episode in episodes)
        least = np.minimum(least, jumps / sum(len(episode[lag:]) for episode in episodes))
    weights = np.where(varies, (1 - least / (2 * variance + 1e-12)).clip(MIN_CORRELATION, 1), 1) ** power
    return (
        weights * min(varies.sum(), MAX_TOTAL_WEIGHT) ** 0.5 / np.linalg.norm(weights[varies])
        if varies.any()
        else weights
    )
